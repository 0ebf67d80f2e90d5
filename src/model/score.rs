//! The results of an evaluation (perplexity, KL divergence, top-1 agreement), and their tables.

use serde::Serialize;

use bytesize::ByteSize;
use std::fmt;

use super::divergence::Measures;
use crate::checkpoint::Layout;
use crate::error::{Result, ensure};
use crate::table::table;
use crate::tensor::Format;

/// The result of an [`Evaluation`](super::Evaluation). Standard errors treat predictions as
/// independent, so they are a lower bound.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Score {
    /// The perplexity of the reference.
    pub ppl_original: f64,
    /// The standard error of `ppl_original`.
    pub ppl_original_stderr: f64,
    /// The perplexity of the candidate.
    pub ppl: f64,
    /// The standard error of `ppl`.
    pub ppl_stderr: f64,
    /// The mean KL divergence of the candidate from the reference, in nats.
    pub kl: f64,
    /// The standard error of `kl`.
    pub kl_stderr: f64,
    /// The share of predictions whose most likely token is the same.
    pub top1: f64,
    /// The standard error of `top1`.
    pub top1_stderr: f64,
    /// The number of predictions.
    pub predictions: usize,
}

/// The size and the score that quantizing to one format would give.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct FormatScore {
    /// The format.
    pub format: Format,
    /// The layout that the checkpoint would be written in.
    pub layout: Layout,
    /// The size of the weight files.
    pub output_bytes: u64,
    /// The bits stored for each weight of the whole model.
    pub bits_per_weight: f64,
    /// The score against the original. In JSON its fields are flattened into this object.
    #[serde(flatten)]
    pub score: Score,
}

impl Score {
    pub(super) fn of(measures: &[Measures]) -> Result<Self> {
        ensure!(
            measures.iter().all(|token| (token.kl + token.losses[0] + token.losses[1]).is_finite()),
            NonFinite,
            "one of the models gives NaN or infinite logits"
        );
        let perplexity = |model: usize| {
            let (loss, error) = mean_and_error(measures.iter().map(|token| token.losses[model]));
            (loss.exp(), loss.exp() * error)
        };
        let [(ppl_original, ppl_original_stderr), (ppl, ppl_stderr)] = [0, 1].map(perplexity);
        let (kl, kl_stderr) = mean_and_error(measures.iter().map(|token| token.kl));
        let (top1, top1_stderr) = mean_and_error(measures.iter().map(|token| token.agrees.into()));
        Ok(Self {
            ppl_original,
            ppl_original_stderr,
            ppl,
            ppl_stderr,
            kl,
            kl_stderr,
            top1,
            top1_stderr,
            predictions: measures.len(),
        })
    }
}

fn mean_and_error(samples: impl ExactSizeIterator<Item = f64> + Clone) -> (f64, f64) {
    let count = samples.len() as f64;
    let mean = samples.clone().sum::<f64>() / count;
    let squares: f64 = samples.map(|sample| (sample - mean).powi(2)).sum();
    (mean, (squares / (count - 1.0).max(1.0) / count).sqrt())
}

/// The scores of several formats, which print as one table.
#[derive(Clone, Debug, Serialize)]
pub struct FormatScores {
    /// The score of each format.
    pub formats: Vec<FormatScore>,
}

impl fmt::Display for FormatScores {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let rows = self.formats.iter().map(|row| {
            vec![
                row.format.to_string(),
                ByteSize(row.output_bytes).display().si().to_string(),
                format!("{:.2}", row.bits_per_weight),
                format!("{:.4}", row.score.kl),
                format!("{:.4}", row.score.kl_stderr),
                format!("{:.4}", row.score.top1),
                format!("{:.4}", row.score.ppl),
            ]
        });
        let header = ["Format", "Size", "Bits", "KL", "Std. error", "Top-1", "Perplexity"];
        let note = |FormatScore { score, .. }: &FormatScore| {
            format!(
                "\nOver {} predictions, rounded to nearest, without calibration. The original has a perplexity of {:.4}.",
                score.predictions, score.ppl_original
            )
        };
        write!(f, "{}{}", table(&header, rows), self.formats.first().map(note).unwrap_or_default())
    }
}

impl fmt::Display for Score {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let rows = [
            ("Perplexity of the reference", self.ppl_original, self.ppl_original_stderr),
            ("Perplexity of the candidate", self.ppl, self.ppl_stderr),
            ("KL divergence, in nats", self.kl, self.kl_stderr),
            ("Top-1 agreement", self.top1, self.top1_stderr),
        ];
        let rows = rows.map(|(name, value, error)| {
            vec![name.into(), format!("{value:.4}"), format!("{error:.4}")]
        });
        table(
            &[&format!("Over {} predictions", self.predictions), "Value", "Std. error"],
            rows.into_iter(),
        )
        .fmt(f)
    }
}

//! The results of an evaluation (perplexity, KL divergence, top-1 agreement), and their tables.

use serde::Serialize;

use bytesize::ByteSize;
use std::fmt;

use super::divergence::Measures;
use crate::checkpoint::Layout;
use crate::encoding::Encoding;
use crate::error::{Result, ensure};
use crate::table::table;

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
    /// The KL divergence that 99% of predictions stay within.
    pub kl_p99: f64,
    /// The share of predictions whose most likely token is the same.
    pub top1: f64,
    /// The standard error of `top1`.
    pub top1_stderr: f64,
    /// The number of predictions.
    pub predictions: usize,
    /// How the two models' own answers went, if the evaluation is on answers.
    pub answers: Option<AnswerCounts>,
}

/// How many of each model's answers went wrong. Both sample at a temperature of 0.6.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct AnswerCounts {
    /// The number of prompts that each has answered.
    pub count: usize,
    /// The reference's answers that had not ended when their window was full.
    pub unended_original: usize,
    /// The same of the candidate's.
    pub unended: usize,
    /// The reference's answers that have the same 32 tokens in a row three times.
    pub looping_original: usize,
    /// The same of the candidate's.
    pub looping: usize,
}

/// The size and the score that quantizing to one format would give.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct FormatScore {
    /// The format.
    pub format: Encoding,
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
        let mut sorted: Vec<_> = measures.iter().map(|token| token.kl).collect();
        sorted.sort_by(f64::total_cmp);
        Ok(Self {
            kl_p99: sorted[(99 * sorted.len()).div_ceil(100) - 1],
            ppl_original,
            ppl_original_stderr,
            ppl,
            ppl_stderr,
            kl,
            kl_stderr,
            top1,
            top1_stderr,
            predictions: measures.len(),
            answers: None,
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

/// The size and the score of one of several candidates.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct CandidateScore {
    /// The candidate's path, as text.
    pub candidate: String,
    /// The size of its weight files.
    pub bytes: u64,
    /// The bits stored for each weight of the whole model.
    pub bits_per_weight: f64,
    /// The score against the reference. In JSON its fields are flattened into this object.
    #[serde(flatten)]
    pub score: Score,
}

/// The scores of several candidates, which print as one table.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct CandidateScores {
    /// The score of each candidate.
    pub candidates: Vec<CandidateScore>,
}

impl fmt::Display for FormatScores {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let row = |row: &FormatScore| {
            (row.format.to_string(), row.output_bytes, row.bits_per_weight, row.score)
        };
        write_rows(f, "Format, uncalibrated", &self.formats.iter().map(row).collect::<Vec<_>>())
    }
}

impl fmt::Display for CandidateScores {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let row = |row: &CandidateScore| {
            (row.candidate.clone(), row.bytes, row.bits_per_weight, row.score)
        };
        write_rows(f, "Candidate", &self.candidates.iter().map(row).collect::<Vec<_>>())
    }
}

/// A table of names, each with its bytes, its bits a weight and its score.
fn write_rows(
    f: &mut fmt::Formatter<'_>,
    title: &str,
    rows: &[(String, u64, f64, Score)],
) -> fmt::Result {
    let cells = rows.iter().map(|(name, bytes, bits, score)| {
        let sizes =
            [name.clone(), ByteSize(*bytes).display().si().to_string(), format!("{bits:.2}")];
        let scores = [score.kl, score.kl_stderr, score.kl_p99, score.top1, score.ppl];
        let failures = score.answers.into_iter().flat_map(|each| [each.unended, each.looping]);
        let scores = scores.map(|value| format!("{value:.4}"));
        sizes.into_iter().chain(scores).chain(failures.map(|count| count.to_string())).collect()
    });
    let Some((.., Score { predictions, ppl_original, answers, .. })) = rows.first() else {
        return Ok(());
    };
    let mut header =
        vec![title, "Size", "Bits", "KL", "Std. error", "99% KL", "Top-1", "Perplexity"];
    header.extend(answers.iter().flat_map(|_| ["Unended", "Looping"]));
    write!(
        f,
        "{}\nOver {predictions} predictions. The original has a perplexity of {ppl_original:.4}.",
        table(&header, cells)
    )?;
    let Some(AnswerCounts { count, unended_original, looping_original, .. }) = answers else {
        return Ok(());
    };
    write!(
        f,
        "\nOf its {count} answers, {unended_original} do not end and {looping_original} loop."
    )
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
        let p99 =
            vec!["99th percentile of KL".into(), format!("{:.4}", self.kl_p99), String::new()];
        table(
            &[&format!("Over {} predictions", self.predictions), "Value", "Std. error"],
            rows.into_iter().chain([p99]),
        )
        .fmt(f)?;
        let Some(answers) = self.answers else { return Ok(()) };
        let rows = [
            ("Unended", answers.unended_original, answers.unended),
            ("Looping", answers.looping_original, answers.looping),
        ];
        let rows = rows.map(|(name, a, b)| vec![name.into(), a.to_string(), b.to_string()]);
        let title = format!("Of {} answers", answers.count);
        write!(f, "\n\n{}", table(&[&title, "Reference", "Candidate"], rows.into_iter()))
    }
}

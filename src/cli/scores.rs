//! What `eval` shows.

use indicatif::DecimalBytes;
use serde::Serialize;

use super::terminal::table;
use crate::model::{FormatScore, Score};

#[derive(Debug, Serialize)]
pub struct FormatScores {
    pub formats: Vec<FormatScore>,
}

impl FormatScores {
    pub fn text(&self) -> String {
        let rows = self.formats.iter().map(|own| {
            vec![
                own.format.to_string(),
                DecimalBytes(own.output_bytes).to_string(),
                format!("{:.2}", own.bits_per_weight),
                format!("{:.4}", own.score.kl),
                format!("{:.4}", own.score.kl_stderr),
                format!("{:.4}", own.score.top1),
                format!("{:.4}", own.score.ppl),
            ]
        });
        let header = ["Format", "Size", "Bits", "KL", "Std. error", "Top-1", "Perplexity"];
        let note = |FormatScore { score, .. }: &FormatScore| {
            format!(
                "\nOver {} predictions, by rounding. The original has a perplexity of {:.4}.",
                score.predictions, score.ppl_original
            )
        };
        format!("{}{}", table(&header, rows), self.formats.first().map(note).unwrap_or_default())
    }
}

pub fn text(score: &Score) -> String {
    let rows = [
        ("Perplexity of the reference", score.ppl_original, score.ppl_original_stderr),
        ("Perplexity of the candidate", score.ppl, score.ppl_stderr),
        ("KL divergence, in nats", score.kl, score.kl_stderr),
        ("Top-1 agreement", score.top1, score.top1_stderr),
    ];
    let rows = rows.map(|(name, value, error)| {
        vec![name.into(), format!("{value:.4}"), format!("{error:.4}")]
    });
    table(
        &[&format!("Over {} predictions", score.predictions), "Value", "Std. error"],
        rows.into_iter(),
    )
    .to_string()
}

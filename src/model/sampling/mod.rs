//! Sampling text from the model itself, at temperature 1 with a KV cache, to calibrate or evaluate
//! on beside a data set or without one.

mod openings;

pub(super) use openings::Openings;
use rayon::prelude::*;

use super::WINDOW;
use super::attention::KvCache;
use super::gemm::{Gemm, Precision};
use super::network::{HEAD_PART_LEN, Network, Sequences};
use super::runner::Runner;
use super::vectors::{Exponentials, exponentiate};
use crate::element::random_bits;
use crate::error::Result;
use crate::progress::Monitor;

/// The tokens in one sampled sequence. Every decoding step reads every layer, so many short
/// passages cost far less than a few long ones.
pub const PASSAGE_LEN: usize = 128;
/// The number of passages that are decoded together.
pub(super) const BATCH: usize = 96;

/// Samples the tokens of `windows` windows, each made of several passages.
pub(super) fn sample(
    runner: &dyn Runner,
    openings: &Openings,
    windows: usize,
    seed: u64,
    precision: Precision,
    monitor: &Monitor<'_>,
) -> Result<Vec<u32>> {
    let start = |index: usize| {
        let mut random = Random(random_bits(random_bits(seed).wrapping_add(index as u64)));
        let mut tokens = openings.of_passage(index, random.next());
        tokens.truncate(PASSAGE_LEN);
        Passage { tokens, random, log_sum_exp: f64::NEG_INFINITY, drawn: 0 }
    };
    let mut passages: Vec<_> = (0..windows * WINDOW / PASSAGE_LEN).map(start).collect();
    runner.sample(&mut passages, precision, monitor)?;
    Ok(passages.into_iter().flat_map(|passage| passage.tokens).collect())
}

/// Completes the passages with our own forward pass.
pub(super) fn decode(
    network: &Network,
    passages: &mut [Passage],
    gemm: Gemm<'_, '_>,
) -> Result<()> {
    let model = &network.weights.architecture;
    let steps = passages.len().div_ceil(BATCH) * (PASSAGE_LEN - 1);
    gemm.monitor.start("sampling", (steps * model.layers) as u64)?;

    let head = network.head_parts()?;
    for passages in passages.chunks_mut(BATCH) {
        let kv_cache = |_| KvCache::with_capacity(PASSAGE_LEN * model.kv_heads * model.head_dim);
        let kv_caches: Vec<_> =
            network.layers().map(|_| passages.iter().map(kv_cache).collect()).collect();
        for position in 0..PASSAGE_LEN - 1 {
            let tokens: Vec<_> = passages.iter().map(|passage| passage.tokens[position]).collect();
            let batch = Sequences {
                tokens: &tokens,
                positions: position..position + 1,
                kv_caches: &kv_caches,
            };
            let hidden = network.run(&batch, gemm)?;
            for part in &head {
                let mut logits = network.logits(part, &hidden, gemm)?;
                let each = logits.values.par_chunks_mut(part.outputs()).zip(&mut *passages);
                each.for_each(|(logits, passage)| {
                    passage.add_logits(part.weight.rows.start, logits)
                });
            }
            passages.iter_mut().for_each(|passage| passage.advance(position));
        }
    }
    Ok(())
}

/// One sequence being sampled, whose next token is drawn one part of the vocabulary at a time.
#[derive(Clone)]
#[doc(hidden)]
pub struct Passage {
    tokens: Vec<u32>,
    random: Random,
    /// The log-sum-exp of the next token's logits so far.
    log_sum_exp: f64,
    /// The next token, drawn from the logits so far.
    drawn: u32,
}

impl Passage {
    pub fn token(&self, position: usize) -> u32 {
        self.tokens[position]
    }

    /// Draws the token after `position` from all of its logits, as our own forward pass would.
    pub fn draw(&mut self, position: usize, logits: &mut [f32]) {
        for (part, logits) in logits.chunks_mut(HEAD_PART_LEN).enumerate() {
            self.add_logits(part * HEAD_PART_LEN, logits);
        }
        self.advance(position);
    }

    /// Redraws the next token among the ids from `first` on, with a probability equal to their
    /// share of the probability mass so far (reservoir sampling).
    fn add_logits(&mut self, first: usize, logits: &mut [f32]) {
        let Exponentials { largest, sum } = exponentiate(logits);
        let part_log_sum = f64::from(largest) + f64::from(sum).ln();
        self.log_sum_exp = part_log_sum.max(self.log_sum_exp)
            + (-(part_log_sum - self.log_sum_exp).abs()).exp().ln_1p();
        if self.random.next() >= (part_log_sum - self.log_sum_exp).exp() {
            return;
        }
        let mut threshold = self.random.next() * f64::from(sum);
        let passes = |share: &f32| {
            threshold -= f64::from(*share);
            threshold < 0.0
        };
        self.drawn = (first + logits.iter().position(passes).unwrap_or(0)) as u32;
    }

    /// Appends the drawn token after `position`, unless the prompt already has a token there.
    fn advance(&mut self, position: usize) {
        if self.tokens.len() <= position + 1 {
            self.tokens.push(self.drawn);
        }
        self.log_sum_exp = f64::NEG_INFINITY;
    }
}

#[derive(Clone)]
struct Random(u64);

impl Random {
    /// A uniform number in `[0, 1)`.
    fn next(&mut self) -> f64 {
        self.0 = self.0.wrapping_add(1);
        (random_bits(self.0) >> 11) as f64 / (1_u64 << 53) as f64
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tokens_are_drawn_by_their_probabilities_across_parts() {
        let probabilities = [0.1_f32, 0.3, 0.05, 0.15, 0.4];
        let mut passage = Passage {
            tokens: Vec::new(),
            random: Random(0),
            log_sum_exp: f64::NEG_INFINITY,
            drawn: 0,
        };
        for _ in 0..20_000 {
            for (part, logits) in probabilities.map(|p| p.ln() + 7.0).chunks_mut(2).enumerate() {
                passage.add_logits(2 * part, logits);
            }
            passage.advance(passage.tokens.len());
        }
        for (token, probability) in (0..).zip(probabilities) {
            let count = passage.tokens.iter().filter(|&&drawn| drawn == token).count();
            assert!((count as f32 / 20_000.0 - probability).abs() < 0.01, "{token}: {count}");
        }
    }
}

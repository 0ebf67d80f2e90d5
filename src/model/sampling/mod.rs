//! Text that a model writes itself, to use beside a data set or without one.

mod openings;

pub(super) use openings::Openings;
use rayon::prelude::*;

use super::WINDOW;
use super::attention::KvCache;
use super::gemm::Gemm;
use super::network::{Network, Sequences};
use super::vectors::{Exponentials, exponentiate};
use crate::element::random_bits;
use crate::error::Result;

/// Every step reads every layer, so many short passages cost far less than a few long ones.
pub(super) const PASSAGE_LEN: usize = 128;
pub(super) const BATCH: usize = 96;

/// Whole windows of passages.
pub(super) fn sample(
    network: &Network<'_>,
    openings: &Openings,
    windows: usize,
    seed: u64,
    gemm: Gemm<'_, '_>,
) -> Result<Vec<u32>> {
    // Its steps are many and short. Outside the pool, each would put this thread to sleep.
    rayon::scope(|_| write_passages(network, openings, windows, seed, gemm))
}

fn write_passages(
    network: &Network<'_>,
    openings: &Openings,
    windows: usize,
    seed: u64,
    gemm: Gemm<'_, '_>,
) -> Result<Vec<u32>> {
    let model = &network.weights.architecture;
    let start = |index: usize| {
        let mut random = Random(random_bits(random_bits(seed).wrapping_add(index as u64)));
        let mut tokens = openings.of_passage(index, random.next());
        tokens.truncate(PASSAGE_LEN);
        Passage { tokens, random, total: f64::NEG_INFINITY, drawn: 0 }
    };
    let mut passages: Vec<_> = (0..windows * WINDOW / PASSAGE_LEN).map(start).collect();
    let steps = passages.len().div_ceil(BATCH) * (PASSAGE_LEN - 1);
    gemm.monitor.start("sampling", (steps * model.layers) as u64)?;

    let head = network.head_parts()?;
    for passages in passages.chunks_mut(BATCH) {
        let cache = |_| KvCache::with_capacity(PASSAGE_LEN * model.kv_heads * model.head_len);
        let caches: Vec<_> =
            network.layers().map(|_| passages.iter().map(cache).collect()).collect();
        for position in 0..PASSAGE_LEN - 1 {
            let tokens: Vec<_> = passages.iter().map(|passage| passage.tokens[position]).collect();
            let batch =
                Sequences { tokens: &tokens, positions: position..position + 1, caches: &caches };
            let hidden = network.run(&batch, gemm)?;
            for part in &head {
                let mut logits = network.logits(part, &hidden, gemm)?;
                let each = logits.values.par_chunks_mut(part.outputs()).zip(&mut *passages);
                each.for_each(|(logits, passage)| passage.consider(part.weight.rows.start, logits));
            }
            passages.iter_mut().for_each(|passage| passage.advance(position));
        }
    }
    Ok(passages.into_iter().flat_map(|passage| passage.tokens).collect())
}

struct Passage {
    tokens: Vec<u32>,
    random: Random,
    /// The logarithm of the sum of the exponentials of the next token's logits so far.
    total: f64,
    /// The next token, as far as those logits tell.
    drawn: u32,
}

impl Passage {
    /// Draws anew among the tokens from `first` on, as often as they outweigh those before.
    fn consider(&mut self, first: usize, logits: &mut [f32]) {
        let Exponentials { largest, sum } = exponentiate(logits);
        let own = f64::from(largest) + f64::from(sum).ln();
        self.total = own.max(self.total) + (-(own - self.total).abs()).exp().ln_1p();
        if self.random.next() >= (own - self.total).exp() {
            return;
        }
        let mut threshold = self.random.next() * f64::from(sum);
        let passes = |share: &f32| {
            threshold -= f64::from(*share);
            threshold < 0.0
        };
        self.drawn = (first + logits.iter().position(passes).unwrap_or(0)) as u32;
    }

    /// Takes the token that was drawn to follow `position`, unless its opening goes on.
    fn advance(&mut self, position: usize) {
        if self.tokens.len() <= position + 1 {
            self.tokens.push(self.drawn);
        }
        self.total = f64::NEG_INFINITY;
    }
}

struct Random(u64);

impl Random {
    /// Between zero and one.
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
        let mut passage =
            Passage { tokens: Vec::new(), random: Random(0), total: f64::NEG_INFINITY, drawn: 0 };
        for _ in 0..20_000 {
            for (part, logits) in probabilities.map(|own| own.ln() + 7.0).chunks_mut(2).enumerate()
            {
                passage.consider(2 * part, logits);
            }
            passage.advance(passage.tokens.len());
        }
        for (token, probability) in (0..).zip(probabilities) {
            let count = passage.tokens.iter().filter(|&&own| own == token).count();
            assert!((count as f32 / 20_000.0 - probability).abs() < 0.01, "{token}: {count}");
        }
    }
}

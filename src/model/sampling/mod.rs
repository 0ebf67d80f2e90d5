//! Sampling text from the model itself, with a KV cache: passages to calibrate or evaluate on, and
//! answers to prompts.

mod openings;
mod questions;

use std::sync::Arc;

pub(super) use openings::Openings;
pub(super) use questions::FOR_EVALUATION;
use rayon::prelude::*;

use super::WINDOW;
use super::attention::KvCache;
use super::gemm::{Gemm, Precision};
use super::memory::check_memory;
use super::network::{HEAD_PART_LEN, Network, Sequences};
use super::runner::Runner;
use super::sizes::Sizes;
use super::vectors::{Exponentials, exponentiate};
use crate::element::random_bits;
use crate::error::Result;
use crate::progress::Monitor;

/// The sampled sequences in a window. Every decoding step reads every layer, so many short passages
/// cost far less than a few long ones, but one must hold a question and the start of its answer.
const PASSAGES_IN_WINDOW: usize = 3;
/// The tokens in one of them.
pub const PASSAGE_LEN: usize = WINDOW.div_ceil(PASSAGES_IN_WINDOW);
/// The tokens of the passages that are decoded together, and the fewest such passages.
pub(super) const BATCH_LEN: usize = 48 * PASSAGE_LEN;
const FEWEST_IN_BATCH: usize = 16;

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
        let mut random = Random::new(seed, index);
        Passage::new(openings.of_passage(index, random.next()), PASSAGE_LEN, random)
    };
    let mut passages: Vec<_> = (0..windows * PASSAGES_IN_WINDOW).map(start).collect();
    runner.sample(&mut passages, precision, monitor)?;
    let tokens: Vec<_> = passages.into_iter().flat_map(|passage| passage.tokens).collect();
    let windows = tokens.chunks(PASSAGES_IN_WINDOW * PASSAGE_LEN);
    Ok(windows.flat_map(|window| window.iter().take(WINDOW)).copied().collect())
}

/// Completes the passages with our own forward pass.
pub(super) fn decode(
    network: &Network,
    passages: &mut [Passage],
    gemm: Gemm<'_, '_>,
) -> Result<()> {
    let model = &network.weights.architecture;
    let len = passages.first().map_or(1, Passage::most_tokens);
    let batch_len = (BATCH_LEN / len).max(FEWEST_IN_BATCH);
    let cached = (batch_len.min(passages.len()) * len) as f64;
    let bytes = cached * Sizes::of(model).kv_cache_per_token * size_of::<f32>() as f64;
    check_memory("sampling", bytes, "use fewer or shorter windows")?;
    let steps = passages.len().div_ceil(batch_len) * (len - 1);
    gemm.monitor.start("sampling", (steps * model.layers) as u64)?;

    let head = network.head_parts()?;
    for passages in passages.chunks_mut(batch_len) {
        let kv_cache = |_| KvCache::with_capacity(len * model.kv_heads * model.head_dim);
        let mut kv_caches: Vec<Vec<_>> =
            network.layers().map(|_| passages.iter().map(kv_cache).collect()).collect();
        let mut passages = Vec::from_iter(passages);
        for position in 0..len - 1 {
            while let Some(ended) = passages.iter().position(|passage| passage.is_complete()) {
                passages.swap_remove(ended);
                kv_caches.iter_mut().for_each(|layer| _ = layer.swap_remove(ended));
            }
            if passages.is_empty() {
                gemm.monitor.advance(((len - 1 - position) * model.layers) as u64)?;
                break;
            }
            let tokens: Vec<_> = passages.iter().map(|passage| passage.token(position)).collect();
            let batch = Sequences {
                tokens: &tokens,
                positions: position..position + 1,
                kv_caches: &kv_caches,
            };
            let hidden = network.run(&batch, gemm)?;
            for part in &head {
                let mut logits = network.logits(part, &hidden, gemm)?;
                let each = logits.values.par_chunks_mut(part.outputs()).zip(&mut passages);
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
    pub(super) tokens: Vec<u32>,
    pub(super) prompt_len: usize,
    /// The same for all passages that are sampled together.
    most_tokens: usize,
    /// The tokens that end it sooner.
    stops: Arc<[u32]>,
    temperature: f32,
    random: Random,
    /// The log-sum-exp of the next token's logits so far.
    log_sum_exp: f64,
    /// The next token, drawn from the logits so far.
    drawn: u32,
}

impl Passage {
    fn new(mut tokens: Vec<u32>, most_tokens: usize, random: Random) -> Self {
        tokens.truncate(most_tokens);
        Self {
            prompt_len: tokens.len(),
            tokens,
            most_tokens,
            stops: Arc::default(),
            temperature: 1.0,
            random,
            log_sum_exp: f64::NEG_INFINITY,
            drawn: 0,
        }
    }

    /// The answer to a prompt, which ends with one of the `stops`.
    pub(super) fn answer(
        prompt: Vec<u32>,
        most_tokens: usize,
        (stops, temperature): (Arc<[u32]>, f32),
        random: Random,
    ) -> Self {
        Self { stops, temperature, ..Self::new(prompt, most_tokens, random) }
    }

    pub fn most_tokens(&self) -> usize {
        self.most_tokens
    }

    /// The token at `position`, or the last if it has ended before.
    pub fn token(&self, position: usize) -> u32 {
        self.tokens[position.min(self.tokens.len() - 1)]
    }

    pub(super) fn has_stopped(&self) -> bool {
        self.tokens[self.prompt_len..].last().is_some_and(|last| self.stops.contains(last))
    }

    pub fn is_complete(&self) -> bool {
        self.tokens.len() == self.most_tokens || self.has_stopped()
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
        logits.iter_mut().for_each(|logit| *logit /= self.temperature);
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
        if self.tokens.len() <= position + 1 && !self.is_complete() {
            self.tokens.push(self.drawn);
        }
        self.log_sum_exp = f64::NEG_INFINITY;
    }
}

#[derive(Clone)]
pub(super) struct Random(u64);

impl Random {
    /// The numbers of one passage.
    pub fn new(seed: u64, index: usize) -> Self {
        Self(random_bits(random_bits(seed).wrapping_add(index as u64)))
    }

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
        let mut passage = Passage::new(Vec::new(), 20_000, Random(0));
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

//! Text that a model writes itself, to calibrate on without a data set.

use rayon::prelude::*;

use super::WINDOW;
use super::layer::gate;
use super::llama::Llama;
use super::matrix::{Matrix, softmax};
use super::memory::Footprint;
use crate::element::random_bits;
use crate::error::Result;
use crate::progress::Monitor;

/// Every step loads every layer, so many short passages cost far less than a few long ones.
const PASSAGE_LEN: usize = 128;
const BATCH: usize = 64;

/// Whole windows of passages, each of which starts from a random token.
pub(super) fn sample(
    model: &Llama<'_>,
    windows: usize,
    seed: u64,
    monitor: &Monitor<'_>,
) -> Result<Vec<u32>> {
    let mut passages = vec![[0; PASSAGE_LEN]; windows * WINDOW / PASSAGE_LEN];
    Footprint::of(&model.architecture).check_sampling(passages.len().min(BATCH) * PASSAGE_LEN)?;
    monitor.start(
        "sampling",
        (passages.len().div_ceil(BATCH) * (PASSAGE_LEN - 1) * model.architecture.layers) as u64,
    )?;
    let (norm, head) = (model.final_norm()?, model.head()?);
    let architecture = &model.architecture;
    for (batch, passages) in passages.chunks_mut(BATCH).enumerate() {
        let random = |passage: usize, position: usize| {
            let draw = (batch * BATCH + passage) * PASSAGE_LEN + position;
            (random_bits(random_bits(seed).wrapping_add(draw as u64)) >> 11) as f64
                / (1_u64 << 53) as f64
        };
        for (index, passage) in passages.iter_mut().enumerate() {
            passage[0] = (random(index, 0) * architecture.vocabulary_len as f64) as u32;
        }
        let empty = Matrix::zeros(architecture.kv_heads * architecture.head_len, PASSAGE_LEN);
        let mut caches = vec![vec![[empty.clone(), empty]; passages.len()]; architecture.layers];
        for position in 0..PASSAGE_LEN - 1 {
            let mut stream = model
                .embed(&passages.iter().map(|passage| passage[position]).collect::<Vec<_>>())?;
            for (index, caches) in caches.iter_mut().enumerate() {
                let layer = model.layer(index)?;
                layer.attention.run(&mut stream, |mut projected| {
                    layer.rotate(&model.attention, &mut projected, |_| position);
                    attend_from_cache(model, &projected, caches, position)
                });
                layer.mlp.run(&mut stream, gate);
                monitor.advance(1)?;
            }
            let logits = head.apply(&norm.apply(&stream));
            passages.par_iter_mut().enumerate().for_each(|(index, passage)| {
                passage[position + 1] =
                    draw(logits.col_as_slice(index), random(index, position + 1));
            });
        }
    }
    Ok(passages.into_flattened())
}

/// Attention for one new token of each passage, whose keys and values join its cache.
fn attend_from_cache(
    model: &Llama<'_>,
    [queries, keys, values]: &[Matrix; 3],
    caches: &mut [[Matrix; 2]],
    position: usize,
) -> Matrix {
    let mut mixed = Matrix::zeros(queries.nrows(), queries.ncols());
    mixed.par_col_chunks_mut(1).zip(caches).enumerate().for_each(|(passage, (mixed, cache))| {
        for (cached, new) in cache.iter_mut().zip([keys, values]) {
            cached.col_mut(position).copy_from(new.col(passage));
        }
        let [keys, values] = cache.each_ref().map(|cached| cached.subcols(0, position + 1));
        model.attention.attend([queries.subcols(passage, 1), keys, values], mixed);
    });
    mixed
}

/// The token at which the cumulative probability passes `threshold`.
fn draw(logits: &[f32], mut threshold: f64) -> u32 {
    let mut probabilities = logits.to_vec();
    softmax(&mut probabilities);
    let passes = |probability: &f32| {
        threshold -= f64::from(*probability);
        threshold < 0.0
    };
    probabilities.iter().position(passes).unwrap_or(0) as u32
}

//! The forward pass of causal grouped-query attention (GQA), between the QKV and output
//! projections: QK norms, RoPE, the KV cache, sliding windows, soft-capping and attention sinks.

use std::ops::Range;
use std::sync::Mutex;

use ndarray::{ArrayView2, ArrayViewMut2, ShapeBuilder, s};
use rayon::prelude::*;

use super::gemm::{Gemm, PANEL_LEN, Precision};
use super::inputs::InputRounding;
use super::linear::{Linear, LinearOp, Norm};
use super::matrix::Matrix;
use super::vectors::{soft_cap, softmax};
use crate::error::Result;
use crate::family::forward_config::{ForwardConfig, RopeFrequencies};
use crate::region::cut;

/// Queries are taken in bands, so that most of the masked half is never computed.
const QUERY_BAND: usize = 2 * PANEL_LEN;

/// One layer's attention settings, for one pass.
pub(super) struct Attention {
    pub config: ForwardConfig,
    pub head_dim: usize,
    /// The positions that every sequence has in this pass.
    pub positions: Range<usize>,
    pub rope: Option<Rope>,
    /// The number of tokens that a query attends to, if not all before it.
    pub sliding_window: Option<usize>,
    /// The QK norms: one for queries, and one for keys.
    pub norms: Option<[Norm; 2]>,
    /// The attention sinks: for each head, the score of attending to nothing.
    pub sinks: Option<Vec<f32>>,
    /// How keys and values are rounded as they are cached, if they are.
    pub cache_rounding: Option<[InputRounding; 2]>,
}

/// RoPE's tables: the sine and cosine of each channel pair's angle, with a column per position.
pub(super) struct Rope([Matrix; 2]);

/// The keys and values of a sequence's earlier positions, in one layer.
pub(super) struct KvCache(Mutex<[Vec<f32>; 2]>);

impl Rope {
    pub fn new(rotation: &RopeFrequencies, positions: Range<usize>) -> Self {
        let table = |function: fn(f64) -> f64| {
            Matrix::by_columns(rotation.frequencies.len(), positions.len(), |column, values| {
                let position = (positions.start + column) as f64;
                for (value, frequency) in values.iter_mut().zip(&rotation.frequencies) {
                    *value = (rotation.attention_factor * function(position * frequency)) as f32;
                }
            })
        };
        Self([f64::sin, f64::cos].map(table))
    }

    /// Rotates one head at the position of `column`: forward for a `direction` of 1, back for -1.
    pub fn rotate(&self, head: &mut [f32], column: usize, direction: f32) {
        let [sines, cosines] = self.0.each_ref().map(|table| table.column(column));
        let (first, second) = head.split_at_mut(sines.len());
        for ((a, b), (sin, cos)) in first.iter_mut().zip(second).zip(sines.iter().zip(cosines)) {
            let sin = direction * sin;
            (*a, *b) = (*a * cos - *b * sin, *b * cos + *a * sin);
        }
    }
}

impl KvCache {
    /// An empty KV cache with room for `len` floats of keys, and as many of values.
    pub fn with_capacity(len: usize) -> Self {
        Self(Mutex::new([Vec::with_capacity(len), Vec::with_capacity(len)]))
    }
}

impl Attention {
    /// Attends over a batch's queries, keys and values. `kv_caches` has one per sequence, or none.
    pub fn forward(&self, mut projected: [Matrix; 3], kv_caches: &[KvCache]) -> Matrix {
        self.prepare(&mut projected);
        for (rounding, cached) in self.cache_rounding.iter().flatten().zip(&mut projected[1..]) {
            rounding.apply(cached);
        }
        let [queries, keys, values] = &projected;
        let len = self.positions.len();
        let width = keys.rows();
        let mut outputs = Matrix::zeros(queries.rows(), queries.columns());
        let shape = (queries.rows(), len).f();
        let sequences = outputs.values.par_chunks_mut(queries.rows() * len).enumerate();
        sequences.for_each(|(sequence, outputs)| {
            let outputs = ArrayViewMut2::from_shape(shape, outputs).expect("sequences are whole");
            let queries = queries.view().slice_move(s![.., sequence * len..(sequence + 1) * len]);
            let new =
                [keys, values].map(|all| &all.values[sequence * len * width..][..len * width]);
            let Some(KvCache(kv_cache)) = kv_caches.get(sequence) else {
                return self.attend(queries, new, width, outputs);
            };
            let [keys, values] = &mut *kv_cache.lock().expect("attention does not panic");
            keys.extend(new[0]);
            values.extend(new[1]);
            self.attend(queries, [keys, values], width, outputs);
        });
        outputs
    }

    /// The largest magnitudes of the keys and of the values that the QKV `projections` would cache.
    pub fn cache_ranges(
        &self,
        projections: &[Linear],
        inputs: &Matrix,
        gemm: Gemm<'_, '_>,
    ) -> Result<[f32; 2]> {
        let project = |index: usize| projections[index].apply(inputs, gemm);
        let mut projected = [Matrix::zeros(self.head_dim, 0), project(1)?, project(2)?];
        self.prepare(&mut projected);
        Ok([projected[1].amax(), projected[2].amax()])
    }

    /// Applies QK norms, clamping, the score scale and RoPE to the queries, keys and values.
    pub fn prepare(&self, projected: &mut [Matrix; 3]) {
        for (index, tokens) in projected.iter_mut().enumerate() {
            let norm = self.norms.as_ref().and_then(|norms| norms.get(index));
            let rope = self.rope.as_ref().filter(|_| index < 2);
            tokens.edit_columns(|token, heads| {
                if let Some(norm) = norm {
                    norm.normalize(heads);
                }
                if let Some(limit) = self.config.clip_qkv {
                    heads.iter_mut().for_each(|value| *value = value.clamp(-limit, limit));
                }
                if index == 0 {
                    heads.iter_mut().for_each(|value| *value *= self.config.score_scale);
                }
                let Some(rope) = rope else { return };
                for head in heads.chunks_exact_mut(self.head_dim) {
                    rope.rotate(head, token % self.positions.len(), 1.0);
                }
            });
        }
    }

    /// Attends over one sequence, whose keys and values are `width` long and start at position 0.
    fn attend(
        &self,
        queries: ArrayView2<'_, f32>,
        earlier: [&[f32]; 2],
        width: usize,
        mut outputs: ArrayViewMut2<'_, f32>,
    ) {
        let len = self.head_dim;
        let group = queries.nrows() / width;
        let shape = (width, self.positions.end).f();
        let [keys, values] =
            earlier.map(|all| ArrayView2::from_shape(shape, all).expect("no position is missing"));
        let channels = |head: usize| head * len..(head + 1) * len;
        for head in 0..queries.nrows() / len {
            for band in cut(self.positions.clone(), QUERY_BAND) {
                let seen = self.visible_range(band.start).start..band.end;
                let kv_part = s![channels(head / group), seen.clone()];
                let first = band.start - self.positions.start;
                let query_part = s![channels(head), first..first + band.len()];

                let mut scores = Matrix::zeros(seen.len(), band.len());
                let keys = keys.slice(kv_part);
                Precision::F32.add_low_rank(scores.view_mut(), keys.t(), queries.slice(query_part));
                for (position, scores) in band.zip(scores.values.chunks_mut(seen.len())) {
                    let visible = self.visible_range(position);
                    self.masked_softmax(
                        scores,
                        visible.start - seen.start..visible.end - seen.start,
                        head,
                    );
                }
                let values = values.slice(kv_part);
                Precision::F32.add_low_rank(outputs.slice_mut(query_part), values, scores.view());
            }
        }
    }

    pub fn visible_range(&self, position: usize) -> Range<usize> {
        self.sliding_window
            .map_or(0, |sliding_window| (position + 1).saturating_sub(sliding_window))
            ..position + 1
    }

    /// Turns one query's scores into attention weights, which are zero outside `visible`.
    pub fn masked_softmax(&self, scores: &mut [f32], visible: Range<usize>, head: usize) {
        scores[..visible.start].fill(0.0);
        scores[visible.end..].fill(0.0);
        let scores = &mut scores[visible];
        if let Some(cap) = self.config.score_cap {
            soft_cap(scores, cap);
        }
        softmax(scores, self.sinks.as_ref().map(|sinks| sinks[head]));
    }
}

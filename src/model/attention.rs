//! Causal attention with rotary positions and grouped key heads.

use faer::linalg::matmul::matmul;
use faer::{Accum, MatMut, MatRef, Par};

use super::WINDOW;
use super::matrix::{Matrix, softmax};
use crate::error::{Result, ensure, error};
use crate::family::Architecture;

/// Queries are taken in bands, so that most of the masked half is never computed.
const QUERY_BAND: usize = 128;

pub(super) struct Attention {
    head_len: usize,
    /// The sine and cosine of each pair's angle, for each position.
    turns: Vec<Vec<(f32, f32)>>,
}

impl Attention {
    pub fn new(architecture: &Architecture) -> Result<Self> {
        let Architecture { head_len, ref rope, .. } = *architecture;
        ensure!(rope.len == head_len, Unsupported, "`partial_rotary_factor` is not supported");
        let pairs = rope.pairs().ok_or_else(|| {
            let name = rope.scaling.name();
            error!(Unsupported, "rope scaling `{name}` is not supported, only linear and llama3")
        })?;
        let at = |position: usize| {
            let angles = pairs.iter().map(|pair| position as f64 * pair.frequency / pair.stretch);
            angles.map(|angle| (angle.sin() as f32, angle.cos() as f32)).collect()
        };
        Ok(Self { head_len, turns: (0..WINDOW).map(at).collect() })
    }

    /// Rotates each head of one token's queries or keys.
    pub fn rotate(&self, heads: &mut [f32], position: usize) {
        for head in heads.chunks_exact_mut(self.head_len) {
            let (first, second) = head.split_at_mut(self.head_len / 2);
            for ((a, b), (sin, cos)) in first.iter_mut().zip(second).zip(&self.turns[position]) {
                (*a, *b) = (*a * cos - *b * sin, *b * cos + *a * sin);
            }
        }
    }

    /// Mixes the values of one sequence, for queries that are its last tokens.
    pub fn attend(
        &self,
        [queries, keys, values]: [MatRef<'_, f32>; 3],
        mut mixed: MatMut<'_, f32>,
    ) {
        let (len, earlier) = (self.head_len, keys.ncols() - queries.ncols());
        let (group, scale) = (queries.nrows() / keys.nrows(), (len as f32).sqrt().recip());
        let mut scores = Matrix::zeros(keys.ncols(), QUERY_BAND.min(queries.ncols()));
        for head in 0..queries.nrows() / len {
            for first in (0..queries.ncols()).step_by(QUERY_BAND) {
                let count = QUERY_BAND.min(queries.ncols() - first);
                let seen = earlier + first + count;
                let [keys, values] =
                    [keys, values].map(|all| all.submatrix(head / group * len, 0, len, seen));
                let queries = queries.submatrix(head * len, first, len, count);
                matmul(
                    scores.submatrix_mut(0, 0, seen, count),
                    Accum::Replace,
                    keys.transpose(),
                    queries,
                    scale,
                    Par::Seq,
                );
                for query in 0..count {
                    let (visible, masked) =
                        scores.col_as_slice_mut(query).split_at_mut(earlier + first + query + 1);
                    softmax(visible);
                    masked.fill(0.0);
                }
                let own = mixed.as_mut().submatrix_mut(head * len, first, len, count);
                matmul(
                    own,
                    Accum::Replace,
                    values,
                    scores.submatrix(0, 0, seen, count),
                    1.0,
                    Par::Seq,
                );
            }
        }
    }
}

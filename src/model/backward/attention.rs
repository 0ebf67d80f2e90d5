//! The backward pass of attention: from the gradients of its outputs to those of the query, key and
//! value projections' outputs, through softmax, soft-capping, RoPE and QK norms.

use ndarray::{ArrayView2, ArrayViewMut2, Axis, s};
use rayon::prelude::*;

use super::soft_cap_derivative;
use crate::model::attention::Attention;
use crate::model::gemm::Precision;
use crate::model::matrix::Matrix;
use crate::model::vectors::{dot, soft_cap};

impl Attention {
    /// The gradients of queries, keys and values, given those of the attention outputs.
    pub(super) fn backward(&self, projected: [Matrix; 3], grad_outputs: &Matrix) -> [Matrix; 3] {
        let mut prepared = projected.clone();
        self.prepare(&mut prepared);
        let mut gradients =
            prepared.each_ref().map(|matrix| Matrix::zeros(matrix.rows(), matrix.columns()));
        let len = self.positions.len();
        let mut views = gradients.each_mut().map(Matrix::view_mut);
        let [queries, keys, values] =
            views.each_mut().map(|view| view.axis_chunks_iter_mut(Axis(1), len));
        let sequences: Vec<_> = queries.zip(keys).zip(values).collect();
        sequences.into_par_iter().enumerate().for_each(|(sequence, ((queries, keys), values))| {
            let tokens = s![.., sequence * len..(sequence + 1) * len];
            let prepared = prepared.each_ref().map(|matrix| matrix.view().slice_move(tokens));
            let grad_outputs = grad_outputs.view().slice_move(tokens);
            self.backward_sequence(prepared, grad_outputs, [queries, keys, values]);
        });
        self.backward_preparation(&projected, &mut gradients);
        gradients
    }

    fn backward_sequence(
        &self,
        [queries, keys, values]: [ArrayView2<'_, f32>; 3],
        grad_outputs: ArrayView2<'_, f32>,
        [mut grad_queries, mut grad_keys, mut grad_values]: [ArrayViewMut2<'_, f32>; 3],
    ) {
        let len = self.positions.len();
        let group = queries.nrows() / keys.nrows();
        let channels = |head: usize| s![head * self.head_dim..(head + 1) * self.head_dim, ..];
        for head in 0..queries.nrows() / self.head_dim {
            let query_head = channels(head);
            let kv_head = channels(head / group);
            // Both matrices have a row for each key, and a column for each query.
            let [mut scores, mut grad_weights] = [0, 0].map(|_| Matrix::zeros(len, len));
            Precision::F32.add_low_rank(
                scores.view_mut(),
                keys.slice(kv_head).t(),
                queries.slice(query_head),
            );
            Precision::F32.add_low_rank(
                grad_weights.view_mut(),
                values.slice(kv_head).t(),
                grad_outputs.slice(query_head),
            );
            let mut weights = scores.clone();
            weights.edit_columns(|query, scores| {
                self.masked_softmax(scores, self.visible_range(query), head)
            });
            let grad_scores = self.backward_softmax(scores, &weights, &grad_weights);

            Precision::F32.add_low_rank(
                grad_values.slice_mut(kv_head),
                grad_outputs.slice(query_head),
                weights.view().t(),
            );
            Precision::F32.add_low_rank(
                grad_keys.slice_mut(kv_head),
                queries.slice(query_head),
                grad_scores.view().t(),
            );
            Precision::F32.add_low_rank(
                grad_queries.slice_mut(query_head),
                keys.slice(kv_head),
                grad_scores.view(),
            );
        }
    }

    fn backward_softmax(&self, mut scores: Matrix, weights: &Matrix, gradients: &Matrix) -> Matrix {
        let cap = self.config.score_cap;
        scores.edit_columns(|query, scores| {
            let weights = weights.column(query);
            let gradients = gradients.column(query);
            let mean = dot(weights, gradients);
            cap.inspect(|&cap| soft_cap(scores, cap));
            for (score, (weight, gradient)) in scores.iter_mut().zip(weights.iter().zip(gradients))
            {
                *score = weight * (gradient - mean) * soft_cap_derivative(*score, cap);
            }
        });
        scores
    }

    /// Backpropagates through the steps of [`prepare`](Self::prepare), from the last to the first.
    fn backward_preparation(&self, projected: &[Matrix; 3], gradients: &mut [Matrix; 3]) {
        for (index, (projected, gradients)) in projected.iter().zip(gradients).enumerate() {
            let norm = self.norms.as_ref().and_then(|norms| norms.get(index));
            let rope = self.rope.as_ref().filter(|_| index < 2);
            gradients.edit_columns(|token, gradients| {
                if let Some(rope) = rope {
                    for head in gradients.chunks_exact_mut(self.head_dim) {
                        rope.rotate(head, token % self.positions.len(), -1.0);
                    }
                }
                if index == 0 {
                    gradients.iter_mut().for_each(|gradient| *gradient *= self.config.score_scale);
                }
                if let Some(limit) = self.config.clip_qkv {
                    let mut values = projected.column(token).to_vec();
                    norm.inspect(|norm| norm.normalize(&mut values));
                    let clamped =
                        gradients.iter_mut().zip(values).filter(|(_, value)| value.abs() > limit);
                    clamped.for_each(|(gradient, _)| *gradient = 0.0);
                }
                if let Some(norm) = norm {
                    norm.backward(projected.column(token), gradients);
                }
            });
        }
    }
}

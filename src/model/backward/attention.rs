//! Back through attention.

use ndarray::{ArrayView2, ArrayViewMut2, Axis, s};
use rayon::prelude::*;

use super::cap_slope;
use crate::model::attention::Attention;
use crate::model::gemm::Precision;
use crate::model::matrix::Matrix;
use crate::model::vectors::{dot, soft_cap};

impl Attention {
    /// The gradients of queries, keys and values, given those of their mix.
    pub(super) fn backward(&self, projected: [Matrix; 3], of_mixed: &Matrix) -> [Matrix; 3] {
        let mut prepared = projected.clone();
        self.prepare(&mut prepared);
        let mut gradients = prepared.each_ref().map(|own| Matrix::zeros(own.rows(), own.columns()));
        let len = self.positions.len();
        let mut views = gradients.each_mut().map(Matrix::view_mut);
        let [queries, keys, values] =
            views.each_mut().map(|own| own.axis_chunks_iter_mut(Axis(1), len));
        let sequences: Vec<_> = queries.zip(keys).zip(values).collect();
        sequences.into_par_iter().enumerate().for_each(|(sequence, ((queries, keys), values))| {
            let tokens = s![.., sequence * len..(sequence + 1) * len];
            let prepared = prepared.each_ref().map(|own| own.view().slice_move(tokens));
            let of_mixed = of_mixed.view().slice_move(tokens);
            self.backward_sequence(prepared, of_mixed, [queries, keys, values]);
        });
        self.backward_preparation(&projected, &mut gradients);
        gradients
    }

    fn backward_sequence(
        &self,
        [queries, keys, values]: [ArrayView2<'_, f32>; 3],
        of_mixed: ArrayView2<'_, f32>,
        [mut of_queries, mut of_keys, mut of_values]: [ArrayViewMut2<'_, f32>; 3],
    ) {
        let len = self.positions.len();
        let group = queries.nrows() / keys.nrows();
        let channels = |head: usize| s![head * self.head_len..(head + 1) * self.head_len, ..];
        for head in 0..queries.nrows() / self.head_len {
            let own = channels(head);
            let shared = channels(head / group);
            // These have a row for each key, and a column for each query.
            let [mut scores, mut of_weights] = [0, 0].map(|_| Matrix::zeros(len, len));
            Precision::F32.add_product(
                scores.view_mut(),
                keys.slice(shared).t(),
                queries.slice(own),
            );
            Precision::F32.add_product(
                of_weights.view_mut(),
                values.slice(shared).t(),
                of_mixed.slice(own),
            );
            let mut weights = scores.clone();
            weights.edit_columns(|query, own| self.weigh(own, self.seen_from(query), head));
            let of_scores = self.backward_weighing(scores, &weights, &of_weights);

            Precision::F32.add_product(
                of_values.slice_mut(shared),
                of_mixed.slice(own),
                weights.view().t(),
            );
            Precision::F32.add_product(
                of_keys.slice_mut(shared),
                queries.slice(own),
                of_scores.view().t(),
            );
            Precision::F32.add_product(
                of_queries.slice_mut(own),
                keys.slice(shared),
                of_scores.view(),
            );
        }
    }

    fn backward_weighing(
        &self,
        mut scores: Matrix,
        weights: &Matrix,
        gradients: &Matrix,
    ) -> Matrix {
        let cap = self.wiring.score_cap;
        scores.edit_columns(|query, scores| {
            let weights = weights.column(query);
            let gradients = gradients.column(query);
            let mean = dot(weights, gradients);
            cap.inspect(|&cap| soft_cap(scores, cap));
            for (score, (weight, slope)) in scores.iter_mut().zip(weights.iter().zip(gradients)) {
                *score = weight * (slope - mean) * cap_slope(*score, cap);
            }
        });
        scores
    }

    /// Goes through the steps of [`prepare`](Self::prepare) from the last to the first.
    fn backward_preparation(&self, projected: &[Matrix; 3], gradients: &mut [Matrix; 3]) {
        for (index, (projected, gradients)) in projected.iter().zip(gradients).enumerate() {
            let norm = self.norms.as_ref().and_then(|norms| norms.get(index));
            let rope = self.rope.as_ref().filter(|_| index < 2);
            gradients.edit_columns(|token, gradients| {
                if let Some(rope) = rope {
                    for head in gradients.chunks_exact_mut(self.head_len) {
                        rope.rotate(head, token % self.positions.len(), -1.0);
                    }
                }
                if index == 0 {
                    gradients.iter_mut().for_each(|slope| *slope *= self.wiring.score_scale);
                }
                if let Some(limit) = self.wiring.attention_limit {
                    let mut values = projected.column(token).to_vec();
                    norm.inspect(|norm| norm.normalize(&mut values));
                    let clamped =
                        gradients.iter_mut().zip(values).filter(|(_, own)| own.abs() > limit);
                    clamped.for_each(|(slope, _)| *slope = 0.0);
                }
                if let Some(norm) = norm {
                    norm.backward(projected.column(token), gradients);
                }
            });
        }
    }
}

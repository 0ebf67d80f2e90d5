//! The scale search for ggml's types: the scales under which rounding to nearest has the least
//! squared error, weighted by each input channel's importance if that is known.
//!
//! Each group tries several steps around its range, and refits each by least squares. The largest
//! results give the block's `d` and `dmin`. Each group then tries the multiples of those next to its
//! own. Blocks are searched side by side, one in each SIMD lane, so every instruction set gives the
//! same bits.

use std::ops::{Mul, Sub};

use fearless_simd::prelude::*;
use fearless_simd::{dispatch, f32x16};

use super::blocks::{BlockType, Levels, Scale, Scales};
use crate::kernel::Backend;

const LANES: usize = 16;
type PerLane = [f32; LANES];

/// A guess puts a group's smallest and largest value this many levels beyond the lowest and the
/// highest level. Without a minimum, the value of largest magnitude goes beyond one end, or the other.
const OVERSHOOTS: [f32; 4] = [-0.4, 0.0, 0.4, 0.8];
const OVERSHOOTS_WITHOUT_MIN: [f32; 8] = [-1.0, -0.7, -0.4, -0.15, 0.1, 0.35, 0.6, 0.9];

impl BlockType {
    /// The scales of whole blocks of finite values. `importances` has a weight for each value.
    pub fn search(&self, values: &[f32], importances: Option<&[f32]>) -> Scales {
        let mut scales = Scales::default();
        let mut lanes = vec![[0.0; LANES]; self.block_len];
        let mut weights = vec![[1.0; LANES]; self.block_len];
        let guesses = self.guesses();
        let batch_len = LANES * self.block_len;
        dispatch!(Backend::current().vector_level(), simd => {
            for (batch, values) in values.chunks(batch_len).enumerate() {
                spread(values, &mut lanes);
                if let Some(importances) = importances {
                    spread(&importances[batch * batch_len..][..values.len()], &mut weights);
                }
                let search = Search { simd, ty: self, guesses: &guesses, values: &lanes, weights: &weights };
                search.run(values.len() / self.block_len, &mut scales);
            }
        });
        scales
    }

    /// The scales that are worth trying for a group.
    pub fn guesses(&self) -> Vec<Guess> {
        let (lowest, highest) = self.levels.ends();
        if self.has_min() {
            let guess = |below, above| Guess { span: highest + below + above, below };
            return OVERSHOOTS
                .iter()
                .flat_map(|&below| OVERSHOOTS.map(|above| guess(below, above)))
                .collect();
        }
        let spacing = if let Levels::NonLinear = self.levels { 20.0 } else { 1.0 };
        let spans = |overshoot: &f32| [lowest - spacing * overshoot, highest + spacing * overshoot];
        OVERSHOOTS_WITHOUT_MIN
            .iter()
            .flat_map(spans)
            .map(|span| Guess { span, below: 0.0 })
            .collect()
    }

    /// What a group's levels must cover, given its smallest and largest value, which enclose zero:
    /// the range and its start if there is a minimum, and else the value of largest magnitude.
    #[inline(always)]
    pub fn extent(&self, low: f32, high: f32) -> Scale {
        let extreme = if -low > high { low } else { high };
        if self.has_min() {
            Scale { step: high - low, min: -low }
        } else {
            Scale { step: extreme, min: 0.0 }
        }
    }
}

/// A way to lay levels over a group's [extent](BlockType::extent).
#[derive(Clone, Copy)]
pub(crate) struct Guess {
    /// The extent, in steps.
    span: f32,
    /// The steps by which the smallest value lies below the lowest level.
    below: f32,
}

impl Guess {
    /// The step and the minimum, for one extent or for a vector of them.
    #[inline(always)]
    pub fn apply<T: Copy + Mul<f32, Output = T> + Sub<Output = T>>(
        self,
        range: T,
        min: T,
    ) -> (T, T) {
        let step = range * self.span.recip();
        (step, min - step * self.below)
    }
}

/// Puts each block of `values` into a lane.
#[inline(always)]
fn spread(values: &[f32], lanes: &mut [PerLane]) {
    let blocks: Vec<_> = values.chunks(lanes.len()).collect();
    Backend::current().transpose_from(&blocks, 0..lanes.len(), lanes.as_flattened_mut(), LANES);
}

/// The search for one batch of blocks, or for one group of each.
#[derive(Clone, Copy)]
struct Search<'a, S> {
    simd: S,
    ty: &'a BlockType,
    guesses: &'a [Guess],
    values: &'a [PerLane],
    weights: &'a [PerLane],
}

/// A scale for each lane, and its weighted squared error.
#[derive(Clone, Copy)]
struct Fit<S: Simd> {
    step: f32x16<S>,
    min: f32x16<S>,
    loss: f32x16<S>,
}

impl<S: Simd> Fit<S> {
    #[inline(always)]
    fn or_better(self, other: Self) -> Self {
        let is_better = other.loss.simd_lt(self.loss);
        Self {
            step: is_better.select(other.step, self.step),
            min: is_better.select(other.min, self.min),
            loss: is_better.select(other.loss, self.loss),
        }
    }

    #[inline(always)]
    fn scale(&self, lane: usize) -> Scale {
        Scale { step: self.step[lane], min: self.min[lane] }
    }
}

impl<S: Simd> Search<'_, S> {
    /// Appends the scales of the first `count` lanes.
    #[inline(always)]
    fn run(self, count: usize, scales: &mut Scales) {
        let groups = self.ty.groups();
        let mut fits = [self.unscored([Scale::default(); LANES]); 16];
        let fits = &mut fits[..groups];
        for (index, fit) in fits.iter_mut().enumerate() {
            *fit = self.group(index).best_free_scale();
        }
        let block = self.block_scale(fits);
        for (index, fit) in fits.iter_mut().enumerate() {
            *fit = if groups == 1 { block } else { self.group(index).best_multiple(block, *fit) };
        }
        for lane in 0..count {
            scales.blocks.push(block.scale(lane));
            scales.groups.extend(fits.iter().map(|fit| fit.scale(lane)));
        }
    }

    #[inline(always)]
    fn group(self, index: usize) -> Self {
        let range = index * self.ty.group_len..(index + 1) * self.ty.group_len;
        Self { values: &self.values[range.clone()], weights: &self.weights[range], ..self }
    }

    /// The values and their weights at each position.
    #[inline(always)]
    fn positions(self) -> impl Iterator<Item = (f32x16<S>, f32x16<S>)> {
        let each = self.values.iter().zip(self.weights);
        each.map(move |(&values, &weights)| {
            (values.simd_into(self.simd), weights.simd_into(self.simd))
        })
    }

    #[inline(always)]
    fn splat(self, value: f32) -> f32x16<S> {
        f32x16::splat(self.simd, value)
    }

    #[inline(always)]
    fn unscored(self, scales: [Scale; LANES]) -> Fit<S> {
        Fit {
            step: scales.map(|scale| scale.step).simd_into(self.simd),
            min: scales.map(|scale| scale.min).simd_into(self.simd),
            loss: self.splat(f32::INFINITY),
        }
    }

    #[inline(always)]
    fn reciprocal(self, steps: f32x16<S>) -> f32x16<S> {
        steps.abs().simd_gt(1e-30).select(self.splat(1.0) / steps, self.splat(0.0))
    }

    /// The best scale of a group, if it could have any.
    #[inline(always)]
    fn best_free_scale(self) -> Fit<S> {
        let (mut low, mut high) = (self.splat(0.0), self.splat(0.0));
        for (values, _) in self.positions() {
            (low, high) = (low.min(values), high.max(values));
        }
        let extent =
            self.unscored(std::array::from_fn(|lane| self.ty.extent(low[lane], high[lane])));
        let mut best = extent;
        for guess in self.guesses {
            let (step, min) = guess.apply(extent.step, extent.min);
            best = best.or_better(self.refit(step, min));
        }
        best
    }

    /// Rounds under a guess, and returns the scale that fits those levels best.
    #[inline(always)]
    fn refit(self, step: f32x16<S>, min: f32x16<S>) -> Fit<S> {
        // Weighted sums of the products of levels `l`, residuals `r` in steps, and one.
        let [mut ll, mut lr, mut rr, mut l, mut r, mut total] = [self.splat(0.0); 6];
        let reciprocal = self.reciprocal(step);
        for (values, weights) in self.positions() {
            let scaled = (min + values) * reciprocal;
            let level = self.ty.levels.round(scaled);
            let residual = scaled - level;
            let (weighted_level, weighted_residual) = (level * weights, residual * weights);
            ll += weighted_level * level;
            lr += weighted_level * residual;
            rr += weighted_residual * residual;
            (l, r, total) = (l + weighted_level, r + weighted_residual, total + weights);
        }
        let mut stretch = lr * self.reciprocal(ll);
        let mut shift = self.splat(0.0);
        if self.ty.has_min() {
            let reciprocal = self.reciprocal(total * ll - l * l);
            stretch = (total * lr - l * r) * reciprocal;
            shift = (ll * r - l * lr) * reciprocal;
        }
        let loss = (rr - stretch * lr - shift * r) * step * step;
        Fit { step: step + stretch * step, min: min - shift * step, loss }
    }

    /// The `d` and `dmin` whose widest multiples reach the largest step and minimum.
    #[inline(always)]
    fn block_scale(self, fits: &[Fit<S>]) -> Fit<S> {
        let mut block = self.unscored([Scale::default(); LANES]);
        for fit in fits {
            block.step = fit.step.abs().simd_gt(block.step.abs()).select(fit.step, block.step);
            block.min = block.min.max(fit.min);
        }
        self.unscored(std::array::from_fn(|lane| self.ty.block_scale(block.scale(lane))))
    }

    /// The best scale of a group among the multiples of the block's that are next to `free`.
    #[inline(always)]
    fn best_multiple(self, block: Fit<S>, free: Fit<S>) -> Fit<S> {
        const NEIGHBOURS: [f32; 3] = [0.0, -1.0, 1.0];
        let steps = free.step * self.reciprocal(block.step);
        let mins = free.min * self.reciprocal(block.min);
        let mut best = self.unscored([Scale::default(); LANES]);
        for min_offset in &NEIGHBOURS[..if self.ty.has_min() { 3 } else { 1 }] {
            for step_offset in NEIGHBOURS {
                let step = block.step * self.ty.multiples().round(steps + step_offset);
                let min = block.min * self.ty.multiples().round(mins + *min_offset);
                best = best.or_better(Fit { step, min, loss: self.loss(step, min) });
            }
        }
        best
    }

    #[inline(always)]
    fn loss(self, step: f32x16<S>, min: f32x16<S>) -> f32x16<S> {
        let reciprocal = self.reciprocal(step);
        let mut loss = self.splat(0.0);
        for (values, weights) in self.positions() {
            let shifted = min + values;
            let error = shifted - step * self.ty.levels.round(shifted * reciprocal);
            loss += error * error * weights;
        }
        loss
    }
}

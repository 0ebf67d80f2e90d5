//! NVFP4's scales: an E4M3 per block under an `f32` global scale per tensor, or an E5M3 alone. Each
//! is ModelOpt's formula, or the result of a scale search (`ScaleRule::Mse`).
//!
//! All arithmetic is `f32`, in the order that NVIDIA's ModelOpt uses.

use core::ops::RangeInclusive;

use super::{BlockFormat, Encoder, ScaleRule, amax, pairwise_sum};
use crate::element::{E2M1, E4M3};

/// The scale codes that the scale search tries, relative to the default one. Six codes up, the
/// block's largest element lands near 4 rather than 6, where the grid is denser.
pub(crate) const NVFP4_SEARCH: RangeInclusive<i32> = -2..=6;

/// The largest element under the largest block scale: the magnitude whose global scale is 1.
pub(crate) const NVFP4_RANGE: f32 = E2M1::MAX.to_f32() * E4M3::MAX.to_f32();

/// The global scale of NVFP4: `weight_scale_2` in ModelOpt, `weight_global_scale` in
/// compressed-tensors.
///
/// Vendors store it either way up. The reciprocal of an `f32` is rounded, so the direction is
/// kept in order to decode exactly as they do.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
#[doc(alias = "global_scale", alias = "weight_scale_2", alias = "weight_global_scale")]
pub enum TensorFactor {
    /// Block scales are multiplied by it, as in ModelOpt, torchao and GGUF.
    Multiply(f32),
    /// Block scales are divided by it, as in compressed-tensors.
    Divide(f32),
}

impl TensorFactor {
    /// The global scale of every MX format.
    pub const ONE: Self = Self::Multiply(1.0);

    /// What an element under `block_scale` is multiplied by.
    #[inline]
    pub fn apply(self, block_scale: f32) -> f32 {
        match self {
            Self::Multiply(global_scale) => block_scale * global_scale,
            Self::Divide(divisor) => block_scale / divisor,
        }
    }
}

/// The global scale that gives `amax` the largest element under the largest block scale.
pub(crate) fn nvfp4_global_scale(amax: f32) -> f32 {
    if amax == 0.0 {
        return 1.0;
    }
    (amax / NVFP4_RANGE).max(f32::MIN_POSITIVE)
}

/// The scale code for a block: ModelOpt's, or under `Mse` the best of the scale search.
pub(super) fn choose(encoder: &Encoder, values: &[f64]) -> u8 {
    let Encoder { format, rule, global_scale, .. } = *encoder;
    let amax = amax(values) as f32;
    if !amax.is_finite() {
        return format.scale.nan_code(false) as u8;
    }
    let wanted = if amax == 0.0 { 1.0 } else { amax / (E2M1::MAX.to_f32() * global_scale) };
    let default = format.scale.nearest(wanted.into()).max(1);
    if rule != Some(ScaleRule::Mse) {
        return default as u8;
    }
    let error = |code| squared_error(format.scale.value(code) as f32, global_scale, values);
    let mut best = (error(default), default);
    for offset in NVFP4_SEARCH {
        let code = default.saturating_add_signed(offset).clamp(1, format.scale.max_code());
        let error = error(code);
        if error < best.0 {
            best = (error, code);
        }
    }
    best.1 as u8
}

/// A block's squared error. In units of the global scale, it neither overflows nor vanishes.
fn squared_error(scale: f32, global_scale: f32, values: &[f64]) -> f32 {
    let mut terms = [0.0; BlockFormat::NVFP4.len];
    for (term, &value) in terms.iter_mut().zip(values) {
        let scaled = value as f32 / (scale * global_scale);
        let error = scaled - E2M1::from_f32(scaled).to_f32();
        *term = error * error;
    }
    pairwise_sum(&mut terms) * (scale * scale)
}

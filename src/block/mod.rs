//! Blocks of elements under one scale: the scalar reference that every kernel must match.

mod codec;
mod nvfp4;
pub(crate) mod packing;
mod scale_rule;
mod typed;

pub(crate) use codec::{BlockFormat, Encoder, MAX_BLOCK_LEN};
pub use nvfp4::TensorFactor;
pub(crate) use nvfp4::{NVFP4_RANGE, NVFP4_SEARCH, nvfp4_global_scale};
pub use scale_rule::ScaleRule;
pub use typed::{BlockLen, Len, MxBlock, MxElement};

/// Sums neighbours, then neighbouring sums, and so on: an order that vectors of any width can
/// follow. The length must be a power of two.
#[inline(always)]
pub(crate) fn pairwise_sum(terms: &mut [f32]) -> f32 {
    let mut len = terms.len();
    while len > 1 {
        len /= 2;
        for i in 0..len {
            terms[i] = terms[2 * i] + terms[2 * i + 1];
        }
    }
    terms[0]
}

/// The largest magnitude, or NaN if there is one.
fn amax(values: &[f64]) -> f64 {
    f64::from_bits(values.iter().map(|value| value.abs().to_bits()).max().unwrap_or(0))
}

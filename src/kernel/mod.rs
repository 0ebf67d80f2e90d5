//! SIMD kernels for quantizing, dequantizing and matrix products, which [`crate::tensor`] calls on
//! runs of blocks. Quantizing and dequantizing are bit-identical to [`crate::block`].
//!
//! Each kernel is written once, on 512-bit vectors that narrower instruction sets split. Most work
//! a tile at a time, and hand a tile with NaN, infinity or an extreme magnitude to the scalar
//! code, so that the vector code needs no special cases. Helpers are `#[inline(always)]` because
//! only inlined code gets the instruction set that was dispatched on.

mod backend;
mod cast;
mod columns;
mod decode;
mod dequantize;
mod encode;
mod fold;
mod intrinsics;
mod lanes;
mod low_rank;
mod pack;
mod product;
mod quantize;
mod reduce;
mod round;
mod stage;
#[cfg(test)]
mod tests;
mod transpose;

pub(crate) use backend::Backend;
pub use backend::simd_level;

pub(crate) use product::{
    FloatSpan, Inputs, IntegerSpan, MAX_INPUT_ROWS, PANEL_ROWS, Product, SPAN_LEN,
};
pub(crate) use reduce::ErrorSums;

/// The elements in one vector of 16-bit lanes.
const LANES: usize = 32;
/// The vectors in a tile: enough that their block maxima fill whole vectors.
const VECTORS: usize = 16;
/// The elements in a tile. Every block length divides it.
const TILE: usize = LANES * VECTORS;
/// The most blocks that a tile can hold.
const TILE_BLOCKS: usize = TILE / 16;

/// Calls a function that is generic over [`lanes::Lanes`] on a `FloatSlice` or `FloatSliceMut`,
/// or evaluates the second expression for `f64` and on the scalar backend.
macro_rules! with_lanes {
    ($level:expr, $slice:ident($values:ident), $found:ident => $vector:expr, $scalar:expr) => {
        match ($level, $values) {
            (Some($found), $slice::F32($values)) => $vector,
            (Some($found), $slice::F16($values)) => $vector,
            (Some($found), $slice::Bf16($values)) => $vector,
            (None, $slice::F32($values)) => $scalar,
            (None, $slice::F16($values)) => $scalar,
            (None, $slice::Bf16($values)) => $scalar,
            (_, $slice::F64($values)) => $scalar,
        }
    };
}
use with_lanes;

/// As `dispatch!`, for a kernel too large to compile for more than AVX-512, AVX2 and NEON. On any
/// other level, or none, it evaluates the second expression.
macro_rules! dispatch_modern {
    ($level:expr, $simd:ident => $vector:expr, $other:expr) => {{
        use fearless_simd::{Level, Simd};
        match $level {
            #[cfg(target_arch = "x86_64")]
            Some(Level::Avx512($simd)) => $simd.vectorize(
                #[inline(always)]
                || $vector,
            ),
            #[cfg(target_arch = "x86_64")]
            Some(Level::Avx2($simd)) => $simd.vectorize(
                #[inline(always)]
                || $vector,
            ),
            #[cfg(target_arch = "aarch64")]
            Some(Level::Neon($simd)) => $simd.vectorize(
                #[inline(always)]
                || $vector,
            ),
            _ => $other,
        }
    }};
}
use dispatch_modern;

//! Quantized tensors: quantizing and dequantizing arrays on threads, matrix products, and error
//! statistics. This layer handles shapes and axes, and hands runs of blocks to [`crate::kernel`].

mod amax;
mod batch;
mod block;
mod dequantize;
mod format;
mod mx_tensor;
mod panels;
mod plane;
mod product;
mod quantizer;
mod spin_pool;
mod stats;

mod swizzle;

pub use batch::Batch;
pub use format::Format;
pub use mx_tensor::MxTensor;
pub(crate) use plane::Plane;
pub use quantizer::Quantizer;
pub use stats::ErrorStats;
pub(crate) use swizzle::{SWIZZLE_ROWS, position_in_band, swizzled_len, swizzled_shape};
pub use swizzle::{swizzle_scales, unswizzle_scales};

/// A shape that takes no allocation for a matrix, of which a model may have a million.
pub(crate) type Shape = smallvec::SmallVec<[usize; 2]>;

/// The logical axes in stored order: the block axis last, the others as they were.
pub(crate) fn stored_order(rank: usize, block_axis: usize) -> Vec<usize> {
    (0..rank).filter(|&axis| axis != block_axis).chain([block_axis]).collect()
}

/// The number of elements, unless the shape is too large for an array, even an empty one.
pub(crate) fn checked_len(shape: &[usize]) -> Option<usize> {
    let nonzero = shape.iter().try_fold(1_usize, |len, &dim| len.checked_mul(dim.max(1)))?;
    // Its size as `f64` fits a `usize`, and its size in bits, even padded, a `u64`.
    (nonzero <= usize::MAX >> 3 && nonzero as u64 <= u64::MAX >> 8).then(|| shape.iter().product())
}

/// The same range in units that are `size` times smaller.
pub(crate) fn times(range: std::ops::Range<usize>, size: usize) -> std::ops::Range<usize> {
    range.start * size..range.end * size
}

//! x
mod block;
pub mod cast;
pub mod element;
mod error;
mod kernel;
mod tensor;
mod text;

pub use block::{BlockLen, Len, MxBlock, MxElement, ScaleRule, TensorFactor};
pub use error::{Error, ErrorKind, Result};
pub use kernel::simd_level;
pub use tensor::{ErrorStats, Format, MxTensor, Quantizer, swizzle_scales, unswizzle_scales};
pub use {half, ndarray};

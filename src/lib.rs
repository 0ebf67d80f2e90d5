//! x
mod block;
pub mod cast;
mod checkpoint;
mod container;
pub mod element;
mod progress;
mod error;
mod kernel;
mod tensor;
mod text;

pub use block::{BlockLen, Len, MxBlock, MxElement, ScaleRule, TensorFactor};
pub use checkpoint::{Activations, Checkpoint, IfExists, Layout, Target, TensorInfo, TensorRef, save};
pub use progress::Progress;
pub use error::{Error, ErrorKind, Result};
pub use kernel::simd_level;
pub use tensor::{ErrorStats, Format, MxTensor, Quantizer, swizzle_scales, unswizzle_scales};
pub use {half, ndarray};

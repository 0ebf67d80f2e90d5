//! x
mod block;
pub mod cast;
mod checkpoint;
mod container;
mod convert;
pub mod element;
mod error;
#[cfg(feature = "hub")]
pub mod hub;
mod kernel;
#[cfg(feature = "model")]
pub mod model;
mod progress;
mod tensor;
mod text;

pub use block::{BlockLen, Len, MxBlock, MxElement, ScaleRule, TensorFactor};
pub use checkpoint::{
    Activations, Checkpoint, IfExists, Layout, Target, TensorInfo, TensorRef, save,
};
pub use convert::{
    CodeUsage, Comparison, DenseType, Plan, Recipe, Report, TensorComparison, TensorReport, compare,
};
pub use error::{Error, ErrorKind, Result};
pub use kernel::simd_level;
pub use progress::Progress;
pub use tensor::{ErrorStats, Format, MxTensor, Quantizer, swizzle_scales, unswizzle_scales};
pub use {half, ndarray};

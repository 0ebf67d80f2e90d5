//! OCP Microscaling (MX) tensors, in which 32 elements of 4, 6 or 8 bits share one scale.
//!
//! ```
//! use microscale::ndarray::Array;
//! use microscale::{Format, Quantizer};
//!
//! let weights = Array::from_elem((4, 64), 0.7_f32);
//! let tensor = Quantizer::new(Format::MXFP4).quantize(&weights)?;
//! assert_eq!(tensor.element_bytes().len() + tensor.scale_bytes().len(), 4 * 2 * 17);
//! assert_eq!(tensor.matvec(&Array::ones(64))?[0], 64.0 * 0.75);
//! # Ok::<(), microscale::Error>(())
//! ```
//!
//! | To | Start at |
//! |---|---|
//! | convert single numbers, or slices of them | [`element`], [`cast`] |
//! | work on one block | [`MxBlock`] |
//! | quantize an array, and compute with it | [`Quantizer`], [`MxTensor`] |
//! | quantize under scales of your own | [`Quantizer::quantize_under`], [`MxBlock::quantize_under`] |
//! | multiply in an engine's inner loop | [`Batch`], [`MxTensor::linear_into`] |
//! | read and save tensors | [`Checkpoint`], [`save`] |
//! | quantize, decode, convert or compare whole models | [`Plan`], [`compare`] |
//! | write tensors of your own, or share a run among processes | [`Recipe::tensor`], [`Plan::run_shared`] |
//! | tell whether a download is sound | [`check`] |
//!
//! The feature `hub` adds downloads from Hugging Face, `model` adds evaluation and calibration, and
//! `pickle` reads PyTorch's files. The default feature, `cli`, adds them all and the command line.

mod adapter;
mod block;
pub mod cast;
mod checkpoint;
#[cfg(feature = "cli")]
#[doc(hidden)]
pub mod cli;
mod container;
mod convert;
pub mod element;
mod error;
mod family;
#[cfg(feature = "hub")]
pub mod hub;
mod kernel;
#[cfg(feature = "model")]
pub mod model;
mod progress;
mod suggestions;
mod table;
mod tensor;
mod text;
mod tokenizer;
mod warning;
mod window;

pub use block::{BlockLen, Len, MxBlock, MxElement, ScaleRule, TensorFactor};
pub use checkpoint::{
    Activations, Checkpoint, IfExists, Layout, Target, TensorInfo, TensorRef, TransformersModel,
    save,
};
pub use convert::{
    Assignment, CodeUsage, Comparison, DenseType, EngineReport, Filter, Finding, FindingCode,
    FinishedPart, Health, Inspection, Plan, PlanPart, Recipe, Report, Size, TensorComparison,
    TensorReport, assign, check, check_with, compare, compare_filtered, compare_with, inspect,
};
pub use error::{Error, ErrorKind, Result};
pub use family::KeepCode;
pub use kernel::simd_level;
pub use progress::Progress;
pub use tensor::{
    Batch, ErrorStats, Format, MxTensor, Quantizer, swizzle_scales, unswizzle_scales,
};
pub use warning::WarningCode;
pub use {half, ndarray};

#[cfg(doctest)]
#[doc = include_str!("../README.md")]
struct Readme;

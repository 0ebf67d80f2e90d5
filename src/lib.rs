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
//! | load a model of any layout into an engine | [`TransformersModel`] |
//! | quantize, decode or convert whole models | [`Plan`], [`Recipe`] |
//! | calibrate with GPTQ, or measure KL divergence | [`model`] |
//! | write tensors of your own, or share a run among processes | [`Recipe::tensor`], [`Plan::run_shared`] |
//! | look at a checkpoint | [`inspect`], [`check`], [`compare`] |
//!
//! # Features
//!
//! Each adds to those above it. The default is `cli`.
//!
//! | Feature | Adds |
//! |---|---|
//! | none | [`element`], [`MxBlock`] and the scale rules, without `std` or an allocator |
//! | `std` | SIMD kernels, [`cast`], [`Quantizer`], [`MxTensor`] and its products |
//! | `checkpoint` | [`Checkpoint`] for every layout, and [`save`]. `pickle` adds PyTorch's files |
//! | `convert` | [`Plan`], [`Recipe`], adapters, [`check`] and [`compare`] |
//! | `model`, `hub` | Calibration and evaluation; downloads from Hugging Face |
//! | `cli` | The command |

#![cfg_attr(not(any(feature = "std", test)), no_std)]
// What an inner ring offers to the outer ones alone is unused without them.
#![cfg_attr(not(feature = "cli"), allow(dead_code, unused_imports, unused_macros))]

mod block;
pub mod element;
mod error;

pub use block::{BlockLen, Len, MxBlock, MxElement, ScaleRule, TensorFactor};
pub use error::{Error, ErrorKind, Result};
pub use half;

#[cfg(feature = "std")]
pub mod cast;
#[cfg(feature = "std")]
mod kernel;
#[cfg(feature = "std")]
mod tensor;
#[cfg(feature = "std")]
mod text;

#[cfg(feature = "std")]
pub use {
    kernel::simd_level,
    ndarray,
    tensor::{Batch, ErrorStats, Format, MxTensor, Quantizer, swizzle_scales, unswizzle_scales},
};

#[cfg(feature = "checkpoint")]
mod checkpoint;
#[cfg(feature = "checkpoint")]
mod container;
#[cfg(feature = "checkpoint")]
mod encoding;
#[cfg(feature = "checkpoint")]
mod family;
#[cfg(feature = "checkpoint")]
mod ggml;
#[cfg(feature = "checkpoint")]
mod progress;
#[cfg(feature = "checkpoint")]
mod region;
#[cfg(feature = "checkpoint")]
mod suggestions;
#[cfg(feature = "checkpoint")]
mod warning;

#[cfg(feature = "checkpoint")]
pub use {
    checkpoint::{
        Activations, Checkpoint, IfExists, KvCache, Layout, Target, TensorInfo, TensorRef,
        TransformersModel, save,
    },
    encoding::{Encoding, fp8::Fp8Format},
    ggml::GgmlFormat,
};

#[cfg(feature = "convert")]
mod adapter;
#[cfg(feature = "convert")]
mod convert;
#[cfg(feature = "convert")]
mod table;
#[cfg(feature = "convert")]
mod tokenizer;

#[cfg(feature = "convert")]
pub use {
    convert::{
        Assignment, CodeUsage, Comparison, DenseType, EngineReport, Filter, Finding, FindingCode,
        FinishedPart, Gpu, GpuSupport, Health, ImportanceMatrix, Inspection, Plan, PlanPart,
        Recipe, Report, Size, TensorComparison, TensorReport, assign, check, check_with, compare,
        compare_filtered, compare_with, inspect,
    },
    family::KeepCode,
    progress::Progress,
    warning::WarningCode,
};

#[cfg(feature = "cli")]
#[doc(hidden)]
pub mod cli;
#[cfg(feature = "hub")]
pub mod hub;
#[cfg(feature = "model")]
pub mod model;

#[cfg(doctest)]
#[doc = include_str!("../README.md")]
struct Readme;

#[cfg(doctest)]
#[doc = include_str!("../docs/guides/rust.md")]
struct Guide;

//! Narrow number types, on one scalar codec that defines the right answer.
//!
//! A [`NumberType`] describes an encoding at run time, and encodes and decodes it. Each type of
//! at most eight bits also has a Rust type, such as [`E4M3`], which stores one code in one byte
//! and has no arithmetic: convert to `f32` to compute.
//!
//! ```
//! use microscale::element::{E2M1, E4M3, Overflow, Rounding};
//!
//! let near = E4M3::from_f32(127.0); // ties to even, saturating
//! assert_eq!((near.to_f32(), near.to_bits()), (128.0, 0x70));
//! assert_eq!(near.cast::<E2M1>(), E2M1::MAX);
//!
//! let below = E4M3::from_f32_with(127.0, Rounding::Down, Overflow::Saturate);
//! assert_eq!(below.to_string(), "120");
//! assert!(E4M3::from_f32_with(470.0, Rounding::TiesToEven, Overflow::NonFinite).is_nan());
//! ```

mod codec;
mod float;
mod identifiers;
mod number_type;
mod rounding;
mod spirv;
mod storage;
mod types;

pub(crate) use codec::{exponent_of, power_of_two};
pub use float::Float;
pub(crate) use float::{FloatSlice, FloatSliceMut, widen_bf16, widen_to_f32};
pub use identifiers::{Identifier, System};
pub use number_type::NumberType;
pub(crate) use number_type::{Sign, Specials};
pub(crate) use rounding::{NOISE_ROUNDS, NOISE_STEP, noise_source, random_bits};
pub use rounding::{Overflow, Rounding};

pub use spirv::SpirvRequirements;
pub use storage::Element;
pub use types::*;

//! Running Llama-family models on text, to measure what quantizing loses and to lose less.
//!
//! The model types are `llama`, `mistral`, `qwen2` and `qwen3`, under Hugging Face's tensor names
//! with or without `model.`, in any layout. Arithmetic is `f32`, and one layer is in memory at a time.

mod attention;
mod calibration;
mod evaluation;
mod job;
mod layer;
mod layer_fit;
mod llama;
mod matrix;
mod memory;
mod regression;
mod rounding;
mod sampling;
mod streams;
mod text;

pub use calibration::Calibration;
pub(crate) use calibration::{Calibrating, Calibrator};
pub use evaluation::{Evaluation, Score};
pub(crate) use job::Replacement;
pub(crate) use streams::Streams;
pub use text::Text;

/// The tokens that a model sees at once.
const WINDOW: usize = 512;

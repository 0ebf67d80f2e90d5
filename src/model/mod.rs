//! Running language models on the CPU: evaluation (perplexity, KL divergence) and calibration (GPTQ
//! with AWQ-style smoothing).
//!
//! `docs/runners.md` lists the supported model families, which may be in any layout. Weights are
//! read as they are needed: a layer's attention, its MLP, or one expert.

// The types of `external` are no part of the API.
#![allow(missing_debug_implementations)]

mod answers;
mod assembly;
mod attention;
mod backward;
mod builtin;
mod calibration;
mod divergence;
mod evaluation;
#[doc(hidden)]
pub mod external;
mod gemm;
mod inputs;
mod linear;
mod loading;
mod matrix;
mod memory;
mod network;
mod reader;
mod roundings;
mod routing;
#[doc(hidden)]
mod runner;
mod sampling;
mod score;
mod sizes;
mod streamed;
mod sublayer;
mod text;
mod vectors;
mod weights;

pub use calibration::{Calibration, Effort, Estimate, Solver, TokenWeights};
pub(crate) use calibration::{
    Calibrator, LayerResult, Quantized, QuantizedProjection, SmoothedTensor, Treatment,
};
pub use evaluation::Evaluation;
pub(crate) use loading::{INSTALL, RunnerOptions, has_transformers};
pub(crate) use roundings::FakeQuantizers;
pub use score::{AnswerCounts, CandidateScore, CandidateScores, FormatScore, FormatScores, Score};
pub use text::Text;

/// The default window length: the number of tokens that a model sees at once.
const WINDOW: usize = 512;

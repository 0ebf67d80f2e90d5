//! Running language models on text, to measure what quantizing loses and to lose less.
//!
//! `docs/accuracy.md` lists the families, which may be in any layout. Weights are read as they are
//! needed: a layer's attention, its MLP, or one expert.

mod assembly;
mod attention;
mod backward;
mod calibration;
mod divergence;
mod evaluation;
mod gemm;
mod inputs;
mod linear;
mod matrix;
mod memory;
mod network;
mod roundings;
mod routing;
mod sampling;
mod score;
mod sizes;
mod streamed;
mod sublayer;
mod text;
mod vectors;
mod weights;

pub(crate) use calibration::{
    Calibrating, Calibrator, Fitted, LayerResult, Rescaled, Streams, Treatment,
};
pub use calibration::{Calibration, Estimate, Solver, TokenWeights};
pub use evaluation::Evaluation;
pub(crate) use roundings::Roundings;
pub use score::{FormatScore, FormatScores, Score};
pub use text::Text;

/// The tokens that a model sees at once, unless it is told otherwise.
const WINDOW: usize = 512;

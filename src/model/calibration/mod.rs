//! Calibration: GPTQ with AWQ-style smoothing, which chooses codes and scales by their effect on
//! the model's outputs, one layer after another. This file has the public options; `calibrator`
//! runs them, and `layer_fit` has the equations.

mod calibrator;
mod cholesky;
mod cost;
mod expert_samples;
mod fisher;
mod fitting;
mod gptq;
mod grid;
mod layer_fit;
mod layers;
mod low_effort;
mod quantized;
mod sensitivity;
mod smoothing;
mod solver;
mod tiled;
mod waves;

pub(crate) use calibrator::Calibrator;
pub(super) use cost::Cost;
pub use cost::Estimate;
pub use fitting::{LayerResult, Treatment};
pub(crate) use fitting::{QuantizedProjection, SmoothedTensor};
pub(super) use layers::fit_layers;
pub use quantized::Quantized;
pub use sensitivity::Sensitivity;
pub use solver::Solver;
// What a runner needs that fits its layers itself.
pub use {
    expert_samples::ENOUGH_TOKENS,
    fisher::{FISHER_BLOCK_LEN, Fisher},
    low_effort::INPUT_HEADROOM,
    sensitivity::{fisher_windows, weigh_tokens},
    smoothing::{OUTPUT_RANGE, channel_scales},
    solver::{HEADROOM, act_order, dampings},
    tiled::TiledRounding,
};

use std::sync::Arc;

use super::runner::Runner;
use super::{RunnerOptions, Text};
use crate::error::{Result, ensure};

const DEFAULT_WINDOWS: usize = 30;
/// The defaults of low effort, with a text and without. Sampling would take most of its time.
const LOW_EFFORT_WINDOWS: [usize; 2] = [8, 4];
const HIGH_EFFORT_WINDOWS: usize = 96;
const MAX_WINDOWS: usize = 4096;

/// The calibration data and options of a [`Recipe`](crate::Recipe).
///
/// The result is an ordinary checkpoint that needs nothing at run time. Smoothing scales are folded
/// into the norms, so its tensors differ from the original's by more than its outputs do. On one
/// kind of processor it is the same bytes on every run, for any number of threads.
///
/// ```
/// use microscale::model::{Calibration, Text};
/// use microscale::{Checkpoint, Format, Plan, Recipe};
///
/// # let folder = tempfile::tempdir().unwrap();
/// # let out = folder.path().join("out");
/// let calibration = Calibration::on(Text::read("fixtures/text.txt")?).windows(2);
/// let source = Checkpoint::open("fixtures/models/llama")?;
/// let report = Plan::quantize(&source, &out, Recipe::new(Format::MXFP4).calibration(calibration))?.run()?;
/// assert!(report.calibrated);
/// # Ok::<(), microscale::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
#[doc(alias = "GPTQ", alias = "AWQ")]
pub struct Calibration {
    text: Option<Text>,
    /// Whether the model samples some of the windows itself.
    samples: bool,
    seed: u64,
    windows: Option<usize>,
    token_weights: Option<TokenWeights>,
    effort: Effort,
    pub(crate) runner_options: RunnerOptions,
    /// The source's runner, where the command has loaded it already.
    pub(crate) runner: Option<Arc<dyn Runner>>,
}

/// How much time calibration spends on accuracy.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "cli", derive(clap::ValueEnum))]
#[non_exhaustive]
pub enum Effort {
    /// One pass, for the ranges of activations and the importance of channels.
    Low,
    /// GPTQ, with each layer making up for those before it.
    #[default]
    Normal,
    /// The same on three times the text, with tokens weighted by a backward pass.
    High,
}

/// How much each token counts in a layer's Hessian.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum TokenWeights {
    /// Every token counts the same, as in GPTQ.
    Uniform,
    /// Tokens count by the gradient of the predictions. The backward pass doubles the time.
    ByGradient,
}

impl Calibration {
    /// Calibrates on windows of 512 tokens from all over `text`, which should resemble real input.
    /// The model samples every third window itself, so that it holds up on other kinds of text.
    pub fn on(text: Text) -> Self {
        Self { text: Some(text), ..Self::self_sampled(0) }
    }

    /// Calibrates only on windows from all over `text`, which must fill 8 windows, or as many as
    /// are asked for if that is fewer.
    pub fn only_on(text: Text) -> Self {
        Self { samples: false, ..Self::on(text) }
    }

    /// Calibrates on text that the model samples itself.
    pub fn self_sampled(seed: u64) -> Self {
        Self {
            text: None,
            samples: true,
            seed,
            windows: None,
            token_weights: None,
            effort: Effort::Normal,
            runner_options: RunnerOptions::default(),
            runner: None,
        }
    }

    /// The seed of the windows that the model samples; 0 by default.
    pub fn seed(mut self, seed: u64) -> Self {
        self.seed = seed;
        self
    }

    /// The most windows to use, from 1 to 4096. Time and memory grow with it. The default is 30,
    /// and 96 at high effort.
    pub fn windows(mut self, count: usize) -> Self {
        self.windows = Some(count);
        self
    }

    /// The weighting of tokens in the Hessians: by default uniform, but by gradient at high effort,
    /// for a [target size](crate::Recipe::target_size) and for the recipe that it gives. Only a backward
    /// pass measures each tensor's sensitivity.
    pub fn token_weights(mut self, weights: TokenWeights) -> Self {
        self.token_weights = Some(weights);
        self
    }

    /// The effort. [`Effort::Low`] takes 8 windows of the text, samples only what that lacks, and
    /// makes no backward pass. Without a text it samples 4 windows.
    pub fn effort(mut self, effort: Effort) -> Self {
        self.effort = effort;
        self
    }

    pub(crate) fn has_text(&self) -> bool {
        self.text.is_some()
    }

    /// The token weights and the number of windows, with their defaults filled in.
    fn resolve_defaults(&self, is_mixed_precision: bool) -> Result<(TokenWeights, usize)> {
        let is_high = self.effort == Effort::High;
        let usual = if is_mixed_precision || is_high {
            TokenWeights::ByGradient
        } else {
            TokenWeights::Uniform
        };
        let (weights, windows) = match (self.effort, self.token_weights.unwrap_or(usual)) {
            (Effort::Low, _) => {
                (TokenWeights::Uniform, LOW_EFFORT_WINDOWS[usize::from(self.text.is_none())])
            }
            (Effort::High, weights) => (weights, HIGH_EFFORT_WINDOWS),
            (Effort::Normal, weights) => (weights, DEFAULT_WINDOWS),
        };
        let windows = self.windows.unwrap_or(windows);
        ensure!(
            (1..=MAX_WINDOWS).contains(&windows),
            InvalidArgument,
            "calibration takes 1 to {MAX_WINDOWS} windows, not {windows}"
        );
        Ok((weights, windows))
    }
}

//! `Calibrator`: checks a calibration's options against its model and tokenizes its text when a
//! conversion is planned, and then hands the work to the model's runner.

use std::collections::BTreeSet;
use std::fmt::Debug;
use std::path::PathBuf;
use std::sync::Arc;

use super::expert_samples::ENOUGH_TOKENS;
use super::{Calibration, Effort, Estimate, LayerResult, Sensitivity, TokenWeights, Treatment};
use crate::checkpoint::{Activations, Checkpoint};
use crate::error::{Result, ensure};
use crate::model::WINDOW;
use crate::model::gemm::Precision;
use crate::model::memory::check_memory;
use crate::model::network::Network;
use crate::model::reader::Reader;
use crate::model::runner::{Job, Outline, Runner, Workload};
use crate::model::sampling::{Openings, sample};
use crate::model::text::Tokenizer;
use crate::progress::Monitor;
use crate::warning::{Warning, warning};

/// The fewest windows that a text shorter than requested must fill, if the model samples none.
const FEWEST_WINDOWS: usize = 8;

/// A [`Calibration`] that has been checked against its model, with its text tokenized.
#[derive(Clone, Debug)]
pub(crate) struct Calibrator {
    pub runner: Arc<dyn Runner>,
    outline: Outline,
    /// The tokens of the text's windows.
    tokens: Vec<u32>,
    /// The number of windows that were wanted from the text.
    wanted: usize,
    /// The number of windows that the model samples itself.
    sampled: usize,
    weighs_tokens: bool,
    /// All tokens and the results of the backward pass, if planning has already made it.
    measured: Option<Arc<(Vec<u32>, Sensitivity)>>,
    openings: Openings,
    seed: u64,
    effort: Effort,
}

impl Calibrator {
    /// Refuses, before any work, a model that cannot be run or will not fit in memory.
    /// `is_mixed_precision` tells whether the formats are chosen for a target size.
    pub fn new(
        calibration: &Calibration,
        is_mixed_precision: bool,
        checkpoint: &Checkpoint,
    ) -> Result<Self> {
        let Calibration { ref text, samples, seed, effort, .. } = *calibration;
        let (token_weights, windows) = calibration.resolve_defaults(is_mixed_precision)?;
        let load = || {
            let reader = Reader::new(checkpoint, Activations::Dense)?;
            calibration.runner_options.loader(&[&reader])?(reader).map(Arc::from)
        };
        let runner = calibration.runner.clone().map_or_else(load, Ok)?;
        let samples = match runner.check_head() {
            Ok(()) => samples,
            // An embedding model has no head to sample with.
            Err(_) if text.is_some() => false,
            Err(error) => return Err(error),
        };
        let wanted = match text {
            Some(_) if samples && effort != Effort::Low => windows - windows / 3,
            Some(_) => windows,
            None => 0,
        };
        // A model can sample without a tokenizer.
        let tokenizer = Tokenizer::of(runner.reader());
        let tokenizer = if text.is_some() { Some(tokenizer?) } else { tokenizer.ok() };
        let tokens = match text.as_ref().zip(tokenizer.as_ref()) {
            Some((text, tokenizer)) => text.spread_windows(runner.reader(), tokenizer, wanted)?,
            None => Vec::new(),
        };
        let found = tokens.len() / WINDOW;
        ensure!(
            samples || found >= wanted.min(FEWEST_WINDOWS),
            InvalidArgument,
            "the calibration text fills only {found} of {wanted} windows of {WINDOW} tokens, which can be worse than not calibrating; give more text, let the model sample the rest, or ask for fewer windows"
        );
        let sampled = if samples { windows - found } else { 0 };
        let outline = runner.outline();
        let calibrator = Self {
            sampled,
            // Without a head there are no predictions to weight tokens by.
            weighs_tokens: token_weights == TokenWeights::ByGradient && runner.check_head().is_ok(),
            measured: None,
            openings: Openings::new(&*runner, tokenizer.as_ref()),
            tokens,
            wanted,
            seed,
            effort,
            outline,
            runner,
        };
        if calibrator.device().is_none_or(|device| device == "cpu") {
            check_memory(
                "calibrating",
                calibrator.estimate(1)?.memory_bytes as f64,
                "use fewer windows",
            )?;
        }
        Ok(calibrator)
    }

    /// What calibrating on sampled text would take, without loading the tokenizer.
    pub fn estimate_self_sampled(
        checkpoint: &Checkpoint,
        is_mixed_precision: bool,
    ) -> Result<Estimate> {
        let (token_weights, windows) =
            Calibration::self_sampled(0).resolve_defaults(is_mixed_precision)?;
        let network = Network::new(Reader::new(checkpoint, Activations::Dense)?)?;
        network.check_head()?;
        let tokens = windows * WINDOW;
        let weighs_tokens = token_weights == TokenWeights::ByGradient;
        let (memory_bytes, time) = network.estimate(&Workload {
            tokens,
            sampled: tokens,
            weighs_tokens,
            effort: Effort::Normal,
        })?;
        Ok(Estimate { memory_bytes, time })
    }

    /// Where transformers runs the model, if it does.
    pub fn device(&self) -> Option<&str> {
        self.outline.device.as_deref()
    }

    /// The source's tensors whose codes calibration can choose.
    pub fn projections(&self) -> Arc<BTreeSet<usize>> {
        self.outline.projections.clone()
    }

    /// All that the result depends on, beside the source and the treatments.
    pub fn settings(&self) -> impl Debug {
        let Self { tokens, sampled, weighs_tokens, openings, seed, effort, .. } = self;
        // A run that transformers began on one device may end on another.
        let processor =
            self.device().is_none().then(|| (Precision::fastest(), crate::simd_level()));
        (tokens, sampled, weighs_tokens, openings, seed, effort, processor)
    }

    /// The estimate for so many outputs, which share the sampling and the backward pass.
    pub fn estimate(&self, outputs: usize) -> Result<Estimate> {
        let further = Workload {
            tokens: self.all_tokens(),
            sampled: 0,
            weighs_tokens: false,
            effort: self.effort,
        };
        let first = match self.measured {
            Some(_) => further,
            None => Workload {
                sampled: self.sampled * WINDOW,
                weighs_tokens: self.weighs_tokens,
                ..further
            },
        };
        let (memory_bytes, mut time) = self.runner.estimate(&first)?;
        if outputs > 1 {
            let (_, each) = self.runner.estimate(&further)?;
            time = time.saturating_add(each.saturating_mul(outputs as u32 - 1));
        }
        Ok(Estimate { memory_bytes, time })
    }

    /// The warning that the text gave fewer tokens than were wanted, if it did.
    pub fn short_text_warning(&self) -> Option<Warning> {
        let found = self.tokens.len();
        let wanted = self.wanted * WINDOW;
        let outcome = match self.sampled {
            0 => "more text would improve accuracy",
            _ => "the model samples the rest",
        };
        (found < wanted).then(|| {
            warning!(
                ShortText,
                "the calibration text gave only {found} of {wanted} tokens; {outcome}"
            )
        })
    }

    /// The warning that `undersampled` experts were routed too few tokens, if any were.
    pub fn undersampling_warning(&self, undersampled: usize) -> Option<Warning> {
        let experts = self.outline.experts;
        let enough = ENOUGH_TOKENS.min(self.all_tokens());
        (undersampled > 0).then(|| {
            warning!(ExpertsStarved,
                "{undersampled} of {experts} experts saw fewer than {enough} calibration tokens, so they were also calibrated on tokens routed to other experts; use more windows to give them more"
            )
        })
    }

    /// Makes the backward pass now, if there is to be one. Returns, for each tensor of the source,
    /// the KL divergence that quantizing it will cause per unit of relative error power.
    pub fn sensitivities(&mut self, monitor: &Monitor<'_>) -> Result<Option<Vec<f64>>> {
        if !self.weighs_tokens {
            return Ok(None);
        }
        let tokens = self.tokens(monitor)?;
        let sensitivity = self.runner.sensitivity(&tokens, monitor)?;
        self.measured = Some(Arc::new((tokens, sensitivity)));
        Ok(self.measured_sensitivities().map(<[_]>::to_vec))
    }

    pub fn measured_sensitivities(&self) -> Option<&[f64]> {
        self.measured.as_deref().map(|(_, sensitivity)| &*sensitivity.sensitivities)
    }

    /// The tokens of the text, and then those that the model samples.
    pub fn tokens(&self, monitor: &Monitor<'_>) -> Result<Vec<u32>> {
        let Self { ref runner, ref tokens, sampled, ref openings, seed, .. } = *self;
        if let Some((tokens, _)) = self.measured.as_deref() {
            return Ok(tokens.clone());
        }
        let mut tokens = tokens.clone();
        if sampled > 0 {
            tokens.extend(sample(
                &**runner,
                openings,
                sampled,
                seed,
                Precision::fastest(),
                monitor,
            )?);
        }
        Ok(tokens)
    }

    /// Calibrates the layers after the `finished` ones, whose state is in `folder`.
    pub fn run(
        &self,
        tokens: &[u32],
        (treatments, measures_cache): (&[Treatment], bool),
        (finished, folder): (usize, Option<PathBuf>),
        finish_layer: &mut dyn FnMut(LayerResult) -> Result<()>,
        monitor: &Monitor<'_>,
    ) -> Result<()> {
        let sensitivity = self.measured.as_deref().map(|(_, sensitivity)| sensitivity);
        let job = Job {
            tokens,
            treatments,
            effort: self.effort,
            weighs_tokens: self.weighs_tokens,
            measures_cache,
            sensitivity,
            finished,
            folder,
        };
        self.runner.calibrate(&job, finish_layer, monitor)
    }

    fn all_tokens(&self) -> usize {
        self.tokens.len() + self.sampled * WINDOW
    }
}

//! Running a calibration. `Calibrator` checks the options against the model and tokenizes the text
//! when a conversion is planned; `CalibrationRun` then quantizes one layer at a time as it runs.

use std::collections::BTreeSet;
use std::io::Read;
use std::sync::Arc;

use super::cost::{Cost, Estimate};
use super::expert_samples::ENOUGH_TOKENS;
use super::fitting::{Fitting, LayerResult, ResidualStreams, Treatment};
use super::layer_fit::{fit, fit_head};
use super::sensitivity::{BATCH_WINDOWS, Sensitivity};
use super::{Calibration, TokenWeights};
use crate::checkpoint::{Activations, Checkpoint};
use crate::error::{Result, ensure};
use crate::model::WINDOW;
use crate::model::assembly::Layer;
use crate::model::gemm::{Gemm, Precision};
use crate::model::memory::check_memory;
use crate::model::network::Network;
use crate::model::sampling::{Openings, sample};
use crate::model::sizes::Sizes;
use crate::model::text::Tokenizer;
use crate::progress::Monitor;
use crate::warning::{Warning, warning};

/// The fewest windows that a text shorter than requested must fill, if the model samples none.
const FEWEST_WINDOWS: usize = 8;

/// A [`Calibration`] that has been checked against its model, with its text tokenized.
#[derive(Clone, Debug)]
pub(crate) struct Calibrator {
    /// The tokens of the text's windows.
    tokens: Vec<u32>,
    /// The number of windows that were wanted from the text.
    wanted: usize,
    /// The number of windows that the model samples itself.
    sampled: usize,
    weighs_tokens: bool,
    /// The results of the backward pass, if planning has already made it.
    sensitivity: Option<Arc<Sensitivity>>,
    openings: Openings,
    seed: u64,
    precision: Precision,
    /// The indices of the source's tensors that are weights of attention, MLPs, experts or the
    /// head.
    projections: BTreeSet<usize>,
    layers: usize,
    sizes: Sizes,
}

impl Calibrator {
    /// Refuses, before any work, a model that cannot be run or will not fit in memory.
    /// `is_mixed_precision` tells whether the formats are chosen for a target size.
    pub fn new(
        calibration: &Calibration,
        is_mixed_precision: bool,
        checkpoint: &Checkpoint,
    ) -> Result<Self> {
        let Calibration { ref text, samples, seed, .. } = *calibration;
        let (token_weights, windows) = calibration.resolve_defaults(is_mixed_precision)?;
        let network = Network::new(checkpoint, Activations::Dense)?;
        let samples = match network.head_parts() {
            Ok(_) => samples,
            // An embedding model has no head to sample with.
            Err(_) if text.is_some() => false,
            Err(error) => return Err(error),
        };
        let wanted = match text {
            Some(_) if samples => windows - windows / 3,
            Some(_) => windows,
            None => 0,
        };
        // A model can sample without a tokenizer.
        let tokenizer = Tokenizer::of(&network.weights.reader);
        let tokenizer = if text.is_some() { Some(tokenizer?) } else { tokenizer.ok() };
        let tokens = match text.as_ref().zip(tokenizer.as_ref()) {
            Some((text, tokenizer)) => {
                text.spread_windows(&network.weights.reader, tokenizer, wanted)?
            }
            None => Vec::new(),
        };
        let found = tokens.len() / WINDOW;
        ensure!(
            samples || found >= wanted.min(FEWEST_WINDOWS),
            InvalidArgument,
            "the calibration text fills only {found} of {wanted} windows of {WINDOW} tokens, which can be worse than not calibrating; give more text, let the model sample the rest, or ask for fewer windows"
        );
        let sampled = if samples { windows - found } else { 0 };
        let projections = network.projections().chain(network.weights.heads());
        let calibrator = Self {
            sampled,
            // Without a head there are no predictions to weight tokens by.
            weighs_tokens: token_weights == TokenWeights::ByGradient
                && network.weights.head().is_ok(),
            sensitivity: None,
            openings: Openings::new(&network.weights.architecture, tokenizer.as_ref()),
            tokens,
            wanted,
            seed,
            precision: Precision::fastest(),
            projections: projections.map(|projection| projection.weight.tensor()).collect(),
            layers: network.layers().len() + 1,
            sizes: Sizes::of(&network.weights.architecture),
        };
        check_memory("calibrating", calibrator.cost().bytes(), "use fewer windows")?;
        Ok(calibrator)
    }

    /// What calibrating on sampled text would take, without loading the tokenizer.
    pub fn estimate_self_sampled(
        checkpoint: &Checkpoint,
        is_mixed_precision: bool,
    ) -> Result<Estimate> {
        let (token_weights, windows) =
            Calibration::self_sampled(0).resolve_defaults(is_mixed_precision)?;
        let network = Network::new(checkpoint, Activations::Dense)?;
        network.head_parts()?;
        let tokens = (windows * WINDOW) as f64;
        let backward_tokens =
            (token_weights == TokenWeights::ByGradient).then_some((BATCH_WINDOWS * WINDOW) as f64);
        let sizes = &Sizes::of(&network.weights.architecture);
        Ok(Cost { sizes, tokens, sampled: tokens, backward_tokens }.estimate())
    }

    /// Whether calibration chooses the codes of the source's tensor with this index.
    pub fn fits(&self, tensor: usize) -> bool {
        self.projections.contains(&tensor)
    }

    /// The number of layers to calibrate, with the head counted as the last.
    pub fn layers(&self) -> usize {
        self.layers
    }

    pub fn estimate(&self) -> Estimate {
        self.estimate_for(1)
    }

    /// The estimate for several outputs, which share the sampling and the backward pass.
    pub fn estimate_for(&self, outputs: usize) -> Estimate {
        let mut estimate = self.cost().estimate();
        if outputs > 1 {
            let further =
                Cost { sampled: 0.0, backward_tokens: None, ..self.cost() }.estimate().time;
            estimate.time =
                estimate.time.saturating_add(further.saturating_mul(outputs as u32 - 1));
        }
        estimate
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
        let mixtures = self.sizes.branches.iter().filter(|branches| branches.count > 1.0);
        let experts: f64 = mixtures.map(|branches| branches.count).sum();
        let enough = ENOUGH_TOKENS.min(self.all_tokens());
        (undersampled > 0).then(|| {
            warning!(ExpertsStarved,
                "{undersampled} of {experts} experts saw fewer than {enough} calibration tokens, so they were also calibrated on tokens routed to other experts; use more windows to give them more"
            )
        })
    }

    /// Makes the backward pass now, if there is to be one. Returns, for each tensor of the source,
    /// the KL divergence that quantizing it will cause per unit of relative error power.
    pub fn sensitivities(
        &mut self,
        checkpoint: &Checkpoint,
        monitor: &Monitor<'_>,
    ) -> Result<Option<Vec<f64>>> {
        self.sensitivity =
            self.sensitivity(&Network::new(checkpoint, Activations::Dense)?, monitor)?;
        Ok(self.sensitivity.as_ref().map(|sensitivity| sensitivity.sensitivities.clone()))
    }

    /// Prepares to calibrate the layers. `treatments` has one entry for each tensor of the source.
    pub fn begin<'a>(
        &'a self,
        checkpoint: &Checkpoint,
        treatments: Vec<Treatment>,
        monitor: &Monitor<'_>,
    ) -> Result<CalibrationRun<'a>> {
        let network = Network::new(checkpoint, Activations::Dense)?;
        Ok(CalibrationRun {
            calibrator: self,
            sensitivity: self.sensitivity(&network, monitor)?,
            network,
            treatments,
        })
    }

    fn sensitivity(
        &self,
        network: &Network,
        monitor: &Monitor<'_>,
    ) -> Result<Option<Arc<Sensitivity>>> {
        if self.sensitivity.is_some() || !self.weighs_tokens {
            return Ok(self.sensitivity.clone());
        }
        let gemm = Gemm { precision: self.precision, monitor };
        Ok(Some(Sensitivity::new(network, self.windows(network, monitor)?, gemm)?.into()))
    }

    /// The tokens of the text, and then those that the model samples.
    fn windows(&self, network: &Network, monitor: &Monitor<'_>) -> Result<Vec<u32>> {
        let Self { ref tokens, sampled, ref openings, seed, precision, .. } = *self;
        let mut tokens = tokens.clone();
        if sampled > 0 {
            let gemm = Gemm { precision, monitor };
            tokens.extend(sample(network, openings, sampled, seed, gemm)?);
        }
        Ok(tokens)
    }

    fn all_tokens(&self) -> usize {
        self.tokens.len() + self.sampled * WINDOW
    }

    fn cost(&self) -> Cost<'_> {
        let has_sensitivity = self.sensitivity.is_some();
        let backward_tokens = self.all_tokens().min(BATCH_WINDOWS * WINDOW);
        Cost {
            sizes: &self.sizes,
            tokens: self.all_tokens() as f64,
            sampled: if has_sensitivity { 0.0 } else { (self.sampled * WINDOW) as f64 },
            backward_tokens: (self.weighs_tokens && !has_sensitivity)
                .then_some(backward_tokens as f64),
        }
    }
}

/// A calibration in progress. Between layers, all its state is in the residual [`ResidualStreams`].
pub(crate) struct CalibrationRun<'a> {
    calibrator: &'a Calibrator,
    network: Network,
    treatments: Vec<Treatment>,
    sensitivity: Option<Arc<Sensitivity>>,
}

impl CalibrationRun<'_> {
    /// The residual streams that enter the first layer: the embedded calibration tokens.
    pub fn first_streams(&self, monitor: &Monitor<'_>) -> Result<ResidualStreams> {
        let original = match &self.sensitivity {
            Some(sensitivity) => self.network.embed(&sensitivity.tokens)?,
            None => self.network.embed(&self.calibrator.windows(&self.network, monitor)?)?,
        };
        Ok(ResidualStreams { quantized: original.clone(), original })
    }

    pub fn read_streams(&self, from: &mut impl Read) -> Result<ResidualStreams> {
        let len = self.network.weights.architecture.hidden_size;
        Ok(ResidualStreams::read_from(from, len, self.calibrator.all_tokens())?)
    }

    /// Starts the progress stage in which the layers from `first` on are calibrated.
    pub fn start_progress(&self, first: usize, monitor: &Monitor<'_>) -> Result<()> {
        monitor.start("calibrating", 2 * (self.calibrator.layers - first) as u64)
    }

    pub fn fit_layer(
        &self,
        index: usize,
        streams: &mut ResidualStreams,
        monitor: &Monitor<'_>,
    ) -> Result<LayerResult> {
        let Self { calibrator, network, treatments, sensitivity } = self;
        let gemm = Gemm { precision: calibrator.precision, monitor };
        let mut fitting = Fitting { network, treatments, gemm, result: LayerResult::default() };
        if index == network.layers().len() {
            fit_head(&mut fitting, streams)?;
            return monitor.advance(2).map(|()| fitting.result);
        }
        let uniform = vec![1.0; calibrator.all_tokens()];
        for (sublayer, number) in
            (Layer { network, index }).sublayers(0..WINDOW)?.iter().zip(2 * index..)
        {
            let token_weights = sensitivity
                .as_ref()
                .map_or(&uniform, |sensitivity| &sensitivity.token_weights[number]);
            fit(&mut fitting, sublayer, token_weights, streams)?;
        }
        Ok(fitting.result)
    }
}

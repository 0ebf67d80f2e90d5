//! A calibration that has been checked against its model, and its steps.

use std::collections::BTreeSet;
use std::io::Read;
use std::sync::Arc;

use super::cost::{Cost, Estimate};
use super::expert_samples::ENOUGH_TOKENS;
use super::fitting::{Fitting, LayerResult, Streams, Treatment};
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

/// A text that falls short of what was asked for must still fill this many, if it stands alone.
const FEWEST_WINDOWS: usize = 8;

#[derive(Debug)]
pub(crate) struct Calibrator {
    /// Those of the text.
    tokens: Vec<u32>,
    /// The windows that the text was to give.
    wanted: usize,
    /// The windows that the model writes itself.
    sampled: usize,
    weighs_tokens: bool,
    /// If it was made before the run.
    sensitivity: Option<Arc<Sensitivity>>,
    openings: Openings,
    seed: u64,
    precision: Precision,
    /// The tensors of the source that are weights of the branches, or the head.
    projections: BTreeSet<usize>,
    layers: usize,
    sizes: Sizes,
}

impl Calibrator {
    /// Refuses, before any work, what cannot be run or will not fit in memory. `is_mix` tells
    /// whether the formats are chosen for a size.
    pub fn new(calibration: &Calibration, is_mix: bool, checkpoint: &Checkpoint) -> Result<Self> {
        let Calibration { ref text, samples, seed, .. } = *calibration;
        let (token_weights, windows) = calibration.settle(is_mix)?;
        let network = Network::new(checkpoint, Activations::Dense)?;
        let samples = match network.head_parts() {
            Ok(_) => samples,
            // An embedding model has no head to write with.
            Err(_) if text.is_some() => false,
            Err(error) => return Err(error),
        };
        let wanted = match text {
            Some(_) if samples => windows - windows / 3,
            Some(_) => windows,
            None => 0,
        };
        // A model can sample without a tokenizer.
        let tokenizer = Tokenizer::of(&network.weights);
        let tokenizer = if text.is_some() { Some(tokenizer?) } else { tokenizer.ok() };
        let tokens = match text.as_ref().zip(tokenizer.as_ref()) {
            Some((text, tokenizer)) => text.spread_windows(&network.weights, tokenizer, wanted)?,
            None => Vec::new(),
        };
        let found = tokens.len() / WINDOW;
        ensure!(
            samples || found >= wanted.min(FEWEST_WINDOWS),
            InvalidArgument,
            "the text fills {found} of {wanted} windows of {WINDOW} tokens, and calibrating on so few can be worse than rounding; give more text, let the model sample the rest, or ask for fewer windows"
        );
        let sampled = if samples { windows - found } else { 0 };
        let projections = network.projections().chain(network.weights.heads());
        let calibrator = Self {
            sampled,
            // Without a head there are no predictions to weigh them by.
            weighs_tokens: token_weights == TokenWeights::ByGradient
                && network.weights.head().is_ok(),
            sensitivity: None,
            openings: Openings::new(&network.weights.architecture, tokenizer.as_ref()),
            tokens,
            wanted,
            seed,
            precision: Precision::fastest(),
            projections: projections.map(|own| own.weight.tensor()).collect(),
            layers: network.layers().len() + 1,
            sizes: Sizes::of(&network.weights.architecture),
        };
        check_memory("calibrating", calibrator.cost().bytes(), "fewer windows take less")?;
        Ok(calibrator)
    }

    /// Whether it chooses the codes of a tensor of the source.
    pub fn fits(&self, tensor: usize) -> bool {
        self.projections.contains(&tensor)
    }

    /// The head counts as the last.
    pub fn layers(&self) -> usize {
        self.layers
    }

    pub fn estimate(&self) -> Estimate {
        self.cost().estimate()
    }

    /// Says that the text gave fewer tokens than were wanted, if it did.
    pub fn short_text_warning(&self) -> Option<Warning> {
        let found = self.tokens.len();
        let wanted = self.wanted * WINDOW;
        let outcome = match self.sampled {
            0 => "more would lose less",
            _ => "the model writes the rest",
        };
        (found < wanted)
            .then(|| warning!(ShortText, "the text gave {found} of {wanted} tokens; {outcome}"))
    }

    /// Says how many experts had too few tokens, if any did.
    pub fn starvation_warning(&self, starved: usize) -> Option<Warning> {
        let mixtures = self.sizes.branches.iter().filter(|own| own.count > 1.0);
        let experts: f64 = mixtures.map(|own| own.count).sum();
        let enough = ENOUGH_TOKENS.min(self.all_tokens());
        (starved > 0).then(|| {
            warning!(ExpertsStarved,
                "{starved} of {experts} experts saw fewer than {enough} tokens, and fell back in part on their layer's; more windows would give them more"
            )
        })
    }

    /// Makes the backward pass now, if there is to be one. For each tensor of the source, it gives
    /// the KL divergence that it will cause, over the relative power of its format's error.
    pub fn sensitivities(
        &mut self,
        checkpoint: &Checkpoint,
        monitor: &Monitor<'_>,
    ) -> Result<Option<Vec<f64>>> {
        self.sensitivity =
            self.sensitivity(&Network::new(checkpoint, Activations::Dense)?, monitor)?;
        Ok(self.sensitivity.as_ref().map(|sensitivity| sensitivity.sensitivities.clone()))
    }

    /// `treatments` has one for each tensor of the source.
    pub fn begin<'a>(
        &'a self,
        checkpoint: &'a Checkpoint,
        treatments: Vec<Treatment>,
        monitor: &Monitor<'_>,
    ) -> Result<Calibrating<'a>> {
        let network = Network::new(checkpoint, Activations::Dense)?;
        Ok(Calibrating {
            calibrator: self,
            sensitivity: self.sensitivity(&network, monitor)?,
            network,
            treatments,
        })
    }

    fn sensitivity(
        &self,
        network: &Network<'_>,
        monitor: &Monitor<'_>,
    ) -> Result<Option<Arc<Sensitivity>>> {
        if self.sensitivity.is_some() || !self.weighs_tokens {
            return Ok(self.sensitivity.clone());
        }
        let gemm = Gemm { precision: self.precision, monitor };
        Ok(Some(Sensitivity::new(network, self.windows(network, monitor)?, gemm)?.into()))
    }

    /// The tokens of the text, and then those that the model writes.
    fn windows(&self, network: &Network<'_>, monitor: &Monitor<'_>) -> Result<Vec<u32>> {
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

/// The steps of a calibration, between which all its state is in the [`Streams`].
pub(crate) struct Calibrating<'a> {
    calibrator: &'a Calibrator,
    network: Network<'a>,
    treatments: Vec<Treatment>,
    sensitivity: Option<Arc<Sensitivity>>,
}

impl Calibrating<'_> {
    /// What enters the first layer.
    pub fn first_streams(&self, monitor: &Monitor<'_>) -> Result<Streams> {
        let original = match &self.sensitivity {
            Some(sensitivity) => self.network.embed(&sensitivity.tokens)?,
            None => self.network.embed(&self.calibrator.windows(&self.network, monitor)?)?,
        };
        Ok(Streams { quantized: original.clone(), original })
    }

    pub fn read_streams(&self, from: &mut impl Read) -> Result<Streams> {
        let len = self.network.weights.architecture.hidden_len;
        Ok(Streams::read_from(from, len, self.calibrator.all_tokens())?)
    }

    /// Starts the stage of progress in which the layers from `first` on are fitted.
    pub fn announce(&self, first: usize, monitor: &Monitor<'_>) -> Result<()> {
        monitor.start("calibrating", 2 * (self.calibrator.layers - first) as u64)
    }

    pub fn fit_layer(
        &self,
        index: usize,
        streams: &mut Streams,
        monitor: &Monitor<'_>,
    ) -> Result<LayerResult> {
        let Self { calibrator, network, treatments, sensitivity } = self;
        let gemm = Gemm { precision: calibrator.precision, monitor };
        let mut fitting = Fitting { network, treatments, gemm, result: LayerResult::default() };
        if index == network.layers().len() {
            fit_head(&mut fitting, streams)?;
            return monitor.advance(2).map(|()| fitting.result);
        }
        let alike = vec![1.0; calibrator.all_tokens()];
        for (sublayer, number) in
            (Layer { network, index }).sublayers(0..WINDOW)?.iter().zip(2 * index..)
        {
            let token_weights = sensitivity
                .as_ref()
                .map_or(&alike, |sensitivity| &sensitivity.token_weights[number]);
            fit(&mut fitting, sublayer, token_weights, streams)?;
        }
        Ok(fitting.result)
    }
}

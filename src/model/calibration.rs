//! Choosing codes and scales by their effect on the model, one layer after another.

use std::collections::{BTreeSet, HashMap};
use std::io::Read;

use super::job::{Job, Replacement};
use super::layer::gate;
use super::layer_fit::fit;
use super::llama::Llama;
use super::memory::Footprint;
use super::sampling::sample;
use super::streams::Streams;
use super::{Text, WINDOW};
use crate::checkpoint::Checkpoint;
use crate::error::{Result, ensure};
use crate::progress::Monitor;
use crate::tensor::Quantizer;

const DEFAULT_WINDOWS: usize = 16;
const MAX_WINDOWS: usize = 4096;
/// The units of progress in one layer.
const LAYER_STEPS: usize = 8;

/// What a [`Recipe`](crate::Recipe) calibrates on.
///
/// The result is an ordinary checkpoint that needs nothing at run time. Channel scales are folded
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
pub struct Calibration {
    data: Data,
    windows: usize,
}

#[derive(Clone, Debug)]
enum Data {
    Text(Text),
    Sampled { seed: u64 },
}

impl Calibration {
    /// On windows of 512 tokens from all over `text`, which should resemble the model's real input.
    pub fn on(text: Text) -> Self {
        Self { data: Data::Text(text), windows: DEFAULT_WINDOWS }
    }

    /// On text that the model samples itself.
    pub fn self_sampled(seed: u64) -> Self {
        Self { data: Data::Sampled { seed }, windows: DEFAULT_WINDOWS }
    }

    /// The most windows to use, from 1 to 4096; 16 by default. Time and memory grow with it.
    pub fn windows(mut self, count: usize) -> Self {
        self.windows = count;
        self
    }
}

/// A calibration whose model and text have been checked.
#[derive(Debug)]
pub(crate) struct Calibrator {
    calibration: Calibration,
    /// Empty, if they are yet to be sampled.
    tokens: Vec<u32>,
    projections: BTreeSet<String>,
}

impl Calibrator {
    pub fn new(calibration: &Calibration, checkpoint: &Checkpoint) -> Result<Self> {
        let windows = calibration.windows;
        ensure!(
            (1..=MAX_WINDOWS).contains(&windows),
            InvalidArgument,
            "calibration takes 1 to {MAX_WINDOWS} windows, not {windows}"
        );
        let model = Llama::new(checkpoint)?;
        let projections = model.projections().collect();
        let tokens = match &calibration.data {
            Data::Text(text) => text.spread_windows(checkpoint, windows)?,
            Data::Sampled { .. } => model.head_name().map(|_| Vec::new())?,
        };
        Ok(Self { calibration: calibration.clone(), tokens, projections })
    }

    /// Whether a weight is one that it chooses the codes of.
    pub fn fits(&self, name: &str) -> bool {
        self.projections.contains(name)
    }

    /// The tokens that the text gave and those that were wanted, if it gave fewer.
    pub fn shortfall(&self) -> Option<(usize, usize)> {
        let (found, wanted) = (self.tokens.len(), self.calibration.windows * WINDOW);
        (1..wanted).contains(&found).then_some((found, wanted))
    }

    /// Checks what it can, before any work.
    pub fn begin<'a>(&'a self, checkpoint: &'a Checkpoint) -> Result<Calibrating<'a>> {
        let model = Llama::new(checkpoint)?;
        let tokens = match self.calibration.data {
            Data::Text(_) => self.tokens.len(),
            Data::Sampled { .. } => self.calibration.windows * WINDOW,
        };
        let has_room = Footprint::of(&model.architecture).check_calibrating(tokens);
        has_room.map(|()| Calibrating { calibrator: self, model, tokens })
    }
}

/// The steps of a calibration, between which all its state is in the [`Streams`].
pub(crate) struct Calibrating<'a> {
    calibrator: &'a Calibrator,
    model: Llama<'a>,
    tokens: usize,
}

impl Calibrating<'_> {
    pub fn layers(&self) -> usize {
        self.model.architecture.layers
    }

    /// What enters the first layer.
    pub fn first_streams(&self, monitor: &Monitor<'_>) -> Result<Streams> {
        let Calibrator { calibration, tokens, .. } = self.calibrator;
        let original = match calibration.data {
            Data::Text(_) => self.model.embed(tokens)?,
            Data::Sampled { seed } => {
                self.model.embed(&sample(&self.model, calibration.windows, seed, monitor)?)?
            }
        };
        Ok(Streams { quantized: original.clone(), original })
    }

    pub fn read_streams(&self, from: &mut impl Read) -> Result<Streams> {
        Ok(Streams::read_from(from, self.model.architecture.hidden_len, self.tokens)?)
    }

    /// Starts the stage of progress in which the layers from `first` on are fitted.
    pub fn announce(&self, first: usize, monitor: &Monitor<'_>) -> Result<()> {
        monitor.start("calibrating", ((self.layers() - first) * LAYER_STEPS) as u64)
    }

    /// Hands `emit` each weight of a layer that has a quantizer, and each dense tensor that it
    /// rescales.
    pub fn fit_layer(
        &self,
        index: usize,
        streams: &mut Streams,
        quantizers: &HashMap<&str, Quantizer>,
        monitor: &Monitor<'_>,
        emit: &mut dyn FnMut(&str, Replacement) -> Result<()>,
    ) -> Result<()> {
        let Llama { checkpoint, architecture, attention, .. } = &self.model;
        let mut job = Job { checkpoint, quantizers, monitor, emit };
        let (head_len, group) = (architecture.head_len, architecture.heads / architecture.kv_heads);
        let value_channel =
            |channel: usize| channel / head_len / group * head_len + channel % head_len;
        let layer = self.model.layer(index)?;
        let attend = |projected| layer.attend(attention, projected);
        fit(&mut job, &layer.attention, streams, attend, value_channel)?;
        fit(&mut job, &layer.mlp, streams, gate, |channel| channel)
    }
}

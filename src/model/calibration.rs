//! Choosing codes and scales by their effect on the model, one layer after another.

use std::collections::{BTreeSet, HashMap};

use super::job::{Job, Replacement};
use super::layer::gate;
use super::layer_fit::{Streams, fit};
use super::llama::Llama;
use super::sampling::sample;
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
        let projections = Llama::new(checkpoint)?.projections().collect();
        let tokens = match &calibration.data {
            Data::Text(text) => text.spread_windows(checkpoint, windows)?,
            Data::Sampled { .. } => Vec::new(),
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

    /// Hands `emit` each decoder weight that has a quantizer, and each dense tensor that it rescales.
    pub fn run(
        &self,
        checkpoint: &Checkpoint,
        quantizers: &HashMap<&str, Quantizer>,
        monitor: &Monitor<'_>,
        emit: &mut dyn FnMut(&str, Replacement) -> Result<()>,
    ) -> Result<()> {
        let model = Llama::new(checkpoint)?;
        let original = match self.calibration.data {
            Data::Text(_) => model.embed(&self.tokens)?,
            Data::Sampled { seed } => {
                model.embed(&sample(&model, self.calibration.windows, seed, monitor)?)?
            }
        };
        let mut streams = Streams { quantized: original.clone(), original };
        let (architecture, mut job) =
            (&model.architecture, Job { checkpoint, quantizers, monitor, emit });
        let (head_len, group) = (architecture.head_len, architecture.heads / architecture.kv_heads);
        let value_channel =
            |channel: usize| channel / head_len / group * head_len + channel % head_len;
        monitor.start("calibrating", (architecture.layers * LAYER_STEPS) as u64)?;
        for index in 0..architecture.layers {
            let layer = model.layer(index)?;
            let attend = |projected| layer.attend(&model.attention, projected);
            fit(&mut job, &layer.attention, &mut streams, attend, value_channel)?;
            fit(&mut job, &layer.mlp, &mut streams, gate, |channel| channel)?;
        }
        Ok(())
    }
}

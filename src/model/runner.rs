//! [`Runner`]: all that calibration, the budget and evaluation need of a model. `builtin` is our own
//! forward pass, and the Python package brings transformers.

use std::collections::BTreeSet;
use std::fmt;
use std::panic::RefUnwindSafe;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use super::calibration::{Effort, LayerResult, Sensitivity, Treatment};
use super::gemm::Precision;
use super::matrix::Matrix;
use super::reader::Reader;
use super::sampling::Passage;
use crate::error::Result;
use crate::progress::Monitor;

/// A model that is ready to run. It holds few of its weights at a time.
pub trait Runner: Send + Sync + RefUnwindSafe {
    fn reader(&self) -> &Reader;

    fn outline(&self) -> Outline;

    /// Fails unless the model predicts tokens, which an embedding model does not.
    fn check_head(&self) -> Result<()>;

    /// The peak bytes and the time of a calibration.
    fn estimate(&self, workload: &Workload) -> Result<(u64, Duration)>;

    /// Completes the passages, in a stage of its own.
    fn sample(
        &self,
        passages: &mut [Passage],
        precision: Precision,
        monitor: &Monitor<'_>,
    ) -> Result<()>;

    /// The logits of a batch of windows. Each layer is one unit of progress. Models that have the same
    /// kind of runner and vocabulary give the same tiles.
    fn predict<'a, 'm: 'a>(
        &'a self,
        tokens: &[u32],
        window_len: usize,
        monitor: &'a Monitor<'m>,
    ) -> Result<Tiles<'a>>;

    /// Makes the backward pass, in a stage of its own.
    fn sensitivity(&self, tokens: &[u32], monitor: &Monitor<'_>) -> Result<Sensitivity>;

    /// Calibrates the layers that are left, in stages of its own. Before it gives a layer to
    /// `finish_layer`, it saves what it needs to go on from there in the job's state file.
    fn calibrate(
        &self,
        job: &Job<'_>,
        finish_layer: &mut dyn FnMut(LayerResult) -> Result<()>,
        monitor: &Monitor<'_>,
    ) -> Result<()>;
}

impl fmt::Debug for dyn Runner {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Runner").finish_non_exhaustive()
    }
}

/// What a runner knows of its model before it reads a weight.
#[derive(Clone, Debug)]
pub struct Outline {
    /// Where transformers runs the model; `None` for our own forward pass.
    pub device: Option<String>,
    pub layers: usize,
    /// The number of routed experts in all layers.
    pub experts: usize,
    pub vocabulary_len: usize,
    pub bos_token: Option<u32>,
    /// The indices of the source's tensors that calibration can choose the codes of.
    pub projections: Arc<BTreeSet<usize>>,
}

/// The size of a calibration.
#[derive(Clone, Copy, Debug)]
pub struct Workload {
    pub tokens: usize,
    /// The number of `tokens` that the model must sample first.
    pub sampled: usize,
    /// Whether the backward pass takes all tokens, for their weights and for sensitivities.
    pub weighs_tokens: bool,
    pub effort: Effort,
}

/// A calibration to begin, or to go on with.
pub struct Job<'a> {
    pub tokens: &'a [u32],
    /// The treatment of each tensor of the source.
    pub treatments: &'a [Treatment],
    pub effort: Effort,
    pub weighs_tokens: bool,
    /// Whether the ranges of keys and values are wanted, for a KV cache in FP8.
    pub measures_cache: bool,
    /// The results of the backward pass, if planning has made it.
    pub sensitivity: Option<&'a Sensitivity>,
    /// The number of layers that an earlier run has finished.
    pub finished: usize,
    /// Where to keep state, if the run can be resumed.
    pub folder: Option<PathBuf>,
}

impl Job<'_> {
    /// The file of the state after so many layers. Two files alternate, so that the last finished
    /// layer's stays intact while the next is written.
    pub fn state_file(&self, layers: usize) -> Option<PathBuf> {
        Some(self.folder.as_ref()?.join(format!("state-{}", layers % 2)))
    }
}

/// Some tokens' logits for some ids, with a column for each token.
pub struct Tile {
    pub first_token: usize,
    pub first_id: usize,
    pub logits: Matrix,
}

/// All logits of a batch, which would not fit in memory at once.
pub type Tiles<'a> = Box<dyn Iterator<Item = Result<Tile>> + 'a>;

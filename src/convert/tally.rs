//! What a run has written so far.

use std::collections::HashSet;

use super::step::Loss;
use super::task::Task;
use crate::checkpoint::Checkpoint;
use crate::tensor::ErrorStats;

/// Tensors go by their index in the source.
pub(super) struct Tally {
    pub errors: Vec<Option<ErrorStats>>,
    /// The tensors that calibration has replaced.
    pub replaced: HashSet<usize>,
}

impl Tally {
    pub fn new(source: &Checkpoint) -> Self {
        Self { errors: vec![None; source.tensors().len()], replaced: HashSet::new() }
    }

    pub fn add(&mut self, Loss { tensor, error }: Loss) {
        self.errors[tensor] = Some(self.errors[tensor].unwrap_or_default() + error);
    }

    /// Whether calibration has left a task to its part.
    pub fn is_pending(&self, task: &Task) -> bool {
        !self.replaced.contains(&task.view.first_tensor())
    }
}

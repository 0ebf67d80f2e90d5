//! What a run has written so far, and the records from which a later run learns it.

use std::collections::{BTreeSet, HashSet};

use serde::{Deserialize, Serialize};

use super::step::Loss;
use super::task::Task;
use crate::checkpoint::Checkpoint;
use crate::tensor::ErrorStats;

/// Tensors go by their index in the source.
pub(super) struct Tally {
    pub finished: Finished,
    pub errors: Vec<Option<ErrorStats>>,
    /// The tensors that calibration has replaced.
    replaced: HashSet<usize>,
    /// The tensors that have changed since the last record.
    unrecorded: BTreeSet<usize>,
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(super) struct Finished {
    /// The layers that are calibrated, once there are streams to go on from.
    pub layers: Option<usize>,
    pub tasks: usize,
}

/// How a tally has changed.
#[derive(Serialize, Deserialize)]
pub(super) struct Record {
    finished: Finished,
    tensors: Vec<TensorRecord>,
}

#[derive(Serialize, Deserialize)]
struct TensorRecord {
    index: usize,
    error: Option<[u64; 4]>,
    is_replaced: bool,
}

impl Tally {
    pub fn new(source: &Checkpoint) -> Self {
        Self {
            finished: Finished::default(),
            errors: vec![None; source.tensors().len()],
            replaced: HashSet::new(),
            unrecorded: BTreeSet::new(),
        }
    }

    pub fn add(&mut self, Loss { tensor, error }: Loss) {
        self.errors[tensor] = Some(self.errors[tensor].unwrap_or_default() + error);
        self.unrecorded.insert(tensor);
    }

    #[cfg(feature = "model")]
    pub fn replace(&mut self, tensor: usize) {
        self.replaced.insert(tensor);
        self.unrecorded.insert(tensor);
    }

    /// Whether calibration has left a task to its part.
    pub fn is_pending(&self, task: &Task) -> bool {
        !self.replaced.contains(&task.view.first_tensor())
    }

    pub fn take_record(&mut self) -> Record {
        let tensors = std::mem::take(&mut self.unrecorded).into_iter().map(|index| TensorRecord {
            index,
            error: self.errors[index].map(ErrorStats::to_bits),
            is_replaced: self.replaced.contains(&index),
        });
        Record { finished: self.finished, tensors: tensors.collect() }
    }

    pub fn replay(&mut self, record: Record) {
        self.finished = record.finished;
        for TensorRecord { index, error, is_replaced } in record.tensors {
            if let Some(own) = self.errors.get_mut(index) {
                *own = error.map(ErrorStats::from_bits);
            }
            self.replaced.extend(is_replaced.then_some(index));
        }
    }
}

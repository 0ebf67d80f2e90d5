//! A run's progress and per-tensor quantization errors, and the journal records from which an
//! interrupted run resumes.

use std::collections::{BTreeSet, HashSet};

use serde::{Deserialize, Serialize};

use super::step::Loss;
use crate::checkpoint::Checkpoint;
use crate::convert::task::Task;
use crate::tensor::ErrorStats;

/// What a run has written so far. Tensors are identified by their index in the source.
pub(in crate::convert) struct Tally {
    pub finished: Finished,
    pub errors: Vec<Option<ErrorStats>>,
    /// The items that calibration has written.
    replaced: HashSet<usize>,
    /// The items that calibration has written since the last record.
    newly_replaced: Vec<usize>,
    /// The tensors that have changed since the last record.
    unrecorded: BTreeSet<usize>,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(in crate::convert) struct Finished {
    /// The number of calibrated layers, once the calibration tokens are saved.
    pub layers: Option<usize>,
    pub is_calibrated: bool,
    /// The number of MoE experts in those layers that had too few calibration tokens.
    pub undersampled: usize,
    pub tasks: usize,
}

/// A journal record: how a tally has changed since the last one.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(in crate::convert) struct TallyRecord {
    finished: Finished,
    tensors: Vec<TensorRecord>,
    replaced: Vec<usize>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct TensorRecord {
    index: usize,
    error: Option<[u64; 4]>,
}

impl Tally {
    pub fn new(source: &Checkpoint) -> Self {
        Self {
            finished: Finished::default(),
            errors: vec![None; source.tensors().len()],
            replaced: HashSet::new(),
            newly_replaced: Vec::new(),
            unrecorded: BTreeSet::new(),
        }
    }

    pub fn add(&mut self, Loss { tensor, error }: Loss) {
        self.errors[tensor] = Some(self.errors[tensor].unwrap_or_default() + error);
        self.unrecorded.insert(tensor);
    }

    pub fn replace(&mut self, task: &Task) {
        self.replaced.insert(task.item);
        self.newly_replaced.push(task.item);
    }

    /// Whether a task still has to be run, because calibration has not written it.
    pub fn is_pending(&self, task: &Task) -> bool {
        !self.replaced.contains(&task.item)
    }

    pub fn take_record(&mut self) -> TallyRecord {
        let tensors = std::mem::take(&mut self.unrecorded).into_iter().map(|index| TensorRecord {
            index,
            error: self.errors[index].map(ErrorStats::to_bits),
        });
        let tensors = tensors.collect();
        TallyRecord {
            finished: self.finished,
            tensors,
            replaced: std::mem::take(&mut self.newly_replaced),
        }
    }

    /// Adds the errors that another tally has found.
    pub fn merge(&mut self, record: TallyRecord) {
        for TensorRecord { index, error } in record.tensors {
            if let Some(error) = error.filter(|_| index < self.errors.len()) {
                self.add(Loss { tensor: index, error: ErrorStats::from_bits(error) });
            }
        }
    }

    pub fn replay(&mut self, record: TallyRecord) {
        self.finished = record.finished;
        for TensorRecord { index, error } in record.tensors {
            if let Some(slot) = self.errors.get_mut(index) {
                *slot = error.map(ErrorStats::from_bits);
            }
        }
        self.replaced.extend(record.replaced);
    }
}

//! The unit of work of a plan: one output tensor, its source rows, and how it is encoded.

use std::collections::HashMap;

use crate::block::TensorFactor;
use crate::encoding::method::Method;
use crate::family::{View, fused_name};

/// The work of writing one output tensor.
#[derive(Debug)]
pub(super) struct Task {
    pub view: View,
    pub action: Action,
    /// The index of the output item that the task fills.
    pub item: usize,
    /// The first item of its [group](groups).
    group: usize,
}

/// How a task turns source data into output bytes.
#[derive(Clone, Debug)]
pub(super) enum Action {
    /// Copy the stored bytes.
    Copy,
    /// Write dense values in a wide float dtype.
    Decode,
    /// Write dense values, and fail if the dtype would round any.
    DecodeExactly,
    /// Carry the source's codes and scales over, under these global scales.
    Repack(Vec<TensorFactor>),
    /// Write the codes and scales of the caller's prequantized tensors, under these global scales.
    Substitute(Vec<TensorFactor>),
    Quantize(Method),
}

impl Action {
    /// The global scales of codes that exist already.
    pub fn global_scales(&self) -> Option<&[TensorFactor]> {
        match self {
            Self::Repack(global_scales) | Self::Substitute(global_scales) => Some(global_scales),
            _ => None,
        }
    }
}

impl Task {
    /// A task that is alone in its group until [`gather_groups`].
    pub fn new(view: View, action: Action, item: usize) -> Self {
        Self { view, action, item, group: item }
    }
}

/// Sorts the tasks of each group side by side, at the position of the first.
pub(super) fn gather_groups(tasks: &mut [Task]) {
    let mut first_by_name = HashMap::new();
    for task in &mut *tasks {
        if let Some(name) = fused_name(&task.view.name) {
            task.group = *first_by_name.entry(name).or_insert(task.item);
        }
    }
    tasks.sort_unstable_by_key(|task| (task.group, task.item));
}

/// Groups of tasks. Each depends only on the source, so groups can run in any order.
///
/// Weights that an engine fuses (QKV, gate and up) are one group, because they share NVFP4's global
/// scale.
pub(super) fn groups(tasks: &[Task]) -> impl Iterator<Item = &[Task]> {
    tasks.chunk_by(|a, b| a.group == b.group)
}

//! One output tensor: what it is made of, how it is encoded, and where its bytes go.

use std::collections::HashMap;

use super::recipe::method::Method;
use crate::block::TensorFactor;
use crate::family::{View, fused_name};

#[derive(Debug)]
pub(super) struct Task {
    pub view: View,
    pub action: Action,
    /// Which of the output's items it fills.
    pub item: usize,
    /// The first item of its [group](groups).
    group: usize,
}

#[derive(Clone, Debug)]
pub(super) enum Action {
    /// Its bytes are copied.
    Copy,
    /// Its values are written in a wide float type.
    Decode,
    /// The same, and it is an error if that rounds one.
    DecodeExactly,
    /// Its codes and scales are carried over, under these global scales.
    Repack(Vec<TensorFactor>),
    /// The same, from the tensors that the caller has given.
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
    /// It is a group of its own until [`gather_groups`].
    pub fn new(view: View, action: Action, item: usize) -> Self {
        Self { view, action, item, group: item }
    }
}

/// Puts the tasks of a group side by side, where the first of them is.
pub(super) fn gather_groups(tasks: &mut [Task]) {
    let mut first_by_name = HashMap::new();
    for task in &mut *tasks {
        if let Some(name) = fused_name(&task.view.name) {
            task.group = *first_by_name.entry(name).or_insert(task.item);
        }
    }
    tasks.sort_unstable_by_key(|task| (task.group, task.item));
}

/// Tasks that depend on nothing but the source, so that groups can run in any order.
///
/// The weights that an engine fuses are one group, because they share NVFP4's global scale.
pub(super) fn groups(tasks: &[Task]) -> impl Iterator<Item = &[Task]> {
    tasks.chunk_by(|a, b| a.group == b.group)
}

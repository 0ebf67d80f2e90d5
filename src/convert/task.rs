//! One output tensor: what it is made of, how it is encoded, and where its bytes go.

use std::collections::HashMap;

use crate::block::TensorFactor;
use crate::family::{View, fused_name};
use crate::tensor::Quantizer;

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
    /// Its codes and scales are carried over, under these factors.
    Repack(Vec<TensorFactor>),
    Quantize(Quantizer),
}

impl Task {
    /// One for each item, with those of a group side by side.
    pub fn all(views: Vec<View>, actions: Vec<Action>) -> Vec<Self> {
        let mut first_by_name = HashMap::new();
        let task = |(item, (view, action)): (usize, (View, Action))| {
            let fused = fused_name(&view.name);
            let group = fused.map_or(item, |name| *first_by_name.entry(name).or_insert(item));
            Self { view, action, item, group }
        };
        let mut tasks: Vec<_> = views.into_iter().zip(actions).enumerate().map(task).collect();
        tasks.sort_unstable_by_key(|task| (task.group, task.item));
        tasks
    }
}

/// Tasks that depend on nothing but the source, so that groups can run in any order.
///
/// The weights that an engine fuses are one group, because they share NVFP4's factor.
pub(super) fn groups(tasks: &[Task]) -> impl Iterator<Item = &[Task]> {
    tasks.chunk_by(|a, b| a.group == b.group)
}

//! One output tensor: what it is made of, how it is encoded, and where its bytes go.

use std::collections::HashMap;

use crate::block::TensorFactor;
use crate::checkpoint::Slots;
use crate::family::{View, fused_name};
use crate::tensor::Quantizer;

#[derive(Debug)]
pub(super) struct Task {
    pub view: View,
    pub action: Action,
    pub slots: Slots,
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

/// Tasks that depend on nothing but the source, so that groups can run in any order.
///
/// The weights that an engine fuses are one group, because they share NVFP4's factor.
#[derive(Debug, Default)]
pub(super) struct Group {
    pub tasks: Vec<Task>,
}

impl Group {
    /// In the order of their first tasks.
    pub fn all(tasks: impl IntoIterator<Item = Task>) -> Vec<Self> {
        let mut groups = Vec::<Self>::new();
        let mut by_name = HashMap::new();
        for task in tasks {
            let next = groups.len();
            let fused = fused_name(&task.view.name);
            match fused.map_or(next, |name| *by_name.entry(name).or_insert(next)) {
                index if index < next => groups[index].tasks.push(task),
                _ => groups.push(Self { tasks: vec![task] }),
            }
        }
        groups
    }
}

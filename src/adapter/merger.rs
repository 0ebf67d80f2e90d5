//! Matches each tensor of a LoRA adapter to its base tensor, and replaces that tensor or attaches
//! the low-rank update to it. The sum is computed later, when the tensor is read.

use std::collections::HashMap;

use super::config::{BY_PEFT, Lora, common_name};
use super::pieces::{Pieces, Update};
use crate::checkpoint::decode::lora::{LoraParams, Merged, Start};
use crate::checkpoint::decode::tensor_info::Storage;
use crate::checkpoint::{Checkpoint, TensorInfo};
use crate::container::StoredTensor;
use crate::error::{Error, Locate, Result, ensure, error};
use crate::family::{Config, Role, View};
use crate::suggestions::near_misses;

/// The base model's tensors and config while an adapter is merged into them.
pub(super) struct Merger<'a> {
    pub base: &'a Checkpoint,
    /// The base model's tensors, followed by any new ones.
    pub tensors: Vec<TensorInfo>,
    pub lora: &'a Lora,
    pub config: Config,
    /// The role of each of `tensors`.
    pub roles: Vec<Role>,
    by_common_name: HashMap<String, Vec<usize>>,
    /// The base's experts as transformers holds them, by their common names, once they are needed.
    pub stacks: Option<HashMap<String, View>>,
}

impl<'a> Merger<'a> {
    pub fn new(base: &'a Checkpoint, lora: &'a Lora) -> Self {
        let config = base.config().cloned().unwrap_or_default();
        let roles = base.roles();
        let mut by_common_name = HashMap::<_, Vec<_>>::new();
        for (index, tensor) in base.tensors().iter().enumerate() {
            by_common_name.entry(common_name(&config, tensor.name())).or_default().push(index);
        }
        Self {
            base,
            tensors: base.tensors().to_vec(),
            lora,
            config,
            roles,
            by_common_name,
            stacks: None,
        }
    }

    pub fn apply(mut self, mut pieces: Pieces) -> Result<(Vec<TensorInfo>, Config)> {
        let vocabulary = self.prepare_vocabulary(&mut pieces);
        for (name, stored) in pieces.whole {
            self.replace(&name, stored).in_tensor(&name)?;
        }
        for update in &pieces.updates {
            self.update(update).in_tensor(&update.site.module)?;
        }
        vocabulary.map(|tensors| self.settle_vocabulary(&tensors)).transpose()?;

        let Self { tensors, lora, mut config, .. } = self;
        lora.name_task(&mut config, |name| {
            tensors.iter().find(|tensor| tensor.name() == name)?.shape().first().copied()
        });
        Ok((tensors, config))
    }

    /// The index of the tensor that has this name in a transformers class that loads the model.
    pub fn find(&self, name: &str) -> Option<usize> {
        match &self.by_common_name.get(&common_name(&self.config, name))?[..] {
            [only] => Some(*only),
            several => several.iter().copied().find(|&index| self.tensors[index].name() == name),
        }
    }

    /// Adds a tensor, and returns its index.
    pub fn add(&mut self, tensor: TensorInfo, role: Role) -> usize {
        let index = self.roles.len();
        self.by_common_name
            .entry(common_name(&self.config, tensor.name()))
            .or_default()
            .push(index);
        self.tensors.push(tensor);
        self.roles.push(role);
        index
    }

    fn replace(&mut self, name: &str, stored: StoredTensor) -> Result<()> {
        let new = TensorInfo::of_plain(stored);
        let Some(index) = self.find(name) else {
            if !self.lora.has_task_head() || !self.lora.has_copy_of(name) {
                return Err(self.missing(name));
            }
            self.add(TensorInfo { name: name.into(), ..new }, Role::Head);
            return Ok(());
        };
        let weight = name.strip_suffix("bias").and_then(|stem| self.find(&format!("{stem}weight")));
        // Tokens and labels may have been added.
        let fixed_axes = usize::from(self.roles[weight.unwrap_or(index)].is_vocabulary());
        let old = &mut self.tensors[index];
        ensure!(
            old.shape.get(fixed_axes..) == new.shape.get(fixed_axes..),
            Shape,
            "has shape {:?} in the adapter, but {:?} in the base model",
            new.shape,
            old.shape
        );
        *old = TensorInfo { name: old.name.clone(), ..new };
        Ok(())
    }

    fn update(&mut self, update: &Update) -> Result<()> {
        let Some(index) = self.find(&update.weight) else { return self.update_stack(update) };
        let shape = self.tensors[index].shape();
        self.tensors[index].check_decodable()?;
        let rank = update.total_rank() / matrices(shape);
        let portion = LoraParams {
            input_axis: self.input_axis(shape, self.roles[index], update)?,
            rank,
            scale: self.lora.scale(&update.site.module, rank)?,
            start: Start::default(),
        };
        self.attach(index, update, portion)
    }

    pub fn attach(&mut self, index: usize, update: &Update, portion: LoraParams) -> Result<()> {
        let base = self.tensors[index].clone();
        base.check_decodable()?;
        let merged = Merged { base, down: update.down.clone(), up: update.up.clone(), portion };
        self.tensors[index].storage = Storage::Merged(Box::new(merged));
        Ok(())
    }

    pub fn input_axis(&self, shape: &[usize], role: Role, update: &Update) -> Result<usize> {
        // PEFT goes by the layer's class, whatever `fan_in_fan_out` says.
        let is_transposed = update.site.is_table || role == Role::Conv1d;
        match fitting_axes(shape, update)[..] {
            [only] => Ok(only),
            [first, last] if shape.len() == 2 => Ok(if is_transposed { first } else { last }),
            [first, _] if role.input_axis(shape.len()) == Some(first) => Ok(first),
            // Releases of PEFT differ in which axis of a square expert they take as the input.
            [_, _] => {
                Err(error!(Unsupported, "updates square experts with their inputs last{BY_PEFT}"))
            }
            _ => Err(error!(
                Shape,
                "has {} inputs and {} outputs in the adapter, but shape {shape:?} in the base model",
                update.inputs(),
                update.outputs()
            )),
        }
    }

    pub fn missing(&self, name: &str) -> Error {
        let base = self.base.path().display();
        let hint = near_misses(name, self.tensors.iter().map(TensorInfo::name));
        error!(NotFound, "is not in the base model, {base}{hint}")
    }
}

fn matrices(shape: &[usize]) -> usize {
    if let [count, _, _] = shape { *count } else { 1 }
}

/// The axes, among a tensor's last two, that can be the update's input axis.
pub(super) fn fitting_axes(shape: &[usize], update: &Update) -> Vec<usize> {
    let (&[rows, columns] | &[_, rows, columns]) = shape else { return Vec::new() };
    let sizes = [update.inputs(), update.outputs()];
    let is_whole = update.total_rank().is_multiple_of(matrices(shape));
    let fits = [sizes == [rows, columns], sizes == [columns, rows]];
    (shape.len() - 2..)
        .zip(fits)
        .filter(|&(_, fits)| fits && is_whole)
        .map(|(axis, _)| axis)
        .collect()
}

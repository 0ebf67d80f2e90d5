//! A state dict lists tied weights under each of their names, where safetensors has them once.

use super::checkpoint::Checkpoint;
use crate::error::Result;
use crate::family::{Family, Role};

impl Checkpoint {
    /// The index of the embedding of the tokens. `roles` go by the tensors.
    pub(in crate::checkpoint) fn token_table(&self, roles: &[Role]) -> Option<usize> {
        let tables = (0..roles.len()).filter(|&index| roles[index] == Role::Embedding);
        // T5 may store it again for each stack, under longer names.
        tables.max_by_key(|&index| {
            let tensor = &self.tensors[index];
            (tensor.shape[0], std::cmp::Reverse(tensor.name.len()))
        })
    }

    /// Leaves out the copies of the embedding that loaders tie to it anyway.
    pub(super) fn drop_tied_copies(&mut self) -> Result<()> {
        if !self.config.as_ref().is_some_and(Family::ties_head) {
            return Ok(());
        }
        let roles = self.roles();
        let Some(table) = self.token_table(&roles).map(|index| self.tensors[index].clone()) else {
            return Ok(());
        };
        let mut copies = Vec::new();
        for (tensor, role) in self.tensors.iter().zip(roles) {
            let is_alike = role.is_vocabulary() && tensor.shape == table.shape;
            let is_other = is_alike && tensor.name != table.name && !tensor.is_quantized();
            if is_other && self.bytes(&tensor.name)? == self.bytes(&table.name)? {
                copies.push(tensor.name.clone());
            }
        }
        self.tensors.retain(|tensor| !copies.contains(&tensor.name));
        Ok(())
    }
}

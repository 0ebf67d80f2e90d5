//! Tied embeddings (`tie_word_embeddings`) in a checkpoint that stores the output head anyway:
//! dropping identical copies, and detecting a head that differs from the embedding.

use super::checkpoint::Checkpoint;
use crate::checkpoint::decode::tensor_info::TensorInfo;
use crate::error::Result;
use crate::family::{Family, Role};

impl Checkpoint {
    /// The index of the token embedding. `roles` has one entry per tensor.
    pub(crate) fn token_embedding(&self, roles: &[Role]) -> Option<usize> {
        let tables = (0..roles.len()).filter(|&index| roles[index] == Role::Embedding);
        // T5 may store it again for each stack, under longer names.
        tables.max_by_key(|&index| {
            let tensor = &self.tensors[index];
            (
                self.has_vocabulary_of(tensor.shape[0]),
                tensor.shape[0],
                std::cmp::Reverse(tensor.name.len()),
            )
        })
    }

    /// Tells the tokens' table from a tower's table of positions, which may be longer.
    pub(crate) fn has_vocabulary_of(&self, tokens: usize) -> bool {
        self.config().is_some_and(|config| config.get("vocab_size") == tokens)
    }

    /// Drops the copies of the embedding that a PyTorch state dict lists; loaders tie them anyway.
    pub(super) fn drop_tied_copies(&mut self) -> Result<()> {
        let mut copies = Vec::new();
        for (tensor, _, table) in self.tied_tensors(&self.roles()) {
            if !tensor.is_quantized() && are_equal(tensor, table)? {
                copies.push(tensor.name.clone());
            }
        }
        self.tensors.retain(|tensor| !copies.contains(&tensor.name));
        Ok(())
    }

    /// Whether the config ties a stored head that differs from the embedding. transformers then
    /// unties the two, whereas other engines would drop the head. `roles` has one entry per tensor.
    pub(crate) fn is_falsely_tied(&self, roles: &[Role]) -> Result<bool> {
        for (tensor, role, table) in self.tied_tensors(roles) {
            if role == Role::Head && !are_equal(tensor, table)? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Each tensor that the config may tie to the embedding, as (tensor, role, embedding).
    fn tied_tensors(&self, roles: &[Role]) -> Vec<(&TensorInfo, Role, &TensorInfo)> {
        let is_tied = self.config.as_ref().is_some_and(Family::ties_head);
        let Some(table) =
            self.token_embedding(roles).filter(|_| is_tied).map(|index| &self.tensors[index])
        else {
            return Vec::new();
        };
        let all = self.tensors.iter().zip(roles).map(|(tensor, &role)| (tensor, role, table));
        all.filter(|(tensor, role, _)| {
            role.is_vocabulary() && tensor.shape == table.shape && tensor.name != table.name
        })
        .collect()
    }
}

/// Whether two tensors decode to the same bits. Undecodable tensors count as equal.
fn are_equal(a: &TensorInfo, b: &TensorInfo) -> Result<bool> {
    if a.check_decodable().and(b.check_decodable()).is_err() {
        return Ok(true);
    }
    let [mut of_a, mut of_b] = [Vec::<f32>::new(), Vec::new()];
    for region in a.regions(a.row_axis()) {
        for (tensor, values) in [(a, &mut of_a), (b, &mut of_b)] {
            values.resize(region.len(), 0.0);
            tensor.read(a.geometry(), &region, values)?;
        }
        if bytemuck::cast_slice::<_, u32>(&of_a) != bytemuck::cast_slice::<_, u32>(&of_b) {
            return Ok(false);
        }
    }
    Ok(true)
}

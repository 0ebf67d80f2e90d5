//! Writing the shard index (`model.safetensors.index.json`). It is streamed one shard at a time,
//! because the largest indices emit hundreds of megabytes.

use super::output::Output;
use super::shards::Index;
use crate::checkpoint::discover::paths::file_name;
use crate::checkpoint::layout::Placement;
use crate::error::Result;

impl Output {
    /// Passes the JSON text of an index to `emit`, piece by piece.
    pub(super) fn write_index(
        &self,
        index: &Index,
        mut emit: impl FnMut(&str) -> Result<()>,
    ) -> Result<()> {
        let indexed = || self.shards[index.shards.clone()].iter();
        let members = indexed().flat_map(|shard| &shard.members);
        let total_size: u64 = members.map(|&member| self.slots[member].bytes()).sum();
        emit(&format!("{{\n  \"metadata\": {{\n    \"total_size\": {total_size}\n  }},\n"))?;
        emit("  \"weight_map\": {")?;

        let mut separator = "";
        for shard in indexed() {
            let placements = shard.members.iter().map(|&member| self.manifest.place(member));
            let placements = placements.collect::<Result<Vec<_>>>()?;
            let parts = placements.iter().flat_map(Placement::parts);
            let mut names: Vec<_> = parts.map(|part| &*part.name).collect();
            names.sort_unstable();
            let file = file_name(shard.name.as_ref());
            for name in names.into_iter().map(serde_json::Value::from) {
                emit(&format!("{separator}\n    {name}: \"{file}\""))?;
                separator = ",";
            }
        }
        emit("\n  }\n}\n")
    }
}

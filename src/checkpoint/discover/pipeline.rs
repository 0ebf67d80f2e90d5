//! The folders of a diffusers pipeline, each of which holds a model or a tokenizer.

use std::path::{Path, PathBuf};

use super::names::{PIPELINE_FILE, WeightVariant};
use super::paths::{file_name, has_extension, list};
use crate::error::Result;

/// The folders in a pipeline that hold weights, in order. Any other folder has none.
pub(crate) fn component_folders(root: &Path) -> Result<Vec<PathBuf>> {
    let mut folders = Vec::new();
    if !root.join(PIPELINE_FILE).is_file() {
        return Ok(folders);
    }
    for path in list(root)? {
        // Components are named as Python's attributes are, so no name has a dot.
        let is_named = file_name(&path).chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
        if is_named && path.is_dir() && holds_weights(&path)? {
            folders.push(path);
        }
    }
    Ok(folders)
}

/// An index counts, so that missing shards are noticed.
fn holds_weights(folder: &Path) -> Result<bool> {
    Ok(list(folder)?.iter().any(|path| WeightVariant::of(&file_name(path)).is_some()))
}

/// Whether a file at the top of a pipeline may hold its models once more, for other programs.
/// LoRAs and learned embeddings lie there too.
pub(crate) fn may_be_single_file_copy(path: &Path) -> bool {
    let name = file_name(path).to_lowercase();
    ["safetensors", "sft"].iter().any(|extension| has_extension(path, extension))
        && !["lora", "embed"].iter().any(|word| name.contains(word))
}

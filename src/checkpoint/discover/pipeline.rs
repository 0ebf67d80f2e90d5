//! Finding the component folders of a diffusers pipeline (`model_index.json`) that hold weights,
//! such as `transformer/` and `text_encoder/`.

use std::path::{Path, PathBuf};

use super::names::{PIPELINE_FILE, WeightVariant};
use super::paths::{file_name, has_extension, list};
use crate::error::Result;

/// The sorted component folders that hold weights; empty if `root` is not a pipeline.
pub(crate) fn component_folders(root: &Path) -> Result<Vec<PathBuf>> {
    let mut folders = Vec::new();
    if !root.join(PIPELINE_FILE).is_file() {
        return Ok(folders);
    }
    for path in list(root)? {
        // Component names are Python identifiers, so none has a dot.
        let is_named = file_name(&path).chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
        if is_named && path.is_dir() && holds_weights(&path)? {
            folders.push(path);
        }
    }
    Ok(folders)
}

/// Whether a folder has weight files. An index counts, so that missing shards are noticed.
fn holds_weights(folder: &Path) -> Result<bool> {
    Ok(list(folder)?.iter().any(|path| WeightVariant::of(&file_name(path)).is_some()))
}

/// Whether a pipeline's top-level file may be a single-file copy of its models, for other programs.
/// LoRAs and learned embeddings are kept there too, and are not copies.
pub(crate) fn may_be_single_file_copy(path: &Path) -> bool {
    let name = file_name(path).to_lowercase();
    ["safetensors", "sft"].iter().any(|extension| has_extension(path, extension))
        && !["lora", "embed"].iter().any(|word| name.contains(word))
}

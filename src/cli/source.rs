//! From what a user names to a checkpoint.

use std::path::{Path, PathBuf};

use anyhow::Result;

use super::terminal::{Terminal, complain};
use crate::{Checkpoint, hub};

pub(super) fn open(terminal: &Terminal, source: &Path) -> Result<Checkpoint> {
    let path = terminal.waiting("fetching", || hub::resolve(source))?;
    if let Some(warning) = partial_cache_warning(source, &path) {
        complain(&format!("warning: {warning}"));
    }
    Ok(terminal.waiting("opening", || Checkpoint::open(path))?)
}

/// `path` is what `source` was resolved to.
pub fn partial_cache_warning(source: &Path, path: &Path) -> Option<String> {
    let source = source.display();
    let missing = hub::missing_files(path).join(", ");
    let text =
        format!("{source} is cached only in part; these files are missing or damaged: {missing}");
    (!missing.is_empty()).then_some(text)
}

/// The same, as a [whole model](whole_model).
pub(super) fn open_model(
    terminal: &Terminal,
    source: &Path,
    adapter: Option<&Path>,
) -> Result<Checkpoint> {
    let source = open(terminal, source)?;
    terminal.waiting("fetching", || whole_model(source, adapter))
}

/// The source, within its base model if it is an adapter, and with another `adapter` merged.
pub fn whole_model(mut source: Checkpoint, adapter: Option<&Path>) -> Result<Checkpoint> {
    let hint = "give the base model as the source, and this folder as its adapter";
    let base =
        hub::resolve_base(&source).map_err(|error| error.between("", &format!("; {hint}")))?;
    if let Some(base) = base {
        source = Checkpoint::open(base)?.with_adapter(source.path())?;
    }
    let Some(adapter) = adapter else { return Ok(source) };
    Ok(source.with_adapter(hub::resolve(adapter)?)?)
}

/// The reference of a comparison. Two adapters are compared as they are.
pub fn reference_for(candidate: &Checkpoint, reference: Checkpoint) -> Result<Checkpoint> {
    if candidate.is_adapter() { Ok(reference) } else { whole_model(reference, None) }
}

/// The folders of those that are merged into a checkpoint, in order.
pub fn adapters_of(checkpoint: &Checkpoint) -> Vec<PathBuf> {
    checkpoint.adapter_folders().map(Path::to_owned).collect()
}

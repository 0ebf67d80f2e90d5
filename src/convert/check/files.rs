//! Detects interrupted downloads that headers do not show: unreadable JSON side files, and
//! safetensors shards or GGUFs that end in zeros.

use std::collections::BTreeMap;

use serde::de::IgnoredAny;

use super::{Finding, FindingCode};
use crate::checkpoint::Checkpoint;
use crate::checkpoint::discover::json::read_json;
use crate::checkpoint::discover::names::MAX_TOKENIZER;
use crate::checkpoint::discover::paths::has_extension;
use crate::container::StoredTensor;
use crate::convert::side_files::SideFiles;
use crate::error::{ErrorKind, Result};
use crate::family::is_bias;

/// Fewer zeros at the end of a file may be padding.
const SHORTEST_GAP: u64 = 1024;
/// Fewer zero bytes at the end of a row may be real values.
const SLACK: u64 = 64;
const CHUNK: usize = 1 << 20;

/// Finds a tokenizer or other side file that no loader could read.
pub(super) fn broken_side_files(checkpoint: &Checkpoint) -> Result<Vec<Finding>> {
    let errors = match SideFiles::of(checkpoint) {
        Ok(files) => {
            let jsons = files.copied.iter().filter(|file| has_extension(&file.source, "json"));
            jsons
                .filter_map(|file| read_json::<IgnoredAny>(&file.source, MAX_TOKENIZER).err())
                .collect()
        }
        Err(error) if error.kind() == ErrorKind::Io => return Err(error),
        Err(error) => vec![error],
    };
    Ok(errors
        .iter()
        .map(|error| Finding::about(checkpoint, FindingCode::Incomplete, error))
        .collect())
}

/// Finds weight files that end in zeros. Downloaders preallocate a file, so one that stops leaves
/// zeros up to the end.
pub(super) fn unfilled_files(checkpoint: &Checkpoint) -> Result<Vec<Finding>> {
    let mut files = BTreeMap::<_, Vec<_>>::new();
    for stored in checkpoint.tensors().iter().flat_map(|tensor| tensor.parts()) {
        files.entry(&stored.file.path).or_default().push(stored);
    }
    let mut findings = Vec::new();
    for (path, mut tensors) in files {
        tensors.sort_by_key(|stored| stored.offset);
        if let Some(bytes) = gap_at_end(&tensors)? {
            findings.push(Finding {
                code: FindingCode::Incomplete,
                file: path.display().to_string(),
                tensor: None,
                message: format!(
                    "ends in at least {bytes} zero bytes where weights belong; download it again"
                ),
            });
        }
    }
    Ok(findings)
}

/// The zero bytes at the end of a file's tensors, unless they may be one zero-initialized layer or
/// padded rows.
fn gap_at_end(tensors: &[&StoredTensor]) -> Result<Option<u64>> {
    let mut gap = 0;
    let mut empty = 0;
    let mut is_abrupt = false;
    for stored in tensors.iter().rev() {
        let part = &stored.part;
        let zeros = trailing_zeros(stored)?;
        gap += zeros;
        if zeros < part.bytes() {
            let row_bytes = part.dtype.bytes(part.shape.last().copied().unwrap_or(1)) as u64;
            is_abrupt = zeros % row_bytes.max(1) >= SLACK || zeros >= SLACK && empty > 0;
            break;
        }
        empty += usize::from(!is_bias(&part.name) && part.len() > 1);
        if empty > 1 && gap >= SHORTEST_GAP {
            break;
        }
    }
    Ok((gap >= SHORTEST_GAP && (is_abrupt || empty > 1)).then_some(gap))
}

fn trailing_zeros(stored: &StoredTensor) -> Result<u64> {
    let len = stored.part.bytes() as usize;
    for start in (0..len).step_by(CHUNK).rev() {
        let bytes = stored.read(start..len.min(start + CHUNK))?;
        if let Some(last) = bytes.iter().rposition(|&byte| byte != 0) {
            return Ok((len - start - last - 1) as u64);
        }
    }
    Ok(len as u64)
}

//! "Did you mean" hints in error messages, for mistyped tensor names and file names.

use crate::error::{Error, error};

pub(crate) fn no_such_tensor<'a>(name: &str, names: impl Iterator<Item = &'a str>) -> Error {
    error!(NotFound, "has no tensor `{name}`{}", near_misses(name, names))
}

/// A hint that lists the candidates most like `wanted`, to append to a message.
pub(crate) fn near_misses<'a>(wanted: &str, candidates: impl Iterator<Item = &'a str>) -> String {
    // Similarity takes quadratic time, and real names are far shorter than this.
    const LONGEST: usize = 256;
    let mut scored: Vec<_> = candidates
        .filter(|name| name.len().max(wanted.len()) <= LONGEST)
        .map(|name| (strsim::sorensen_dice(wanted, name), name))
        .collect();
    scored.sort_by(|a, b| b.0.total_cmp(&a.0));
    let names: Vec<_> = scored.iter().take(3).map(|(_, name)| format!("`{name}`")).collect();
    if names.is_empty() { String::new() } else { format!("; nearest: {}", names.join(", ")) }
}

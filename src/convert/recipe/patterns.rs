//! Which of a recipe's patterns decides each tensor.

use globset::{Glob, GlobSet};

use super::Pattern;
use crate::error::{Result, ensure, error, near_misses};
use crate::family::{View, module_of};

/// For each tensor, the index of the last pattern that matches its name or its module's.
pub(in crate::convert) fn last_matches(
    patterns: &[Pattern],
    views: &[View],
) -> Result<Vec<Option<usize>>> {
    let globs = glob_set(patterns)?;
    let mut is_used = vec![false; patterns.len()];
    let last_match = |view: &View| {
        let matches = names_of(&view.name).flat_map(|name| globs.matches(name));
        matches.inspect(|&index| is_used[index] = true).max()
    };
    let matches = views.iter().map(last_match).collect();
    for (Pattern { glob, .. }, is_used) in patterns.iter().zip(is_used) {
        ensure!(
            is_used,
            InvalidArgument,
            "`{glob}` matches no tensor (a pattern covers the whole name, as in `*.down_proj`){}",
            near_misses(glob, views.iter().map(|view| &*view.name))
        );
    }
    Ok(matches)
}

pub(in crate::convert) fn glob_set(patterns: &[Pattern]) -> Result<GlobSet> {
    let globs = patterns.iter().map(|pattern| Glob::new(&pattern.glob));
    let globs = globs.collect::<Result<Vec<_>, _>>().and_then(GlobSet::new);
    globs.map_err(|cause| error!(InvalidArgument, "{cause}"))
}

pub(in crate::convert) fn matches_any(globs: &GlobSet, tensor: &str) -> bool {
    names_of(tensor).any(|name| globs.is_match(name))
}

/// A tensor's own name, and its module's.
fn names_of(tensor: &str) -> impl Iterator<Item = &str> {
    [tensor].into_iter().chain(module_of(tensor))
}

/// A glob that matches this text alone.
pub(in crate::convert) fn literal(text: &str) -> String {
    globset::escape(text).replace('\\', r"[\]")
}

//! Which of a recipe's patterns decides each tensor.

use globset::{Glob, GlobSet};

use super::recipe::Pattern;
use crate::error::{Result, ensure, error, near_misses};
use crate::family::View;

/// For each tensor, the index of the last pattern that matches its name or its module's.
pub(super) fn last_matches(patterns: &[Pattern], views: &[View]) -> Result<Vec<Option<usize>>> {
    let globs = patterns.iter().map(|pattern| Glob::new(&pattern.glob));
    let globs = globs.collect::<Result<Vec<_>, _>>().and_then(GlobSet::new);
    let globs = globs.map_err(|cause| error!(InvalidArgument, "{cause}"))?;

    let mut is_used = vec![false; patterns.len()];
    let last_match = |view: &View| {
        let names = [&*view.name].into_iter().chain(view.module());
        names.flat_map(|name| globs.matches(name)).inspect(|&index| is_used[index] = true).max()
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

/// A glob that matches this text alone.
pub(super) fn literal(text: &str) -> String {
    globset::escape(text).replace('\\', r"[\]")
}

//! Matches a recipe's glob patterns against tensor and module names. The last match wins.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, HashMap};

use aho_corasick::AhoCorasick;
use globset::{Glob, GlobSet};

use super::Pattern;
use crate::error::{Result, ensure, error};
use crate::family::{View, module_of};
use crate::suggestions::near_misses;

/// For each tensor, the index of the last pattern that matches its name or its module's.
pub(in crate::convert) fn last_matches(
    patterns: &[Pattern],
    views: &[View],
) -> Result<Vec<Option<usize>>> {
    let globs = Globs::new(patterns)?;
    let mut is_used = vec![false; patterns.len()];
    let last_match =
        |view: &View| globs.matches(&view.name).inspect(|&index| is_used[index] = true).max();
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

/// Globs, indexed by an anchor: a literal substring that their matches must contain. In one
/// [`GlobSet`], thousands of globs take quadratic time and gigabytes.
pub(in crate::convert) struct Globs {
    anchors: AhoCorasick,
    /// For each anchor, its patterns and their indices.
    sets: Vec<(GlobSet, Vec<usize>)>,
}

impl Globs {
    pub fn new(patterns: &[Pattern]) -> Result<Self> {
        let mut counts = HashMap::<_, usize>::new();
        for text in patterns.iter().flat_map(|pattern| literal_parts(&pattern.glob)) {
            *counts.entry(text).or_default() += 1;
        }
        let mut by_anchor = BTreeMap::<_, Vec<_>>::new();
        for (index, pattern) in patterns.iter().enumerate() {
            let rarest =
                literal_parts(&pattern.glob).min_by_key(|text| (counts[text], Reverse(text.len())));
            by_anchor.entry(rarest.unwrap_or_default()).or_default().push(index);
        }
        let anchors = AhoCorasick::new(by_anchor.keys())
            .map_err(|cause| error!(InvalidArgument, "{cause}"))?;
        let set = |indices: Vec<usize>| {
            let globs = indices.iter().map(|&index| Glob::new(&patterns[index].glob));
            let set = globs.collect::<Result<Vec<_>, _>>().and_then(GlobSet::new);
            Ok((set.map_err(|cause| error!(InvalidArgument, "{cause}"))?, indices))
        };
        Ok(Self { anchors, sets: by_anchor.into_values().map(set).collect::<Result<_>>()? })
    }

    /// The indices of the patterns that match a tensor's name or its module's.
    pub fn matches(&self, tensor: &str) -> impl Iterator<Item = usize> {
        let found: BTreeSet<_> =
            self.anchors.find_overlapping_iter(tensor).map(|anchor| anchor.pattern()).collect();
        found.into_iter().flat_map(move |anchor| {
            let (set, indices) = &self.sets[anchor];
            let names = [tensor].into_iter().chain(module_of(tensor));
            names.flat_map(|name| set.matches(name)).map(|in_set| indices[in_set])
        })
    }
}

/// The text between a glob's wildcards, up to its first class, choice or escape.
fn literal_parts(glob: &str) -> impl Iterator<Item = &str> {
    let front = glob.split(['[', '{', '\\']).next().unwrap_or_default();
    front.split(['*', '?', '/']).filter(|text| !text.is_empty())
}

/// A glob that matches this text alone.
pub(in crate::convert) fn literal(text: &str) -> String {
    globset::escape(text).replace('\\', r"[\]")
}

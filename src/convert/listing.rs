//! Helpers for the tables of `inspect` and `compare`: a glob filter on tensor names, and folding
//! the same tensor of all layers into one row.

use std::collections::BTreeMap;

use globset::{Glob, GlobSet};

use crate::error::{Result, ensure, error};
use crate::family::{kind_of, short_name};

/// The tensors to [`inspect`](crate::inspect) or [compare](crate::compare_filtered). By default,
/// all.
#[derive(Clone, Debug, Default)]
pub struct Filter(GlobSet);

/// The tensors that share a row.
#[derive(Clone)]
pub(super) struct Fold<'a, T> {
    pub title: String,
    pub members: Vec<&'a T>,
}

impl Filter {
    /// Selects the tensors whose full name or module name matches a glob such as `*.layers.0.*`.
    ///
    /// # Errors
    ///
    /// If a glob is malformed.
    pub fn new(globs: impl IntoIterator<Item = impl AsRef<str>>) -> Result<Self> {
        let globs: Result<Vec<_>, _> =
            globs.into_iter().map(|glob| Glob::new(glob.as_ref())).collect();
        globs.and_then(GlobSet::new).map(Self).map_err(|cause| error!(InvalidArgument, "{cause}"))
    }

    pub(super) fn takes(&self, name: &str) -> bool {
        self.0.is_empty() || self.0.is_match(name) || self.0.is_match(short_name(name))
    }

    /// Fails if the filter has matched no tensor.
    pub(super) fn check_taken(&self, count: usize) -> Result<()> {
        ensure!(
            count > 0 || self.0.is_empty(),
            InvalidArgument,
            "`Filter::new` matches no tensor (a pattern covers the whole name, as the table shows it)"
        );
        Ok(())
    }
}

/// Groups tensors by kind: the name without layer and expert numbers. A tensor that is alone of its
/// kind keeps its full name.
pub(super) fn fold<'a, T>(
    tensors: impl IntoIterator<Item = &'a T>,
    name_of: impl Fn(&T) -> &str,
) -> Vec<Fold<'a, T>> {
    let mut by_kind = BTreeMap::<_, Vec<_>>::new();
    for tensor in tensors {
        by_kind.entry(kind_of(name_of(tensor))).or_default().push(tensor);
    }
    let titled = |(kind, members): (String, Vec<&'a T>)| match members[..] {
        [only] => Fold { title: name_of(only).into(), members },
        _ => Fold { title: kind, members },
    };
    by_kind.into_iter().map(titled).collect()
}

impl<T> Fold<'_, T> {
    /// The text that all members have, or else each text with the number that have it.
    pub fn tally(&self, text_of: impl Fn(&T) -> String) -> String {
        const MOST: usize = 4;
        let mut counts = BTreeMap::<_, usize>::new();
        for member in &self.members {
            *counts.entry(text_of(member)).or_default() += 1;
        }
        match counts.len() {
            1 => counts.into_keys().collect(),
            ..=MOST => {
                let each = counts.iter().map(|(text, count)| format!("{count} x {text}"));
                each.collect::<Vec<_>>().join(", ")
            }
            many => format!("{many} different"),
        }
    }
}

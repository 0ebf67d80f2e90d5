//! Matching module names against a list in a quantization config, such as `targets` or `ignore`.

use std::collections::HashSet;

use fancy_regex::Regex;
use globset::{Glob, GlobSet};

use crate::family::modules::without_movable_prefix;

/// A list of module names, globs and `re:` Python regexes. A malformed entry matches nothing.
#[derive(Debug, Default)]
pub(crate) struct Modules {
    /// Exact names, without the prefixes that loaders add or drop, such as `model.`.
    names: HashSet<String>,
    globs: GlobSet,
    expressions: Vec<Regex>,
}

impl Modules {
    pub fn new(entries: impl IntoIterator<Item = impl AsRef<str>>) -> Self {
        let mut modules = Self::default();
        let mut globs = Vec::new();
        for entry in entries {
            let entry = entry.as_ref();
            if let Some(expression) = entry.strip_prefix("re:") {
                modules.expressions.extend(Regex::new(&format!("^(?:{expression})")));
            } else if entry.contains(['*', '?', '[']) {
                globs.extend(Glob::new(entry));
            } else {
                modules.names.insert(without_movable_prefix(entry).into());
            }
        }
        Self { globs: GlobSet::new(globs).unwrap_or_default(), ..modules }
    }

    pub fn contains(&self, module: &str) -> bool {
        self.names.contains(without_movable_prefix(module))
            || self.globs.is_match(module)
            || self.expressions.iter().any(|regex| regex.is_match(module).unwrap_or(false))
    }
}

//! The modules that a list in a quantization config names.

use std::collections::HashSet;

use fancy_regex::Regex;
use globset::{Glob, GlobSet};

use crate::family::modules::without_movable_prefix;

/// Names, globs, and Python's expressions after `re:`. What is malformed matches nothing.
#[derive(Debug, Default)]
pub(crate) struct Modules {
    /// Without the prefixes that loaders move.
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
            || self.expressions.iter().any(|own| own.is_match(module).unwrap_or(false))
    }
}

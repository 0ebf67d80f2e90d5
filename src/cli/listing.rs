//! Which tensors a table shows, and which of them share a row.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use clap::Args;
use globset::{Glob, GlobMatcher};

use crate::family::{kind_of, short_name};

#[derive(Args, Debug)]
pub struct Listing {
    /// Give every tensor a row, instead of folding layers and experts
    #[arg(long)]
    pub all: bool,
    /// Take only the tensors whose name or module matches, as in '*.layers.0.*'
    #[arg(long, value_name = "GLOB", value_parser = parse_glob)]
    filter: Vec<GlobMatcher>,
}

/// The tensors that share a row.
#[derive(Clone)]
pub(super) struct Fold<'a, T> {
    pub title: String,
    pub members: Vec<&'a T>,
}

impl Listing {
    pub fn new(all: bool, globs: &[String]) -> Result<Self> {
        let filter = globs.iter().map(|glob| parse_glob(glob)).collect::<Result<_, _>>()?;
        Ok(Self { all, filter })
    }

    pub fn takes(&self, name: &str) -> bool {
        let module = short_name(name);
        let matches = |glob: &GlobMatcher| glob.is_match(name) || glob.is_match(module);
        self.filter.is_empty() || self.filter.iter().any(matches)
    }

    /// Refuses a filter that has taken no tensor.
    pub fn check_taken(&self, count: usize) -> Result<()> {
        ensure!(
            count > 0 || self.filter.is_empty(),
            "--filter matches no tensor (a pattern covers the whole name, as the table shows it)"
        );
        Ok(())
    }
}

/// One fold for each kind of tensor. A tensor that is alone of its kind keeps its name.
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

fn parse_glob(text: &str) -> Result<GlobMatcher, globset::Error> {
    Ok(Glob::new(text)?.compile_matcher())
}

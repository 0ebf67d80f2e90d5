//! Reads and writes the YAML front matter of a Hugging Face model card.

use serde_json::{Map, Value};

use crate::convert::side_files::LocalPaths;

const FENCE: &str = "---";

#[derive(Clone, Debug, Default)]
pub(super) struct FrontMatter(Map<String, Value>);

impl FrontMatter {
    /// Splits a card into its front matter and the lines after it. Malformed YAML stays in those
    /// lines.
    pub fn split<'a>(lines: &'a [&'a str]) -> (Self, &'a [&'a str]) {
        let is_fence = |line: &&str| line.trim_end() == FENCE;
        let split = || {
            let start = lines.iter().position(|line| !line.trim().is_empty())?;
            let (_, inner) = lines[start..].split_first().filter(|(first, _)| is_fence(first))?;
            let end = inner.iter().position(is_fence)?;
            Some((Self::parse(&inner[..end].join("\n"))?, &inner[end + 1..]))
        };
        split().unwrap_or((Self::default(), lines))
    }

    fn parse(yaml: &str) -> Option<Self> {
        let options = serde_saphyr::options! {
            // `no` is the language code of Norwegian, not `false`.
            strict_booleans: true,
            duplicate_keys: serde_saphyr::DuplicateKeyPolicy::LastWins,
        };
        let keys: Option<_> = serde_saphyr::from_str_with_options(yaml, options).ok()?;
        Some(Self(keys.unwrap_or_default()))
    }

    /// A key's string, or each string of its list.
    pub fn get(&self, key: &str) -> Vec<&str> {
        let Some(value) = self.0.get(key) else { return Vec::new() };
        let items = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
        items.iter().filter_map(Value::as_str).map(str::trim).filter(|s| !s.is_empty()).collect()
    }

    pub fn set(&mut self, key: &str, value: impl Into<Value>) {
        self.0.insert(key.into(), value.into());
    }

    pub fn remove(&mut self, key: &str) {
        self.0.shift_remove(key);
    }

    pub fn redact(&mut self, paths: &LocalPaths) {
        self.0.values_mut().for_each(|value| paths.redact_strings(value));
    }

    pub fn to_text(&self) -> String {
        let yaml = serde_saphyr::to_string(&self.0).expect("JSON is a subset of YAML");
        format!("{FENCE}\n{yaml}{FENCE}\n")
    }
}

//! The YAML at the top of a model card, as a list of entries that keep their own text.

use serde_json::{Map, Value};

const FENCE: &str = "---";

/// Each entry is a key at the start of a line, with all lines up to the next such key.
#[derive(Clone, Debug, Default)]
pub(super) struct FrontMatter(Vec<String>);

impl FrontMatter {
    /// That of a card, and the lines after it. `None` if its keys do not start their lines.
    pub fn split<'a>(lines: &'a [&'a str]) -> Option<(Self, &'a [&'a str])> {
        let is_fence = |line: &&str| line.trim_end() == FENCE;
        let start = lines.iter().position(|line| !line.trim().is_empty()).unwrap_or(0);
        let inner = lines.get(start).filter(|line| is_fence(line)).map(|_| &lines[start + 1..]);
        let end = inner.and_then(|inner| inner.iter().position(is_fence));
        let Some((inner, end)) = inner.zip(end) else { return Some((Self::default(), lines)) };
        Some((Self::parse(&inner[..end])?, &inner[end + 1..]))
    }

    fn parse(lines: &[&str]) -> Option<Self> {
        // `huggingface_hub` writes `{}` where there is nothing to say.
        if let Ok(keys) = serde_json::from_str::<Map<_, _>>(&lines.join("\n")) {
            return Some(Self(keys.iter().map(|(key, value)| format!("{key}: {value}")).collect()));
        }
        let is_remark = |line: &&str| line.trim().is_empty() || line.trim().starts_with('#');
        let starts_entry =
            |line: &&str| !line.starts_with([' ', '\t', '-', '{']) && !is_remark(line);
        let first = lines.iter().find(|line| !is_remark(line));
        let entries = lines.chunk_by(|_, next| !starts_entry(next)).map(|own| own.join("\n"));
        first.is_none_or(starts_entry).then(|| Self(entries.collect()))
    }

    /// A key's one word or phrase, or each of its list.
    pub fn get(&self, key: &str) -> Vec<&str> {
        let value = self.0.iter().find_map(|entry| value_of(entry, key)).unwrap_or_default();
        let is_inline_list = value.trim_start().starts_with('[');
        let lines = value.lines().map(|line| line.split(" #").next().unwrap_or(line).trim());
        let items = lines.flat_map(|line| line.split(move |c| is_inline_list && c == ','));
        let items = items
            .map(|item| item.trim_start_matches("- ").trim_matches([' ', '[', ']', '"', '\'']));
        items.filter(|item| !item.is_empty() && !item.starts_with('#')).collect()
    }

    pub fn set(&mut self, key: &str, text: &str) {
        let is_plain = text.starts_with(char::is_alphabetic)
            && text.chars().all(|c| c.is_ascii_alphanumeric() || "-_./".contains(c));
        self.remove(key);
        self.0.push(if is_plain {
            format!("{key}: {text}")
        } else {
            format!("{key}: {}", Value::from(text))
        });
    }

    pub fn remove(&mut self, key: &str) {
        self.0.retain(|entry| value_of(entry, key).is_none());
    }

    pub fn to_text(&self) -> String {
        format!("{FENCE}\n{}\n{FENCE}\n", self.0.join("\n"))
    }
}

fn value_of<'a>(entry: &'a str, key: &str) -> Option<&'a str> {
    let (own, value) = entry.split_once(':')?;
    (own.trim_matches([' ', '"', '\'']) == key).then_some(value)
}

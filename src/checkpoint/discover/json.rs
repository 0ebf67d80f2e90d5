//! Text and JSON files, as Python and editors write them.

use std::path::Path;

use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::container::InputFile;
use crate::error::{Locate, Result, ensure, error};
use crate::family::Config;

/// The largest config, in bytes.
pub(crate) const MAX_CONFIG: u64 = 16 << 20;

/// The numbers that Python writes and JSON lacks. In memory they are strings that start with
/// [`MASK`], a noncharacter, which no real text holds.
const BARE_NUMBERS: [&str; 3] = ["-Infinity", "Infinity", "NaN"];
const MASK: &str = "\u{FDD0}";

/// A file of at most `limit` bytes.
pub(crate) fn read_bytes(path: &Path, limit: u64) -> Result<Vec<u8>> {
    let read = || {
        let file = InputFile::open(path)?;
        ensure!(file.len <= limit, InvalidFile, "has {} bytes; the limit is {limit}", file.len);
        let mut bytes = vec![0; file.len as usize];
        file.read_at(0, &mut bytes).map(|()| bytes)
    };
    read().in_file(path)
}

/// A UTF-8 file of at most `limit` bytes, without its byte-order mark.
pub(crate) fn read_text(path: &Path, limit: u64) -> Result<String> {
    let text = String::from_utf8(read_bytes(path, limit)?);
    let text =
        text.map_err(|cause| error!(InvalidFile, "is not UTF-8 ({cause}); save it as UTF-8"));
    let mut text = text.in_file(path)?;
    if text.starts_with('\u{FEFF}') {
        text.remove(0);
    }
    Ok(text)
}

pub(crate) fn read_json<T: DeserializeOwned>(path: &Path, limit: u64) -> Result<T> {
    let text = mask_bare_numbers(read_text(path, limit)?);
    let parsed = serde_json::from_str(&text);
    parsed.map_err(|cause| error!(InvalidFile, "is not the expected JSON: {cause}")).in_file(path)
}

/// The file's settings, or `None` if there is no such file, nor a dangling link.
pub(crate) fn read_config(path: &Path) -> Result<Option<Config>> {
    let read = |_| read_json::<Map<_, _>>(path, MAX_CONFIG).map(Config::from);
    path.symlink_metadata().ok().map(read).transpose()
}

/// Indented, with Python's bare numbers restored.
pub(crate) fn to_text(value: &Value) -> String {
    let restore = |text: String, bare| text.replace(&format!("\"{MASK}{bare}\""), bare);
    BARE_NUMBERS.into_iter().fold(format!("{value:#}\n"), restore)
}

fn mask_bare_numbers(text: String) -> String {
    if !BARE_NUMBERS.iter().any(|bare| text.contains(bare)) {
        return text;
    }
    let mut masked = String::with_capacity(text.len());
    let mut rest = &*text;
    let mut in_string = false;
    let mut escaped = false;
    while let Some(next) = rest.chars().next() {
        let bare = BARE_NUMBERS.iter().find(|&&bare| !in_string && rest.starts_with(bare));
        match bare {
            Some(bare) => masked.extend(["\"", MASK, bare, "\""]),
            None => masked.push(next),
        }
        in_string ^= next == '"' && !escaped;
        escaped = next == '\\' && !escaped;
        rest = &rest[bare.map_or(next.len_utf8(), |bare| bare.len())..];
    }
    masked
}

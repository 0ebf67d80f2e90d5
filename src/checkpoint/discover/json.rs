//! Reading and writing configs and other text files, with size limits. Accepts a byte-order mark,
//! and the `NaN` and `Infinity` that Python's `json` writes.

use std::ops::Range;
use std::path::Path;

use regex::Regex;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::container::{InputFile, zeroed};
use crate::error::{Locate, Result, ensure, error};
use crate::family::Config;

/// The largest config, in bytes.
pub(crate) const MAX_CONFIG: u64 = 16 << 20;

/// The numbers that Python writes and JSON lacks. In memory they are strings that start with
/// [`MASK`], a noncharacter, which no real text holds.
const BARE_NUMBERS: [&str; 3] = ["-Infinity", "Infinity", "NaN"];
const MASK: &str = "\u{FDD0}";

/// Reads a file of at most `limit` bytes.
pub(crate) fn read_bytes(path: &Path, limit: u64) -> Result<Vec<u8>> {
    let read = || {
        let file = InputFile::open(path)?;
        ensure!(file.len <= limit, InvalidFile, "has {} bytes; the limit is {limit}", file.len);
        let mut bytes = zeroed(file.len as usize)?;
        file.read_at(0, &mut bytes).map(|()| bytes)
    };
    read().in_file(path)
}

/// Reads a UTF-8 file of at most `limit` bytes.
pub(crate) fn read_text(path: &Path, limit: u64) -> Result<String> {
    decode_text(read_bytes(path, limit)?).in_file(path)
}

/// Decodes UTF-8, and drops a byte-order mark.
pub(crate) fn decode_text(bytes: Vec<u8>) -> Result<String> {
    let not_utf8 = |cause| error!(InvalidFile, "is not UTF-8 ({cause}); save it as UTF-8");
    let mut text = String::from_utf8(bytes).map_err(not_utf8)?;
    if text.starts_with('\u{FEFF}') {
        text.remove(0);
    }
    Ok(text)
}

pub(crate) fn read_json<T: DeserializeOwned>(path: &Path, limit: u64) -> Result<T> {
    let text = mask_bare_numbers(&read_text(path, limit)?);
    let parsed = serde_json::from_str(&text);
    parsed.map_err(|cause| error!(InvalidFile, "is not the expected JSON: {cause}")).in_file(path)
}

/// Reads a JSON config; `None` if the file is absent. A dangling symlink is an error.
pub(crate) fn read_config(path: &Path) -> Result<Option<Config>> {
    let read = |_| read_json::<Map<_, _>>(path, MAX_CONFIG).map(Config::from);
    path.symlink_metadata().ok().map(read).transpose()
}

/// Formats JSON with indentation, and with `NaN` and `Infinity` unquoted again.
pub(crate) fn to_text(value: &Value) -> String {
    let restore = |text: String, bare| text.replace(&format!("\"{MASK}{bare}\""), bare);
    BARE_NUMBERS.into_iter().fold(format!("{value:#}\n"), restore)
}

/// The byte ranges of unquoted `NaN` and `Infinity` in JSON text.
pub(crate) fn bare_numbers(text: &str) -> Vec<Range<usize>> {
    if !BARE_NUMBERS.iter().any(|bare| text.contains(bare)) {
        return Vec::new();
    }
    let tokens = Regex::new(r#""(?:[^"\\]|\\.)*"|-?Infinity|NaN"#).expect("it is well-formed");
    tokens
        .find_iter(text)
        .filter(|token| !token.as_str().starts_with('"'))
        .map(|token| token.range())
        .collect()
}

fn mask_bare_numbers(text: &str) -> String {
    let mut masked = String::new();
    let mut copied = 0;
    for bare in bare_numbers(text) {
        masked.extend([&text[copied..bare.start], "\"", MASK, &text[bare.clone()], "\""]);
        copied = bare.end;
    }
    masked + &text[copied..]
}

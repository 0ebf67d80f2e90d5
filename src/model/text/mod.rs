//! Evaluation and calibration text: reading plain text or JSON Lines, tokenizing it, and cutting
//! the tokens into windows.

mod chat;
mod records;
mod tokenizer;

use std::borrow::Cow;
use std::fmt;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::WINDOW;
use super::reader::Reader;
use crate::checkpoint::discover::json::{decode_text, read_bytes};
use crate::checkpoint::discover::paths::has_extension;
use crate::error::{Locate, Result, ensure, error};
pub(super) use chat::Template;
use flate2::read::MultiGzDecoder;
use records::Records;
pub(super) use tokenizer::Tokenizer;

/// The largest text file, in bytes.
const MAX_TEXT: u64 = 1 << 30;
/// A generous estimate of the bytes per token. Tokenizing no more text than needed saves minutes.
const TOKEN_BYTES: usize = 8;
/// The tokens in a row that calibration takes from one place. Neighbours share their subject and
/// their words, so many short excerpts tell more about a text than a few long ones.
const EXCERPT_LEN: usize = 64;

/// Text to evaluate or calibrate on. Every kind of line ending counts as a line feed.
///
/// [`Evaluation`](super::Evaluation) has an example.
#[derive(Clone)]
pub struct Text {
    content: Arc<Body>,
    path: Option<PathBuf>,
}

enum Body {
    Plain(String),
    Documents(Vec<String>),
    Records(Records),
}

impl Text {
    /// Plain text from memory.
    pub fn new(content: &str) -> Self {
        Self { content: Arc::new(Body::Plain(with_line_feeds(content.into()))), path: None }
    }

    /// Documents from memory, which are joined by blank lines. As prompts, each is one.
    pub fn of_documents(documents: impl IntoIterator<Item = impl Into<String>>) -> Self {
        let documents = documents.into_iter().map(|text| with_line_feeds(text.into())).collect();
        Self { content: Arc::new(Body::Documents(documents)), path: None }
    }

    /// Reads a UTF-8 file of plain text or JSON Lines, decompressing it if its name ends in `.gz`.
    ///
    /// The file is JSON Lines if its name ends in `.jsonl`, `.ndjson` or `.json`, or if it starts
    /// with a record: an object with a `text`, or with `messages` for the model's chat template. A
    /// single JSON list of records is accepted too.
    ///
    /// # Errors
    ///
    /// If the file cannot be read, is not UTF-8 or exceeds 1 GiB, or if a line is not a record.
    pub fn read(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let bytes = read_bytes(path, MAX_TEXT)?;
        let (bytes, name) = match has_extension(path, "gz") {
            true => (gunzip(&bytes).in_file(path)?, path.with_extension("")),
            false => (bytes, path.to_owned()),
        };
        let text = decode_text(bytes).in_file(path)?;
        let has_json_extension =
            ["jsonl", "ndjson", "json"].iter().any(|extension| has_extension(&name, extension));
        let content = match has_json_extension || Records::starts_with_record(&text) {
            true => Body::Records(Records::parse(text).in_file(path)?),
            false => Body::Plain(with_line_feeds(text)),
        };
        Ok(Self { content: Arc::new(content), path: Some(path.to_owned()) })
    }

    /// The tokens of the first `count` windows of `len` tokens, for evaluation.
    pub(super) fn first_windows(
        &self,
        model: &Reader,
        count: usize,
        len: usize,
    ) -> Result<Vec<u32>> {
        let tokenizer = Tokenizer::of(model)?;
        let needed = count.saturating_mul(len);
        // The margin keeps a word that the byte limit splits out of the result.
        let enough = needed.saturating_add(WINDOW);
        let mut bytes = enough.saturating_mul(TOKEN_BYTES);
        loop {
            let text = self.as_plain(|records| records.first(bytes, model))?;
            // Counting the tokens of a long text would take minutes.
            if (tokenizer::PIECE_BYTES..needed).contains(&text.len()) {
                let found = text.len();
                return self.locate(Err(error!(InvalidArgument, "the text is too short: it has {found} bytes, and needs {needed} tokens ({count} x {len}); ask for fewer windows")));
            }
            let mut tokens = tokenizer.encode(&text[..text.floor_char_boundary(bytes)])?;
            if text.len() < bytes || tokens.len() >= enough {
                self.check_len(tokens.len(), count, len)?;
                tokens.truncate(needed);
                return Ok(tokens);
            }
            bytes = bytes.saturating_mul(2);
        }
    }

    /// The tokens of 1 to `count` windows from all over the text, for calibration.
    pub(super) fn spread_windows(
        &self,
        model: &Reader,
        tokenizer: &Tokenizer,
        count: usize,
    ) -> Result<Vec<u32>> {
        let places = count * WINDOW / EXCERPT_LEN;
        let mut excerpt_bytes = EXCERPT_LEN * TOKEN_BYTES;
        let tokens = loop {
            let bytes = places * excerpt_bytes;
            let text = self.as_plain(|records| records.spread(places, bytes, model))?;
            let tokens = tokenizer.encode(&excerpts(&text, places, excerpt_bytes))?;
            if text.len() < bytes || tokens.len() >= count * WINDOW {
                break tokens;
            }
            excerpt_bytes *= 2;
        };
        self.check_len(tokens.len(), 1, WINDOW)?;
        let places = places.min(tokens.len() / WINDOW * WINDOW / EXCERPT_LEN);
        let excerpt = |place: usize| {
            let start = place as u64 * tokens.len() as u64 / places as u64;
            &tokens[start as usize..][..EXCERPT_LEN]
        };
        Ok((0..places).flat_map(excerpt).copied().collect())
    }

    /// The first `count` lines, documents or records, each as a prompt for an answer.
    pub(super) fn prompts(&self, count: usize, template: Option<&Template>) -> Result<Vec<String>> {
        let ask = |question: &str| question_as_prompt(question, template);
        self.locate(match &*self.content {
            Body::Plain(text) => {
                text.lines().filter(|line| !line.trim().is_empty()).take(count).map(ask).collect()
            }
            Body::Documents(all) => all.iter().map(String::as_str).take(count).map(ask).collect(),
            Body::Records(records) => records.prompts(count, template),
        })
    }

    /// All of a plain text, or those records that `join` chooses.
    fn as_plain(&self, join: impl FnOnce(&Records) -> Result<String>) -> Result<Cow<'_, str>> {
        match &*self.content {
            Body::Plain(text) => Ok(text.into()),
            Body::Documents(documents) => Ok(documents.join("\n\n").into()),
            Body::Records(records) => self.locate(join(records)).map(Cow::from),
        }
    }

    fn check_len(&self, found: usize, windows: usize, len: usize) -> Result<()> {
        let needed = windows.saturating_mul(len);
        if found >= needed {
            return Ok(());
        }
        let advice = match found / len {
            0 => String::new(),
            most => format!("; ask for fewer windows, at most {most}"),
        };
        self.locate(Err(error!(
            InvalidArgument,
            "the text is too short: it has {found} tokens, and needs {needed} ({windows} x {len}){advice}"
        )))
    }

    pub(super) fn locate<T>(&self, result: Result<T>) -> Result<T> {
        match &self.path {
            Some(path) => result.in_file(path),
            None => result,
        }
    }
}

impl fmt::Debug for Text {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Text").field("path", &self.path).finish_non_exhaustive()
    }
}

/// A model without a chat template goes on from the question itself.
fn question_as_prompt(question: &str, template: Option<&Template>) -> Result<String> {
    ensure!(!question.trim().is_empty(), InvalidArgument, "a prompt is empty");
    template.map_or_else(|| Ok(question.into()), |template| template.ask(None, question, None))
}

fn gunzip(compressed: &[u8]) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let read = MultiGzDecoder::new(compressed).take(MAX_TEXT + 1).read_to_end(&mut bytes);
    let len =
        read.map_err(|cause| error!(InvalidFile, "cannot be decompressed as gzip: {cause}"))?;
    ensure!(
        len as u64 <= MAX_TEXT,
        InvalidFile,
        "decompresses to more than the limit of {MAX_TEXT} bytes"
    );
    Ok(bytes)
}

/// Converts CRLF and CR to LF, in place, since a text may take much of the memory.
fn with_line_feeds(text: String) -> String {
    let mut bytes = text.into_bytes();
    let mut follows_return = false;
    bytes.retain_mut(|byte| {
        let is_kept = !follows_return || *byte != b'\n';
        follows_return = *byte == b'\r';
        if follows_return {
            *byte = b'\n';
        }
        is_kept
    });
    String::from_utf8(bytes).expect("only ASCII has changed")
}

/// Up to `count` evenly spaced excerpts of `bytes` bytes each, joined.
fn excerpts(text: &str, count: usize, bytes: usize) -> String {
    let boundary = |position| text.floor_char_boundary(position);
    let starts = (0..text.len()).step_by(text.len().div_ceil(count).max(bytes));
    starts.map(|start| &text[boundary(start)..boundary(start + bytes)]).collect()
}

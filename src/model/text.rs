//! Text, and its tokens.

use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use tokenizers::Tokenizer;

use super::WINDOW;
use crate::checkpoint::{Checkpoint, MAX_TOKENIZER, TOKENIZER_FILE, read_text};
use crate::error::{Locate, Result, error};

/// The largest text file, in bytes.
const MAX_TEXT: u64 = 1 << 30;
/// More bytes than a window of ordinary text has. Tokenizing no more than needed saves minutes.
const WINDOW_BYTES: usize = 8 * WINDOW;

/// Text to evaluate or calibrate on. Every kind of line ending counts as a line feed.
///
/// [`Evaluation`](super::Evaluation) has an example.
#[derive(Clone)]
pub struct Text {
    content: Arc<str>,
    path: Option<PathBuf>,
}

impl Text {
    /// Text from memory.
    pub fn new(content: &str) -> Self {
        Self { content: content.replace("\r\n", "\n").replace('\r', "\n").into(), path: None }
    }

    /// Reads a UTF-8 file.
    ///
    /// # Errors
    ///
    /// If it cannot be read, is not UTF-8, or exceeds 1 GiB.
    pub fn read(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        Ok(Self { path: Some(path.to_owned()), ..Self::new(&read_text(path, MAX_TEXT)?) })
    }

    /// The tokens of the first `count` windows.
    pub(super) fn first_windows(&self, checkpoint: &Checkpoint, count: usize) -> Result<Vec<u32>> {
        let (tokenize, needed) = (tokenizer(checkpoint)?, count.saturating_mul(WINDOW));
        let mut bytes = count.saturating_mul(WINDOW_BYTES);
        loop {
            let mut tokens = tokenize(&self.content[..self.content.floor_char_boundary(bytes)])?;
            // The margin keeps the word that was cut out of the result.
            if bytes >= self.content.len() || tokens.len() >= needed.saturating_add(WINDOW) {
                self.check_len(tokens.len(), count)?;
                tokens.truncate(needed);
                return Ok(tokens);
            }
            bytes = bytes.saturating_mul(2);
        }
    }

    /// The tokens of up to `count` windows from all over the text; at least one.
    pub(super) fn spread_windows(&self, checkpoint: &Checkpoint, count: usize) -> Result<Vec<u32>> {
        let (content, stride) =
            (&*self.content, self.content.len().div_ceil(count).max(WINDOW_BYTES));
        let boundary = |position| content.floor_char_boundary(position);
        let excerpts = (0..content.len())
            .step_by(stride)
            .map(|start| &content[boundary(start)..boundary(start + WINDOW_BYTES)]);
        let tokens = tokenizer(checkpoint)?(&excerpts.collect::<String>())?;
        self.check_len(tokens.len(), 1)?;
        let count = count.min(tokens.len() / WINDOW);
        Ok(tokens
            .chunks(tokens.len() / count)
            .take(count)
            .flat_map(|part| &part[..WINDOW])
            .copied()
            .collect())
    }

    fn check_len(&self, found: usize, windows: usize) -> Result<()> {
        let needed = windows.saturating_mul(WINDOW);
        if found >= needed {
            return Ok(());
        }
        let short = Err(error!(
            InvalidArgument,
            "the text has {found} tokens, and needs {needed} ({windows} x {WINDOW})"
        ));
        if let Some(path) = &self.path { short.in_file(path) } else { short }
    }
}

impl fmt::Debug for Text {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Text")
            .field("path", &self.path)
            .field("bytes", &self.content.len())
            .finish()
    }
}

/// The model's tokenizer, without special tokens, truncation or padding.
fn tokenizer(checkpoint: &Checkpoint) -> Result<impl Fn(&str) -> Result<Vec<u32>>> {
    let path = checkpoint.path().join(TOKENIZER_FILE);
    let json = read_text(&path, MAX_TOKENIZER)?;
    let load = || {
        let mut tokenizer: Tokenizer = json.parse()?;
        tokenizer.with_padding(None).with_truncation(None)?;
        Ok(tokenizer)
    };
    let tokenizer = guarded(load).in_file(&path)?;
    Ok(move |text: &str| {
        guarded(|| Ok(tokenizer.encode_fast(text, false)?.get_ids().to_vec())).in_file(&path)
    })
}

/// `tokenizers` panics on many a malformed file.
fn guarded<T>(work: impl FnOnce() -> tokenizers::Result<T>) -> Result<T> {
    let done = catch_unwind(AssertUnwindSafe(work));
    done.unwrap_or_else(|_| Err("it is cut short, or a part of it is malformed".into()))
        .map_err(|cause| error!(InvalidFile, "is not a usable tokenizer: {cause}"))
}

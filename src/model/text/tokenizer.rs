//! A model's tokenizer, loaded from `tokenizer.json` or GGUF metadata and run by the `tokenizers`
//! crate, without special tokens, truncation or padding.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use crate::checkpoint::discover::json::read_text;
use crate::checkpoint::discover::names::{MAX_TOKENIZER, TOKENIZER_FILE};
use crate::error::{Locate, Result, error};
use crate::model::reader::{Encode, Reader};
use crate::tokenizer::added_tokens::AddedToken;

/// The bytes encoded in one call: `tokenizers` takes a hundred times the memory of its input.
pub(super) const PIECE_BYTES: usize = 1 << 20;

pub(in crate::model) struct Tokenizer(Arc<Encode>);

impl Tokenizer {
    pub fn of(model: &Reader) -> Result<Self> {
        let (json, path) = match model.checkpoint.tokenizer_folder().filter(|_| !model.is_gguf) {
            Some(folder) => {
                let path = folder.join(TOKENIZER_FILE);
                if let Some(encode) = model.encode.clone().filter(|_| !path.exists()) {
                    return Ok(Self(encode));
                }
                (read_text(&path, MAX_TOKENIZER)?, path)
            }
            None => {
                let path = model.checkpoint.path().to_owned();
                let json = model.file(TOKENIZER_FILE).ok_or_else(|| {
                    error!(
                        Unsupported,
                        "has no supported tokenizer to encode the text with; use the original model"
                    )
                });
                (json.in_file(&path)?.to_owned(), path)
            }
        };
        let settings = model.tokenizer_settings()?;
        let load = || {
            let mut inner: tokenizers::Tokenizer = json.parse()?;
            inner.with_padding(None).with_truncation(None)?;
            let known = inner.get_added_vocabulary().get_vocab();
            let declared = AddedToken::declared_in(&settings, |text| known.contains_key(text));
            inner.add_tokens(declared.into_iter().map(|token| {
                let AddedToken {
                    content, special, lstrip, rstrip, single_word, normalized, ..
                } = token;
                tokenizers::AddedToken { content, single_word, lstrip, rstrip, normalized, special }
            }))?;
            Ok(inner)
        };
        let inner = AssertUnwindSafe(catch_panic(load).in_file(&path)?);
        Ok(Self(Arc::new(move |text, has_special_tokens| {
            let inner = &inner;
            Ok(catch_panic(|| inner.encode_fast(text, has_special_tokens))
                .in_file(&path)?
                .get_ids()
                .to_vec())
        })))
    }

    pub fn encode(&self, mut text: &str) -> Result<Vec<u32>> {
        let mut tokens = Vec::new();
        while !text.is_empty() {
            let least = text.ceil_char_boundary(PIECE_BYTES);
            let end = text[least..].find(' ').map_or(least, |space| least + space);
            let piece;
            (piece, text) = text.split_at(end);
            tokens.extend(self.0(piece, false)?);
        }
        Ok(tokens)
    }

    /// The token (usually BOS) that the tokenizer puts first when it adds special tokens, if any.
    pub fn prefix(&self) -> Option<u32> {
        let [with, without] =
            [true, false].map(|special| self.0(".", special).ok()?.first().copied());
        with.filter(|_| with != without)
    }
}

/// Turns a panic into an error, since `tokenizers` panics on many malformed files.
fn catch_panic<T>(work: impl FnOnce() -> tokenizers::Result<T>) -> Result<T> {
    let done = catch_unwind(AssertUnwindSafe(work));
    done.unwrap_or_else(|_| Err("it is cut short, or a part of it is malformed".into()))
        .map_err(|cause| error!(InvalidFile, "is not a usable tokenizer: {cause}"))
}

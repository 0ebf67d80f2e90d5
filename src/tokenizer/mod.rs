//! Converts a model's tokenizer (`tokenizer.json`, tiktoken's or SentencePiece's) into GGUF's
//! `tokenizer.*` metadata for llama.cpp, and back.

pub(crate) mod added_tokens;
mod chat;
pub(crate) mod chat_templates;
mod export;
mod hugging_face;
mod pre_tokenizer;
mod sentencepiece;
mod tekken;

use std::collections::HashMap;
use std::path::Path;
use std::sync::LazyLock;

use regex::Regex;

use crate::checkpoint::Checkpoint;
use crate::checkpoint::discover::json::read_config;
use crate::checkpoint::discover::names::{
    GENERATION_FILE, TOKENIZER_FILE, TOKENIZER_SETTINGS_FILE,
};
use crate::checkpoint::layout::Model;
use crate::container::gguf::Value;
use crate::error::{Locate, Result, ensure, error};
use crate::family::{Config, Family};
use crate::warning::warning;
use chat::Chat;
pub(crate) use export::export;

/// What SentencePiece writes for a space.
const SPACE: char = '▁';
/// The special tokens' roles, as transformers and as llama.cpp call them.
const SPECIAL_ROLES: [(&str, &str); 4] =
    [("bos", "bos"), ("eos", "eos"), ("unk", "unknown"), ("pad", "padding")];
/// In a model whose name has this in it, llama.cpp drops the white space after special tokens,
/// except after [`UNSTRIPPED`]. It fails unless they and `</s>` are in the vocabulary.
const STRIPPING_NAME: &str = "Phi-3";
/// The names that it takes for that one.
pub(crate) static STRIPPING_NAMES: LazyLock<Regex> =
    LazyLock::new(|| Regex::new("(?i)(phi)-?3").expect("it is valid"));
const UNSTRIPPED: [&str; 3] = ["<unk>", "<s>", "<|endoftext|>"];

/// Gemma 4's special tokens that llama.cpp must print, for its parser of chats to find them.
#[rustfmt::skip]
const VISIBLE: [&str; 7] = [
    "<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", "<|tool_response>", "<tool_response|>", "<|\"|>",
];

/// A token's type, as in `tokenizer.ggml.token_type`.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Kind {
    Normal = 1,
    Unknown = 2,
    Control = 3,
    UserDefined = 4,
    Unused = 5,
    Byte = 6,
}

impl Kind {
    /// llama.cpp has SentencePiece's codes.
    fn from_code(code: i64) -> Self {
        let others = [Self::Unknown, Self::Control, Self::UserDefined, Self::Unused, Self::Byte];
        others.into_iter().find(|&kind| kind as i64 == code).unwrap_or(Self::Normal)
    }
}

#[derive(Clone, Debug)]
struct Token {
    text: String,
    kind: Kind,
    /// In SentencePiece, the pair that makes the token with the highest score is merged first.
    score: f32,
}

#[derive(Debug)]
enum Algorithm {
    /// Byte-level BPE, within the words that a pre-tokenizer finds.
    Bytes { pre_tokenizer: &'static str, merges: Vec<String> },
    /// SentencePiece's BPE over characters.
    Pieces { adds_space: bool },
}

/// A tokenizer as read from any of the supported files.
#[derive(Debug)]
struct Vocabulary {
    /// Tokens with their ids. A later entry replaces an earlier one with the same id.
    tokens: Vec<(usize, Token)>,
    algorithm: Algorithm,
    /// The tokens that are added before and after every text (BOS and EOS).
    first: Option<usize>,
    last: Option<usize>,
    strips_after_specials: bool,
    /// The kinds of text that llama.cpp tokenizes differently, for warnings.
    differences: Vec<&'static str>,
}

/// Adds the GGUF metadata of `source`'s tokenizer to a model that is written as GGUF.
pub(crate) fn import(source: &Checkpoint, model: &mut Model) -> Result<()> {
    let folders = source.tokenizer_folder().zip(source.folder());
    let (folder, home) = folders.ok_or_else(|| error!(Unsupported, "it needs a model folder"))?;
    let config = &model.config()?.clone();
    let (file, read) = reader_for(folder)?;
    let path = folder.join(file);
    let settings = read_config(&folder.join(TOKENIZER_SETTINGS_FILE))?.unwrap_or_default();
    let vocabulary = read(&path, &settings).in_file(&path)?;
    let tokens =
        vocabulary.in_order(Family::settings(config).size("vocab_size", None)?).in_file(&path)?;

    if vocabulary.strips_after_specials {
        model.extra_gguf_keys.push(("general.name".into(), Value::string(STRIPPING_NAME)));
    }
    let differs =
        |text| warning!(TokenizerDiffers, "llama.cpp has no way to tokenize {text} as {file} does");
    model.warnings.extend(vocabulary.differences.iter().map(differs));

    let generation = read_config(&home.join(GENERATION_FILE))?.unwrap_or_default();
    let special_ids = vocabulary.special_ids(&tokens, &settings, config);
    let declared = declared_id("eos", &tokens, &settings, config).into_iter();
    let stops = declared.chain(generation.stop_ids()).chain(config.stop_ids());
    let mut chat = Chat::default();
    chat.add_stops(stops.filter(|&id| !special_ids.contains(&("eos", id))), &tokens);
    chat.add_templates(source.template_folder().unwrap_or(folder))?;
    chat.warn_of_lost_settings(&generation);

    model.warnings.extend(chat.warnings);
    model.extra_gguf_keys.extend(chat::sampling_keys(&generation));
    let keys = vocabulary.keys(&tokens, special_ids).into_iter().chain(chat.keys);
    model.extra_gguf_keys.extend(keys.map(|(key, value)| (format!("tokenizer.{key}"), value)));
    Ok(())
}

/// Reads a vocabulary file, given its path and the `tokenizer_config.json`.
type ReadVocabulary = fn(&Path, &Config) -> Result<Vocabulary>;

/// The name of the best file in a folder that has a vocabulary, and what reads it.
fn reader_for(folder: &Path) -> Result<(&'static str, ReadVocabulary)> {
    let readers: [(&str, ReadVocabulary); 4] = [
        (TOKENIZER_FILE, hugging_face::read),
        ("tekken.json", tekken::read_tekken),
        ("tiktoken.model", tekken::read_kimi),
        ("tokenizer.model", sentencepiece::read),
    ];
    let found = readers.into_iter().find(|(file, _)| folder.join(file).exists());
    found.ok_or_else(|| {
        error!(
            Unsupported,
            "it needs the model's {TOKENIZER_FILE}, tekken.json, tiktoken.model or tokenizer.model"
        )
    })
}

impl Vocabulary {
    /// A token for each row of the embedding, which may have some that no token uses.
    fn in_order(&self, len: usize) -> Result<Vec<Token>> {
        let unused = |id| Token { text: format!("[PAD{id}]"), kind: Kind::Unused, score: f32::MIN };
        let mut tokens: Vec<_> = (0..len).map(unused).collect();
        for (id, token) in &self.tokens {
            match tokens.get_mut(*id) {
                Some(place) if VISIBLE.contains(&&*token.text) => {
                    *place = Token { kind: Kind::UserDefined, ..token.clone() }
                }
                Some(place) => place.clone_from(token),
                // A text-only Gemma 3 has the image token of its family, and no row for it.
                None if matches!(token.kind, Kind::Control | Kind::UserDefined) => {}
                None => {
                    return Err(error!(
                        InvalidFile,
                        "has token {id}, but the model's vocabulary has only {len} tokens"
                    ));
                }
            }
        }
        let mut added = self.first.into_iter().chain(self.last);
        ensure!(
            added.all(|id| id < len),
            InvalidFile,
            "adds a BOS or EOS token to every text that is outside the model's vocabulary"
        );
        Ok(tokens)
    }

    fn special_ids(
        &self,
        tokens: &[Token],
        settings: &Config,
        config: &Config,
    ) -> Vec<(&'static str, usize)> {
        let declared = |part| declared_id(part, tokens, settings, config);
        // llama.cpp can add no other tokens to a text than those that it calls bos and eos.
        let added = [self.first, self.last, None, None];
        SPECIAL_ROLES
            .into_iter()
            .zip(added)
            .filter_map(|((role, gguf_role), added)| Some((gguf_role, added.or(declared(role))?)))
            .collect()
    }

    fn keys(&self, tokens: &[Token], special_ids: Vec<(&str, usize)>) -> Vec<(String, Value)> {
        let mut keys = Vec::new();
        let mut add = |key: &str, value| keys.push((format!("ggml.{key}"), value));
        match &self.algorithm {
            Algorithm::Bytes { pre_tokenizer, merges } => {
                add("model", Value::string("gpt2"));
                add("pre", Value::string(pre_tokenizer));
                add("merges", Value::strings(merges.iter().map(String::as_str)));
            }
            Algorithm::Pieces { adds_space } => {
                add("model", Value::string("llama"));
                add("pre", Value::string("default"));
                add("add_space_prefix", Value::bool(*adds_space));
                add(
                    "scores",
                    Value::f32s(&tokens.iter().map(|token| token.score).collect::<Vec<_>>()),
                );
            }
        }
        for (part, id) in special_ids {
            add(&format!("{part}_token_id"), Value::u32(id as u32));
        }
        add("add_bos_token", Value::bool(self.first.is_some()));
        add("add_eos_token", Value::bool(self.last.is_some()));
        add("tokens", Value::strings(tokens.iter().map(|token| &*token.text)));
        add(
            "token_type",
            Value::i32s(&tokens.iter().map(|token| token.kind as i32).collect::<Vec<_>>()),
        );
        keys
    }
}

/// The token that the tokenizer's settings name for a role such as `eos`, or else the model's
/// config.
fn declared_id(part: &str, tokens: &[Token], settings: &Config, config: &Config) -> Option<usize> {
    let named = settings.special_token(part);
    let numbered = config.get(&format!("{part}_token_id"));
    let numbered = numbered.get(0).unwrap_or(numbered).as_u64().map(|id| id as usize);
    let found = tokens.iter().position(|token| named == Some(&token.text));
    found.or(numbered).filter(|&id| id < tokens.len())
}

/// Derives BPE merges from a vocabulary that gives only token ranks: every way to form each token
/// from two others.
fn merges_in_order<'a>(tokens: &[&'a str]) -> Vec<[&'a str; 2]> {
    let ranks: HashMap<_, _> = tokens.iter().copied().zip(0_usize..).collect();
    let merges_of = |token: &&'a str| {
        let halves =
            token.char_indices().skip(1).map(|(at, _)| <[&str; 2]>::from(token.split_at(at)));
        let mut merges: Vec<_> =
            halves.filter(|halves| halves.iter().all(|half| ranks.contains_key(half))).collect();
        merges.sort_by_key(|halves| halves.map(|half| ranks[half]));
        merges
    };
    tokens.iter().flat_map(merges_of).collect()
}

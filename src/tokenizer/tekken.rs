//! Reads Mistral's `tekken.json`, a byte-level BPE vocabulary, for conversion to GGUF.

use std::path::Path;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::Deserialize;

use super::pre_tokenizer::{PreTokenizer, WordRule};
use super::{Algorithm, Kind, Token, Vocabulary, merges_in_order};
use crate::checkpoint::discover::json::read_json;
use crate::checkpoint::discover::names::MAX_TOKENIZER;
use crate::error::{Result, ensure, error};
use crate::family::Config;

/// The special tokens of the files that list none.
#[rustfmt::skip]
const FIRST_SPECIALS: [&str; 20] = [
    "<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]",
    "[TOOL_RESULTS]", "[/TOOL_RESULTS]", "[TOOL_CALLS]", "[IMG]", "<pad>", "[IMG_BREAK]", "[IMG_END]",
    "[PREFIX]", "[MIDDLE]", "[SUFFIX]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]", "[TOOL_CONTENT]",
];

#[derive(Deserialize)]
struct Tekken {
    config: TekkenConfig,
    /// The ordinary tokens, by merge rank.
    vocab: Vec<Ordinary>,
    special_tokens: Option<Vec<Special>>,
}

#[derive(Deserialize)]
struct TekkenConfig {
    pattern: String,
    default_vocab_size: usize,
    default_num_special_tokens: u16,
}

#[derive(Deserialize)]
struct Ordinary {
    token_bytes: String,
}

#[derive(Deserialize)]
struct Special {
    token_str: String,
}

pub(super) fn read(path: &Path, _settings: &Config) -> Result<Vocabulary> {
    let Tekken { config, vocab, special_tokens } = read_json(path, MAX_TOKENIZER)?;
    let pre_tokenizer =
        PreTokenizer::find(WordRule::Matches(&config.pattern), true).ok_or_else(|| {
            error!(
                Unsupported,
                "has a pre-tokenizer pattern that splits words in none of the known ways ({})",
                PreTokenizer::listed()
            )
        })?;

    let special_count = usize::from(config.default_num_special_tokens);
    let mut specials: Vec<_> = match special_tokens {
        Some(listed) => listed.into_iter().map(|special| special.token_str).collect(),
        None => FIRST_SPECIALS.map(str::to_owned).into(),
    };
    ensure!(
        specials.len() <= special_count,
        InvalidFile,
        "has more than its {special_count} special tokens"
    );
    specials.extend((specials.len()..special_count).map(|id| format!("<SPECIAL_{id}>")));

    let decode = |token: &Ordinary| {
        let bytes = BASE64_STANDARD.decode(&token.token_bytes);
        let bytes = bytes.map_err(|cause| error!(InvalidFile, "a token is not base64: {cause}"))?;
        Ok(bytes.into_iter().map(printable).collect::<String>())
    };
    let used = vocab.iter().take(config.default_vocab_size.saturating_sub(special_count));
    let ordinary = used.map(decode).collect::<Result<Vec<_>>>()?;
    let texts: Vec<_> = ordinary.iter().map(String::as_str).collect();
    let merges = merges_in_order(&texts).iter().map(|pair| pair.join(" ")).collect();

    let first = specials.iter().position(|text| text == "<s>");
    let specials = specials.into_iter().map(|text| Token { text, kind: Kind::Control, score: 0.0 });
    let ordinary = ordinary.into_iter().map(|text| Token { text, kind: Kind::Normal, score: 0.0 });
    Ok(Vocabulary {
        tokens: specials.chain(ordinary).enumerate().collect(),
        algorithm: Algorithm::Bytes { pre_tokenizer: pre_tokenizer.names[0], merges },
        first,
        last: None,
        strips_after_specials: false,
        differences: pre_tokenizer.differences.to_vec(),
    })
}

/// The character that byte-level BPE writes for a byte: those that do not print are moved, in
/// order, to U+0100 and after.
fn printable(byte: u8) -> char {
    let moved = match byte {
        0..=0x20 => byte,
        0x7F..=0xA0 => byte - 0x7F + 0x21,
        0xAD => 0x43,
        _ => return byte.into(),
    };
    char::from_u32(0x100 + u32::from(moved)).expect("these are letters")
}

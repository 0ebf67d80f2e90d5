//! Reads tiktoken's byte-level BPE vocabularies, which rank tokens and list no merges, for conversion
//! to GGUF: Mistral's `tekken.json`, and Kimi's `tiktoken.model`.

use std::path::Path;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::Deserialize;

use super::pre_tokenizer::{KIMI_K2, PreTokenizer, WordRule};
use super::{Algorithm, Kind, Token, Vocabulary, merges_in_order};
use crate::checkpoint::discover::json::{read_json, read_text};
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

/// The ids that Kimi reserves after its ordinary tokens.
const KIMI_SPECIALS: usize = 256;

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

pub(super) fn read_tekken(path: &Path, _settings: &Config) -> Result<Vocabulary> {
    let Tekken { config, vocab, special_tokens } = read_json(path, MAX_TOKENIZER)?;
    let pre_tokenizer = PreTokenizer::find(WordRule::Matches(&config.pattern), true, false)
        .ok_or_else(|| {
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

    let used = vocab.iter().take(config.default_vocab_size.saturating_sub(special_count));
    let (ordinary, algorithm) = ranked(used.map(|token| &*token.token_bytes), pre_tokenizer)?;
    let first = specials.iter().position(|text| text == "<s>");
    let specials = specials.into_iter().map(|text| Token { text, kind: Kind::Control, score: 0.0 });

    Ok(Vocabulary {
        tokens: specials.chain(ordinary).enumerate().collect(),
        algorithm,
        first,
        last: None,
        strips_after_specials: false,
        differences: pre_tokenizer.differences.to_vec(),
    })
}

/// Each line has a token and its rank. The pattern is in the model's own code, and the special tokens
/// are in the `settings`.
pub(super) fn read_kimi(path: &Path, settings: &Config) -> Result<Vocabulary> {
    let is_kimi =
        settings.get("auto_map")["AutoTokenizer"][0] == "tokenization_kimi.TikTokenTokenizer";
    ensure!(is_kimi, Unsupported, "does not say how to split words, and only Kimi's way is known");
    let text = read_text(path, MAX_TOKENIZER)?;
    let lines = text.lines().filter_map(|line| line.split_once(' '));
    let is_in_order = lines.clone().enumerate().all(|(id, (_, rank))| rank.parse() == Ok(id));
    ensure!(is_in_order, InvalidFile, "does not list its tokens by rank");
    let (ordinary, algorithm) = ranked(lines.map(|(token, _)| token), &KIMI_K2)?;

    let specials = (ordinary.len()..).take(KIMI_SPECIALS).map(|id| {
        let declared = &settings.get("added_tokens_decoder")[id.to_string()];
        let text =
            declared["content"].as_str().map_or(format!("<|reserved_token_{id}|>"), str::to_owned);
        let kind = if declared["special"] == false { Kind::UserDefined } else { Kind::Control };
        Token { text, kind, score: 0.0 }
    });
    Ok(Vocabulary {
        tokens: ordinary.into_iter().chain(specials).enumerate().collect(),
        algorithm,
        first: None,
        last: None,
        strips_after_specials: false,
        differences: KIMI_K2.differences.to_vec(),
    })
}

/// The ordinary tokens, from their bytes in base64.
fn ranked<'a>(
    encoded: impl Iterator<Item = &'a str>,
    pre_tokenizer: &PreTokenizer,
) -> Result<(Vec<Token>, Algorithm)> {
    let decode = |token| {
        let bytes = BASE64_STANDARD.decode(token);
        let bytes = bytes.map_err(|cause| error!(InvalidFile, "a token is not base64: {cause}"))?;
        Ok(Token {
            text: bytes.into_iter().map(printable).collect(),
            kind: Kind::Normal,
            score: 0.0,
        })
    };
    let tokens = encoded.map(decode).collect::<Result<Vec<_>>>()?;
    let texts: Vec<_> = tokens.iter().map(|token| &*token.text).collect();
    let merges = merges_in_order(&texts).iter().map(|pair| pair.join(" ")).collect();
    Ok((tokens, Algorithm::Bytes { pre_tokenizer: pre_tokenizer.names[0], merges }))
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

//! A byte-level BPE `tokenizer.json`, as the keys that llama.cpp reads.

use std::collections::HashMap;
use std::path::Path;

use serde::Deserialize;
use serde_json::Value as Json;

use crate::checkpoint::discover::json::read_config;
use crate::checkpoint::discover::json::{read_json, read_text};
use crate::checkpoint::{MAX_TOKENIZER, TOKENIZER_FILE};
use crate::container::gguf::Value;
use crate::error::{Locate, Result, ensure, error};
use crate::family::Config;

// The kinds of token.
const NORMAL: i32 = 1;
const CONTROL: i32 = 3;
const USER_DEFINED: i32 = 4;
const UNUSED: i32 = 5;

/// llama.cpp knows pre-tokenizers by name only, and a wrong one still runs. Each row has the
/// name, and the steps as [`describe`] gives them.
const PRE_TOKENIZERS: [(&str, &[&str]); 4] = [
    ("gpt-2", &["bytes, split"]),
    ("smollm", &["single digits", "bytes, split"]),
    ("llama-bpe", &[LLAMA_3_SPLIT, "bytes"]),
    ("qwen2", &[QWEN_2_SPLIT, "bytes"]),
];
const LLAMA_3_SPLIT: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const QWEN_2_SPLIT: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";

#[derive(Deserialize)]
struct Tokenizer {
    model: Bpe,
    #[serde(default)]
    added_tokens: Vec<AddedToken>,
    #[serde(default)]
    pre_tokenizer: Json,
    #[serde(default)]
    post_processor: Json,
}

#[derive(Deserialize)]
struct Bpe {
    vocab: HashMap<String, usize>,
    merges: Vec<Merge>,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Merge {
    Joined(String),
    Pair([String; 2]),
}

#[derive(Deserialize)]
struct AddedToken {
    id: usize,
    content: String,
    special: bool,
}

pub(super) fn keys(folder: &Path, config: &Config) -> Result<Vec<(String, Value)>> {
    let path = folder.join(TOKENIZER_FILE);
    ensure!(path.exists(), Unsupported, "it needs the model's {TOKENIZER_FILE}");
    let tokenizer: Tokenizer = read_json(&path, MAX_TOKENIZER)?;
    let settings = read_config(&folder.join("tokenizer_config.json"))?.unwrap_or_default();
    let pre = tokenizer.pre_tokenizer_name().in_file(&path)?;
    let (tokens, kinds) = tokenizer.tokens(config.size("vocab_size", None)?).in_file(&path)?;

    let mut keys = vec![("ggml.model".to_owned(), Value::String("gpt2".into()))];
    let mut add = |key: &str, value| keys.push((key.to_owned(), value));
    add("ggml.pre", Value::String(pre.into()));
    for (own, theirs) in [("bos", "bos"), ("eos", "eos"), ("unk", "unknown"), ("pad", "padding")] {
        let named = settings.get(&format!("{own}_token"));
        let named = named.get("content").unwrap_or(named);
        let numbered = config.get(&format!("{own}_token_id"));
        let numbered = numbered.get(0).unwrap_or(numbered).as_u64().map(|id| id as usize);
        let id = tokens.iter().position(|token| named == token).or(numbered);
        if let Some(id) = id.filter(|&id| id < tokens.len()) {
            add(&format!("ggml.{theirs}_token_id"), Value::U32(id as u32));
        }
    }
    add("ggml.add_bos_token", Value::Bool(tokenizer.adds_first_token()));
    add("ggml.tokens", Value::Strings(tokens));
    add("ggml.token_type", Value::I32s(kinds));
    let merges = tokenizer.model.merges.into_iter().map(|merge| match merge {
        Merge::Joined(joined) => joined,
        Merge::Pair(pair) => pair.join(" "),
    });
    add("ggml.merges", Value::Strings(merges.collect()));
    if let Some(template) = chat_template(folder, &settings)? {
        add("chat_template", Value::String(template));
    }
    Ok(keys.into_iter().map(|(key, value)| (format!("tokenizer.{key}"), value)).collect())
}

impl Tokenizer {
    fn pre_tokenizer_name(&self) -> Result<&'static str> {
        let steps: Vec<_> =
            steps(&self.pre_tokenizer, "pretokenizers").iter().map(describe).collect();
        let known = PRE_TOKENIZERS.iter().find(|(_, own)| *own == steps);
        known.map(|(name, _)| *name).ok_or_else(|| {
            let names = PRE_TOKENIZERS.map(|(name, _)| name).join(", ");
            error!(Unsupported, "this is not a byte-level BPE tokenizer of a known kind ({names})")
        })
    }

    /// Every token's text and kind. The embedding may have rows that no token uses.
    fn tokens(&self, len: usize) -> Result<(Vec<String>, Vec<i32>)> {
        let mut tokens: Vec<_> = (0..len).map(|id| (format!("[PAD{id}]"), UNUSED)).collect();
        let ordinary = self.model.vocab.iter().map(|(text, &id)| (id, text, NORMAL));
        let added = self
            .added_tokens
            .iter()
            .map(|t| (t.id, &t.content, if t.special { CONTROL } else { USER_DEFINED }));
        for (id, text, kind) in ordinary.chain(added) {
            ensure!(id < len, InvalidFile, "has token {id}, but the model's vocabulary has {len}");
            tokens[id] = (text.clone(), kind);
        }
        Ok(tokens.into_iter().unzip())
    }

    fn adds_first_token(&self) -> bool {
        steps(&self.post_processor, "processors")
            .iter()
            .any(|step| step["single"][0]["SpecialToken"].is_object())
    }
}

/// The steps of a sequence, or a lone step.
fn steps<'a>(stage: &'a Json, key: &str) -> &'a [Json] {
    stage[key].as_array().map_or(std::slice::from_ref(stage), Vec::as_slice)
}

fn describe(step: &Json) -> &str {
    match step["type"].as_str() {
        Some("ByteLevel") if step["add_prefix_space"] == true => "bytes, after a space",
        Some("ByteLevel") if step["use_regex"] == false => "bytes",
        Some("ByteLevel") => "bytes, split",
        Some("Digits") if step["individual_digits"] == true => "single digits",
        _ => step["pattern"]["Regex"].as_str().unwrap_or_default(),
    }
}

fn chat_template(folder: &Path, settings: &Config) -> Result<Option<String>> {
    let path = folder.join("chat_template.jinja");
    if path.exists() {
        return read_text(&path, MAX_TOKENIZER).map(Some);
    }
    let template = settings.get("chat_template");
    let default =
        template.as_array().and_then(|all| all.iter().find(|one| one["name"] == "default"));
    Ok(default.map_or(template, |one| &one["template"]).as_str().map(str::to_owned))
}

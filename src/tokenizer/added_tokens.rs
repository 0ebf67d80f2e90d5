//! Added tokens: those that a Hugging Face tokenizer matches whole, before it splits a text.

use std::collections::{BTreeMap, HashSet};

use serde::Deserialize;
use serde_json::Value;

use crate::family::Config;

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub(crate) struct AddedToken {
    pub id: usize,
    pub content: String,
    pub special: bool,
    pub lstrip: bool,
    pub rstrip: bool,
    pub single_word: bool,
    pub normalized: bool,
}

impl AddedToken {
    /// The tokens that transformers adds to a tokenizer from its `settings`, in order. Each takes
    /// the id that its text has already, or else the next free one.
    pub fn declared_in(settings: &Config, is_added: impl Fn(&str) -> bool) -> Vec<Self> {
        let by_id = BTreeMap::<usize, Self>::deserialize(settings.get("added_tokens_decoder"));
        let mut tokens: Vec<_> = by_id.unwrap_or_default().into_values().collect();
        let parts = ["bos", "eos", "unk", "sep", "pad", "cls", "mask"];
        let lists = ["additional_special_tokens", "extra_special_tokens"];
        let listed = lists.iter().filter_map(|key| settings.get(key).as_array()).flatten();
        let named = parts.iter().filter_map(|part| settings.special_token(part));
        let declared: HashSet<_> = tokens.iter().map(|token| token.content.clone()).collect();
        for text in named.chain(listed.filter_map(Value::as_str)) {
            if !text.is_empty() && !declared.contains(text) && !is_added(text) {
                tokens.push(Self { content: text.into(), special: true, ..Self::default() });
            }
        }
        tokens
    }
}

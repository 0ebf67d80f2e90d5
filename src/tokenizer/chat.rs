//! GGUF metadata for chat: chat templates, stop tokens (EOT, EOM) and sampling defaults.

use std::collections::HashSet;
use std::path::Path;

use super::Token;
use super::chat_templates::{DEFAULT_TEMPLATE, templates_in};
use crate::container::gguf::Value;
use crate::error::Result;
use crate::family::Config;
use crate::warning::{Warning, warning};

/// llama.cpp's keys for tokens that stop it, beside `eos`.
pub(super) const STOP_ROLES: [&str; 2] = ["eot", "eom"];
/// Tokens that llama.cpp recognizes as stop tokens by their text alone.
#[rustfmt::skip]
const STOPS_BY_NAME: [&str; 11] = [
    "<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end|>", "<|return|>", "<|call|>", "<end_of_turn>",
    "<|endoftext|>", "<|end_of_text|>", "<end_of_utterance>", "<EOT>",
];

/// The defaults of sampling, as transformers and as llama.cpp call them.
pub(super) const SAMPLING: [(&str, &str); 5] = [
    ("temperature", "general.sampling.temp"),
    ("top_k", "general.sampling.top_k"),
    ("top_p", "general.sampling.top_p"),
    ("min_p", "general.sampling.min_p"),
    ("repetition_penalty", "general.sampling.penalty_repeat"),
];

pub(super) fn sampling_keys(generation: &Config) -> impl Iterator<Item = (String, Value)> {
    SAMPLING.into_iter().filter_map(|(key, gguf_key)| {
        let is_greedy = key == "temperature" && generation.get("do_sample") == false;
        let number = if is_greedy { 0.0 } else { generation.get(key).as_f64()? };
        let value =
            if key == "top_k" { Value::i32(number as i32) } else { Value::of(&number.into()) };
        Some((gguf_key.into(), value))
    })
}

/// GGUF keys without their `tokenizer.` prefix, and warnings for settings that GGUF cannot hold.
#[derive(Default)]
pub(super) struct Chat {
    pub keys: Vec<(String, Value)>,
    pub warnings: Vec<Warning>,
}

impl Chat {
    pub fn add_templates(&mut self, folder: &Path) -> Result<()> {
        let mut templates = templates_in(folder)?;
        match templates.remove(DEFAULT_TEMPLATE) {
            Some(text) => self.keys.push(("chat_template".into(), Value::string(&text))),
            None if templates.is_empty() => {}
            None => self.warnings.push(warning!(
                ChatSettingLost,
                "no chat template is the default, so llama.cpp guesses one"
            )),
        }
        let mut names = Vec::new();
        for (name, text) in templates {
            let key = name.replace(|c: char| !c.is_ascii_alphanumeric(), "_");
            if names.contains(&key) {
                self.warnings.push(warning!(
                    ChatSettingLost,
                    "the chat template `{name}` is left out: its GGUF key would be the same as another template's"
                ));
                continue;
            }
            self.keys.push((format!("chat_template.{key}"), Value::string(&text)));
            names.push(key);
        }
        if !names.is_empty() {
            self.keys
                .push(("chat_templates".into(), Value::strings(names.iter().map(String::as_str))));
        }
        Ok(())
    }

    /// Adds the stop tokens other than llama.cpp's `eos`. `ids` may repeat.
    pub fn add_stops(&mut self, ids: impl Iterator<Item = usize>, tokens: &[Token]) {
        let mut seen = HashSet::new();
        let mut stops: Vec<_> = ids.filter(|&id| id < tokens.len() && seen.insert(id)).collect();
        let is_known = |id: &usize| STOPS_BY_NAME.contains(&&*tokens[*id].text);
        stops.sort_by_key(is_known);
        for (part, &id) in STOP_ROLES.iter().zip(&stops) {
            self.keys.push((format!("ggml.{part}_token_id"), Value::u32(id as u32)));
        }
        for id in stops.iter().skip(STOP_ROLES.len()).filter(|id| !is_known(id)) {
            self.warnings.push(warning!(
                ChatSettingLost,
                "GGUF has no key left for the stop token `{}` ({id}), so llama.cpp may run past it",
                tokens[*id].text
            ));
        }
    }

    pub fn warn_of_lost_settings(&mut self, generation: &Config) {
        for key in ["stop_strings", "suppress_tokens", "bad_words_ids"] {
            let value = generation.get(key);
            if value.is_string() || value.as_array().is_some_and(|all| !all.is_empty()) {
                self.warnings.push(warning!(
                    ChatSettingLost,
                    "GGUF has no place for `{key}` of the generation config"
                ));
            }
        }
    }
}

//! Redacts local paths and credentials, such as Hugging Face tokens, from model cards, configs and
//! metadata, because an output may be published.

use std::borrow::Cow;
use std::sync::LazyLock;

use regex::{Captures, Regex};
use serde_json::Value;

use crate::checkpoint::layout::Model;
use crate::family::{Config, is_model_id};

const PLACEHOLDER: &str = "local-path";
/// Not redacted: many cards have this path in a Docker command, and it identifies nobody.
const DOCKER_CACHE: &str = "/root/.cache/huggingface";
/// The keys under which libraries note the credentials that they were given.
const CREDENTIALS: [&str; 5] = ["token", "use_auth_token", "hub_token", "hf_token", "api_key"];
/// How absolute paths start. A slash alone would not do: labels and tokens may start with one.
const ROOTS: &str = r"(?:file://)?/(?:home|Users|root|mnt|media|Volumes|data\d*|scratch|work|workspace|content|kaggle|tmp|opt|srv|var|nfs|lustre|gpfs|fsx)/|[A-Za-z]:(?:\\+|/)";
/// The rest of a path within text, without the punctuation after it.
const REST: &str = r#"(?:[^\s"'`<>()\[\]|]*[\w/])?"#;

/// A regex for absolute paths, Hugging Face tokens and any other given paths within text.
pub(crate) struct LocalPaths(Regex);

impl LocalPaths {
    pub fn absolute() -> &'static Self {
        static ABSOLUTE: LazyLock<LocalPaths> = LazyLock::new(|| LocalPaths::with(&[]));
        &ABSOLUTE
    }

    pub fn with(known: &[&str]) -> Self {
        // The bounds keep the expression far below the limit of its size.
        let known = known.iter().filter(|path| path.len() <= 1024).take(64);
        let known: String = known.map(|path| regex::escape(path) + "|").collect();
        let path = format!("(?:{known}{ROOTS}){REST}");
        // A `Trainer` links a local base model as if it were on the Hub.
        let link = format!(r"\[{path}\]\(https://huggingface\.co/{path}\)");
        // A path that goes on from a word or a host is a part of something else, such as a URL.
        let pattern = format!(r"(^|[^\w/.\-])(?:{link}|{path}|hf_[A-Za-z0-9]{{34}}\b)");
        Self(Regex::new(&pattern).expect("the paths are escaped"))
    }

    pub fn redact<'a>(&self, text: &'a str) -> Cow<'a, str> {
        self.0.replace_all(text, |found: &Captures<'_>| match found[0].ends_with(DOCKER_CACHE) {
            true => found[0].to_owned(),
            false => format!("{}{PLACEHOLDER}", &found[1]),
        })
    }

    pub fn redact_strings(&self, value: &mut Value) {
        match value {
            Value::String(text) => *text = self.redact(text).into_owned(),
            Value::Array(items) => items.iter_mut().for_each(|item| self.redact_strings(item)),
            Value::Object(keys) => keys.values_mut().for_each(|item| self.redact_strings(item)),
            _ => {}
        }
    }
}

/// Whether a card's or a config's name for a model is a path, and neither a Hub id nor a URL.
pub(crate) fn is_local_model(name: &str) -> bool {
    name.contains(['/', '\\']) && !is_model_id(name) && !name.starts_with("http")
}

/// A config without the paths and the credentials that libraries note in it when they save it.
pub(crate) fn without_local_paths(config: Config) -> Config {
    let mut settings = Value::from(config.into_map());
    remove_paths(&mut settings);
    serde_json::from_value::<serde_json::Map<_, _>>(settings).expect("it is an object").into()
}

fn remove_paths(value: &mut Value) {
    let is_note = |key: &str, text: &str| {
        CREDENTIALS.contains(&key)
            || key.ends_with("name_or_path") && is_local_model(text)
            || key.ends_with("_file") && text.contains(['/', '\\'])
    };
    match value {
        Value::Object(keys) => {
            keys.retain(|key, value| !value.as_str().is_some_and(|text| is_note(key, text)));
            // Templates and special tokens stay unchanged, since the model was trained on them.
            let is_prompt =
                |key: &str| ["template", "token", "stop"].iter().any(|word| key.contains(word));
            let others = keys.iter_mut().filter(|(key, _)| !is_prompt(key) || key.contains("path"));
            others.for_each(|(_, value)| remove_paths(value));
        }
        Value::Array(items) => items.iter_mut().for_each(remove_paths),
        _ => LocalPaths::absolute().redact_strings(value),
    }
}

/// Redacts a model's config and the metadata in its weight files' headers.
pub(crate) fn remove_local_paths(model: &mut Model) {
    model.config = model.config.take().map(without_local_paths);
    for text in model.metadata.values_mut() {
        *text = LocalPaths::absolute().redact(text).into_owned();
    }
    model.components.iter_mut().for_each(|component| remove_local_paths(&mut component.model));
}

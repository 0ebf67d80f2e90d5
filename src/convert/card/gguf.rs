//! Maps a model card's licence, base model and recipe to and from a GGUF's `general.*` metadata.

use super::{BASE_MODEL, Card, RELATION, WRITER};
use crate::checkpoint::layout::gguf::ARCHITECTURE_KEY;
use crate::container::gguf::Value;
use crate::tokenizer::STRIPPING_NAMES;

type Keys = Vec<(String, Value)>;

const LICENCE_KEYS: [(&str, &str); 3] = [
    ("license", "general.license"),
    ("license_name", "general.license.name"),
    ("license_link", "general.license.link"),
];
const NAME_KEY: &str = "general.name";
const SIZE_KEY: &str = "general.size_label";
const BASE_KEYS: &str = "general.base_model";
const RELATION_KEY: &str = "general.base_model_relation";
const WRITER_KEY: &str = "general.quantized_by";
const RECIPE_KEY: &str = "general.quantization_recipe";
const HUB: &str = "https://huggingface.co/";

impl Card {
    pub(super) fn from_gguf(keys: &Keys) -> Self {
        let mut card = Self { recipe: text_of(keys, RECIPE_KEY), ..Self::default() };
        for (card_key, key) in LICENCE_KEYS.into_iter().chain([(RELATION, RELATION_KEY)]) {
            text_of(keys, key).inspect(|text| card.front.set(card_key, text.as_str()));
        }
        base_of(keys).inspect(|id| card.front.set(BASE_MODEL, id.as_str()));
        card
    }

    /// Adds the card's facts to the GGUF metadata that came from the source, for a model of so many `weights`.
    pub fn label_gguf(&self, keys: &mut Keys, weights: usize) {
        let size = text_of(keys, SIZE_KEY).unwrap_or_else(|| size_label(weights));
        // The name of a local folder may be private, or as empty as `checkpoint-500`.
        let unnamed = || format!("{} {size}", text_of(keys, ARCHITECTURE_KEY).unwrap_or_default());
        let of_id = || Some(self.id.as_ref()?.rsplit('/').next()?.to_owned());
        // llama.cpp tokenizes otherwise if the name has "phi3" in it, or fails to load. A
        // vocabulary that needs that has set the name by now.
        let own =
            || STRIPPING_NAMES.replace_all(&of_id().unwrap_or_else(unnamed), "$1 3").into_owned();
        let name = text_of(keys, NAME_KEY).unwrap_or_else(own);
        set(keys, NAME_KEY, &name);
        set(keys, SIZE_KEY, &size);

        let Some(recipe) = &self.recipe else { return };
        let bases = self.front.get(BASE_MODEL);
        if !bases.is_empty() && base_of(keys).as_deref() != Some(bases[0]) {
            keys.retain(|(key, _)| !key.starts_with(BASE_KEYS));
            keys.push((format!("{BASE_KEYS}.count"), Value::u32(bases.len() as u32)));
            for (number, id) in bases.iter().enumerate() {
                let (owner, name) = id.split_once('/').unwrap_or(("", id));
                set(keys, &format!("{BASE_KEYS}.{number}.name"), name);
                set(keys, &format!("{BASE_KEYS}.{number}.organization"), owner);
                set(keys, &format!("{BASE_KEYS}.{number}.repo_url"), &format!("{HUB}{id}"));
            }
        }
        for (card_key, key) in LICENCE_KEYS.into_iter().chain([(RELATION, RELATION_KEY)]) {
            set(keys, key, &self.front.get(card_key).join(", "));
        }
        set(keys, WRITER_KEY, WRITER);
        set(keys, RECIPE_KEY, recipe);
    }
}

/// A number of weights as the Hub shows it, such as 135M or 1.7B.
fn size_label(weights: usize) -> String {
    let (unit, letter) = match weights {
        ..999_500 => (1e3, 'K'),
        999_500..999_500_000 => (1e6, 'M'),
        _ => (1e9, 'B'),
    };
    let count = weights as f64 / unit;
    format!("{count:.*}{letter}", usize::from(count < 9.95))
}

fn text_of(keys: &Keys, wanted: &str) -> Option<String> {
    let (_, value) = keys.iter().find(|(key, _)| key == wanted)?;
    value.to_json().as_str().map(str::to_owned)
}

fn base_of(keys: &Keys) -> Option<String> {
    text_of(keys, &format!("{BASE_KEYS}.0.repo_url"))?.strip_prefix(HUB).map(str::to_owned)
}

/// Sets a string key, unless the text is empty.
fn set(keys: &mut Keys, key: &str, text: &str) {
    match keys.iter_mut().find(|(name, _)| name == key) {
        _ if text.is_empty() => {}
        Some((_, value)) => *value = Value::string(text),
        None => keys.push((key.into(), Value::string(text))),
    }
}

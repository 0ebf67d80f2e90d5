//! Maps a model card's licence, base model and recipe to and from a GGUF's `general.*` metadata.

use super::{BASE_MODEL, Card, RELATION, WRITER};
use crate::container::gguf::Value;

type Keys = Vec<(String, Value)>;

const LICENCE_KEYS: [(&str, &str); 3] = [
    ("license", "general.license"),
    ("license_name", "general.license.name"),
    ("license_link", "general.license.link"),
];
const BASE_KEYS: &str = "general.base_model";
const RELATION_KEY: &str = "general.base_model_relation";
const WRITER_KEY: &str = "general.quantized_by";
const RECIPE_KEY: &str = "general.quantization_recipe";
const HUB: &str = "https://huggingface.co/";

impl Card {
    pub(super) fn from_gguf(keys: &Keys) -> Self {
        let mut card = Self { recipe: text_of(keys, RECIPE_KEY), ..Self::default() };
        for (card_key, key) in LICENCE_KEYS.into_iter().chain([(RELATION, RELATION_KEY)]) {
            text_of(keys, key).inspect(|text| card.front.set(card_key, text));
        }
        base_of(keys).inspect(|id| card.front.set(BASE_MODEL, id));
        card
    }

    /// Adds the card's facts to the GGUF metadata that came from the source.
    pub fn label_gguf(&self, keys: &mut Keys) {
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

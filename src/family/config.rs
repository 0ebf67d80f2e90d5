//! Reads and edits a model's `config.json`, including a multimodal model's `text_config`. The same
//! type holds other JSON settings: tokenizer, generation and adapter configs, and GGUF metadata.

use serde_json::{Map, Value};

use crate::error::{Result, ensure, error};

pub(crate) const CONFIG_FILE: &str = "config.json";

const QUANTIZATION_KEYS: [&str; 2] = ["quantization_config", "quantization"];
const DTYPE_KEYS: [&str; 2] = ["dtype", "torch_dtype"];
const STOPS: &str = "eos_token_id";
const TIED: &str = "tie_word_embeddings";
/// Where a multimodal model keeps the settings of its language model.
const NESTED: &str = "text_config";

/// A JSON object whose keys keep their order. It is empty for a checkpoint without the file.
#[derive(Clone, Debug)]
pub(crate) struct Config(Value);

impl Default for Config {
    fn default() -> Self {
        Self(Map::new().into())
    }
}

impl From<Map<String, Value>> for Config {
    fn from(keys: Map<String, Value>) -> Self {
        Self(keys.into())
    }
}

impl Config {
    /// The value at the top level, or else in the nested config; null if there is none.
    pub fn get(&self, key: &str) -> &Value {
        if self.0[key].is_null() { &self.0[NESTED][key] } else { &self.0[key] }
    }

    pub fn model_type(&self) -> &str {
        self.get("model_type").as_str().unwrap_or_default()
    }

    /// The model type of the language model alone.
    pub fn text_model_type(&self) -> &str {
        self.in_text("model_type").and_then(Value::as_str).unwrap_or_default()
    }

    /// Whether a language model is only a part of the model.
    pub fn is_multimodal(&self) -> bool {
        [NESTED, "vision_config", "audio_config"].iter().any(|key| self.0[key].is_object())
    }

    /// The settings of the language model alone.
    pub fn text(&self) -> Self {
        let mut text =
            Self(self.0.get(NESTED).filter(|text| text.is_object()).unwrap_or(&self.0).clone());
        // Whether the head is tied is for the whole model to say.
        if let Some(is_tied) = self.0.get(TIED).filter(|is_tied| is_tied.is_boolean()) {
            text.set(TIED, is_tied.clone());
        }
        text
    }

    /// Fills in missing keys from `defaults`, a JSON object from the catalog.
    pub fn with_defaults(mut self, defaults: &str) -> Self {
        for (key, value) in parse_object(defaults) {
            if !self.has(&key) {
                self.set(&key, value);
            }
        }
        self
    }

    /// Describes the first key that differs from `assumed`, a JSON object from the catalog.
    pub fn mismatch_with(&self, assumed: &str) -> Option<String> {
        let differs =
            |(key, value): &(String, Value)| !self.get(key).is_null() && self.get(key) != value;
        let (key, value) = parse_object(assumed).into_iter().find(differs)?;
        Some(format!("takes `{key}` to be {value}, and the config has {}", self.get(&key)))
    }

    /// Whether a key is at the top level, even as null.
    pub fn has(&self, key: &str) -> bool {
        self.0.get(key).is_some()
    }

    pub fn dtype(&self) -> Option<&str> {
        DTYPE_KEYS.iter().find_map(|key| self.get(key).as_str())
    }

    pub fn quantization(&self) -> &Value {
        let [usual, mlx] = QUANTIZATION_KEYS.map(|key| self.get(key));
        if usual.is_null() { mlx } else { usual }
    }

    pub fn quant_method(&self) -> Option<&str> {
        self.quantization()["quant_method"].as_str()
    }

    /// A size, or `default` if the key is absent.
    pub fn size(&self, key: &str, default: Option<usize>) -> Result<usize> {
        let value = self.get(key);
        as_size(value).or(default.filter(|_| value.is_null())).ok_or_else(|| {
            error!(InvalidFile, "{CONFIG_FILE} needs a size for `{key}`, but has {value}")
        })
    }

    pub fn set(&mut self, key: &str, value: Value) {
        self.0[key] = value;
    }

    pub fn entries(&self) -> impl Iterator<Item = (&str, Value)> {
        self.0.as_object().into_iter().flatten().map(|(key, value)| (key.as_str(), value.clone()))
    }

    /// What the file says for a key of the language model.
    pub fn in_text(&self, key: &str) -> Option<&Value> {
        self.0.get(NESTED).filter(|text| text.is_object()).unwrap_or(&self.0).get(key)
    }

    /// Sets a key of the language model.
    pub fn set_in_text(&mut self, key: &str, value: Value) {
        self.text_mut()[key] = value;
    }

    pub fn remove_in_text(&mut self, key: &str) {
        self.text_mut().as_object_mut().map(|keys| keys.shift_remove(key));
    }

    fn text_mut(&mut self) -> &mut Value {
        if self.0[NESTED].is_object() { &mut self.0[NESTED] } else { &mut self.0 }
    }

    /// The text that a tokenizer's settings name for a special token such as `eos`.
    pub fn special_token(&self, part: &str) -> Option<&str> {
        let named = self.get(&format!("{part}_token"));
        named.get("content").unwrap_or(named).as_str()
    }

    /// The stop tokens (`eos_token_id`).
    pub fn stop_ids(&self) -> impl Iterator<Item = usize> {
        let stated = self.get(STOPS);
        let ids = stated.as_array().map_or(std::slice::from_ref(stated), Vec::as_slice);
        ids.iter().filter_map(|id| usize::try_from(id.as_u64()?).ok())
    }

    /// Adds a stop token, unless the config has none at all. Returns whether it was added.
    pub fn add_stop(&mut self, id: usize) -> bool {
        let stops: Vec<_> = self.stop_ids().collect();
        let is_new = !stops.is_empty() && !stops.contains(&id);
        if is_new {
            self.set(STOPS, [id].into_iter().chain(stops).collect());
        }
        is_new
    }

    /// The value of `tie_word_embeddings`, if the config has one.
    pub fn states_tie(&self) -> Option<bool> {
        self.get(TIED).as_bool()
    }

    pub fn untie_head(&mut self) {
        self.for_both_levels(|map| _ = map.insert(TIED.into(), false.into()));
    }

    pub fn set_dtype(&mut self, dtype: &str) {
        self.for_both_levels(|map| {
            let present = map.iter_mut().filter(|(key, _)| DTYPE_KEYS.contains(&key.as_str()));
            present.for_each(|(_, value)| *value = dtype.into());
        });
    }

    pub fn remove_quantization(&mut self) {
        self.for_both_levels(|map| {
            map.retain(|key, _| {
                !QUANTIZATION_KEYS.contains(&key.as_str()) && key != "expert_dtype"
            });
        });
    }

    pub fn into_map(self) -> Map<String, Value> {
        if let Value::Object(keys) = self.0 { keys } else { Map::new() }
    }

    pub fn as_json(&self) -> &Value {
        &self.0
    }

    fn for_both_levels(&mut self, edit: impl Fn(&mut Map<String, Value>)) {
        self.0.get_mut(NESTED).and_then(Value::as_object_mut).map(&edit);
        self.0.as_object_mut().map(&edit);
    }
}

/// Whether a text has the form of a model's name on Hugging Face, with or without its owner.
pub(crate) fn is_model_id(text: &str) -> bool {
    let is_word = |word: &str| {
        word.starts_with(char::is_alphanumeric)
            && word.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
    };
    text.splitn(2, '/').all(is_word)
}

fn parse_object(text: &str) -> Map<String, Value> {
    serde_json::from_str(text).expect("the catalog's JSON is tested")
}

/// Whether a setting is absent, false, zero or empty.
pub(crate) fn is_off(value: &Value) -> bool {
    match value {
        Value::Null => true,
        Value::Bool(is_on) => !is_on,
        Value::Number(number) => number.as_f64() == Some(0.0),
        Value::String(text) => text.is_empty() || text.eq_ignore_ascii_case("none"),
        Value::Array(values) => values.is_empty(),
        Value::Object(keys) => keys.values().all(is_off),
    }
}

/// Checks that a setting is absent, or a number that is not negative.
pub(super) fn check_magnitude(key: &str, value: &Value) -> Result<()> {
    ensure!(
        value.is_null() || value.as_f64().is_some_and(|number| number >= 0.0),
        InvalidFile,
        "{CONFIG_FILE} needs a number that is not negative for `{key}`, but has {value}"
    );
    Ok(())
}

/// A list of two sizes, such as the rows and columns of a tile.
pub(crate) fn pair_of_sizes(value: &Value) -> Option<(usize, usize)> {
    let [first, second] = &value.as_array()?[..] else { return None };
    as_size(first).zip(as_size(second))
}

/// A positive integer below 2^31, so that a product of two sizes cannot overflow.
fn as_size(value: &Value) -> Option<usize> {
    value.as_u64().filter(|size| (1..1 << 31).contains(size)).map(|size| size as usize)
}

//! The `microscale.source` metadata key: a record of the config and MoE expert changes that a
//! layout made for its engines, so that the next conversion can undo them.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::container::Metadata;
use crate::error::{Result, error};
use crate::family::Config;

const KEY: &str = "microscale.source";

/// How the source model differed from the written one.
#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Provenance {
    /// The source's values of the config keys that changed; null for keys that it lacked.
    #[serde(default, skip_serializing_if = "Map::is_empty")]
    config: Map<String, Value>,
    /// The form of the source's experts, if their family does not imply it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub experts: Option<String>,
}

impl Provenance {
    pub fn new(source: &Config, written: &Config, experts: Option<String>) -> Self {
        let [source, written] = [source, written].map(|config| {
            let mut config = config.clone();
            config.remove_quantization();
            config.into_map()
        });
        Self { config: differences(&source, &written), experts }
    }

    /// Removes the record from header metadata and parses it.
    pub fn take(metadata: &mut Metadata) -> Result<Self> {
        let Some(text) = metadata.remove(KEY) else { return Ok(Self::default()) };
        serde_json::from_str(&text)
            .map_err(|cause| error!(InvalidFile, "`{KEY}` in its metadata is malformed: {cause}"))
    }

    pub fn store(&self, metadata: &mut Metadata) {
        if *self != Self::default() {
            metadata.insert(KEY.into(), serde_json::json!(self).to_string());
        }
    }

    pub fn restored(&self, config: Config) -> Config {
        let mut keys = config.into_map();
        apply(&mut keys, &self.config);
        keys.into()
    }
}

fn differences(source: &Map<String, Value>, written: &Map<String, Value>) -> Map<String, Value> {
    let difference = |(key, value): (&String, &Value)| {
        let original = match (source.get(key), value) {
            (Some(original), _) if original == value => return None,
            (Some(Value::Object(original)), Value::Object(inner)) => {
                differences(original, inner).into()
            }
            (original, _) => original.cloned().unwrap_or_default(),
        };
        Some((key.clone(), original))
    };
    written.iter().filter_map(difference).collect()
}

fn apply(keys: &mut Map<String, Value>, differences: &Map<String, Value>) {
    for (key, original) in differences {
        match (original, keys.get_mut(key)) {
            (Value::Null, _) => _ = keys.shift_remove(key),
            (Value::Object(inner), Some(Value::Object(nested))) => apply(nested, inner),
            _ => _ = keys.insert(key.clone(), original.clone()),
        }
    }
}

//! GGUF keys that are copies of a config's, and so go both ways.

use serde_json::Value;

use crate::error::{Result, error};
use crate::family::config::check_magnitude;
use crate::family::{Config, is_off};

/// A key without its architecture's prefix, and the config's. Of several in the config, parted by
/// `|`, the last that is there counts, and the first is restored.
#[derive(Clone, Copy)]
pub(super) struct Key(pub Kind, pub &'static str, pub &'static str);

/// llama.cpp refuses a number of another type than it expects.
#[derive(Clone, Copy)]
pub(super) enum Kind {
    Size,
    /// A size, or zero for none.
    Count,
    Number,
    /// A number, or no key for none.
    Optional,
    Flag,
}

impl Key {
    /// The GGUF's value, if it has one.
    pub fn read(self, settings: &Config) -> Result<Option<Value>> {
        let Self(kind, _, names) = self;
        let mut names = names.rsplit('|');
        let stated = names.clone().find(|name| !settings.get(name).is_null());
        let name = stated.or(names.next_back()).unwrap_or_default();
        let value = settings.get(name);
        Ok(match kind {
            Kind::Count if is_off(value) => Some(0.into()),
            Kind::Size | Kind::Count => Some(settings.size(name, None)?.into()),
            Kind::Flag => Some((!is_off(value)).into()),
            Kind::Optional if value.is_null() => None,
            Kind::Number | Kind::Optional => {
                check_magnitude(name, value)?;
                let needed = || error!(Unsupported, "llama.cpp needs a number for `{name}`");
                Some(value.as_f64().ok_or_else(needed)?.into())
            }
        })
    }

    pub fn restore(self, keys: &Config, config: &mut Config) {
        let Self(kind, key, names) = self;
        // A hybrid has a list, with zeros for the layers that lack the part.
        let each = keys.get(key).as_array().into_iter().flatten().filter(|one| !is_off(one));
        let first = each.clone().next().filter(|&first| each.clone().all(|one| one == first));
        // llama.cpp has other defaults than transformers.
        let value = match (kind, first.unwrap_or(keys.get(key))) {
            (Kind::Flag, Value::Null) => &false.into(),
            (Kind::Count, Value::Null) => &0.into(),
            (Kind::Size, Value::Null) if key.starts_with("expert_group") => &1.into(),
            (Kind::Number, Value::Null) if key == "expert_weights_scale" => &1.0.into(),
            (_, Value::Null) => return,
            (_, value) => value,
        };
        config.set(names.split('|').next().unwrap_or_default(), value.clone());
    }
}

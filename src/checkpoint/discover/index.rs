//! Reading the shard index (`model.safetensors.index.json`), whose `weight_map` says which shard
//! holds each tensor.

use std::collections::BTreeMap;
use std::fmt;
use std::path::{Component, Path};

use serde::de::{MapAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::Value;

use super::json::{read_json, to_text};
use super::names::without_variant;
use crate::error::{Locate, Result, error};

/// The largest index, in bytes.
pub(crate) const MAX_INDEX: u64 = 200 << 20;

/// The files that an index names, with the tensors that each must hold.
pub(crate) type Shards = BTreeMap<String, Vec<Box<str>>>;

#[derive(Deserialize)]
struct IndexFile {
    #[serde(deserialize_with = "by_shard")]
    weight_map: Shards,
}

pub(crate) fn read_index(path: &Path) -> Result<Shards> {
    let shards = read_json::<IndexFile>(path, MAX_INDEX)?.weight_map;
    if let Some((file, tensors)) = shards.iter().find(|(file, _)| !stays_inside(file)) {
        let outside = error!(InvalidFile, "its file `{file}` is outside the folder");
        return Err(outside).in_tensor(&tensors[0]).in_file(path);
    }
    Ok(shards)
}

/// An index's text with the variant (such as `.fp16`) removed from its shard names; `None` if that
/// changes nothing.
pub(crate) fn index_without_variant(path: &Path) -> Result<Option<String>> {
    let original: Value = read_json(path, MAX_INDEX)?;
    let mut renamed = original.clone();
    let shards = renamed.get_mut("weight_map").and_then(Value::as_object_mut);
    for shard in shards.into_iter().flat_map(|map| map.values_mut()) {
        *shard = without_variant(shard.as_str().unwrap_or_default()).into();
    }
    Ok((renamed != original).then(|| to_text(&renamed)))
}

/// Whether an untrusted path, from a file or a server, stays inside the folder it is joined to.
pub(crate) fn stays_inside(path: &str) -> bool {
    let is_plain = |part| matches!(part, Component::Normal(_) | Component::CurDir);
    !path.is_empty() && Path::new(path).components().all(is_plain)
}

/// Groups tensor names by shard while parsing, so that a shard's name is not held once per tensor.
fn by_shard<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Shards, D::Error> {
    struct Grouping;

    impl<'de> Visitor<'de> for Grouping {
        type Value = Shards;

        fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
            f.write_str("a map from tensors to files")
        }

        fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Shards, A::Error> {
            let mut shards = Shards::new();
            while let Some((tensor, file)) = map.next_entry::<Box<str>, String>()? {
                shards.entry(file.trim_start_matches("./").to_owned()).or_default().push(tensor);
            }
            Ok(shards)
        }
    }

    deserializer.deserialize_map(Grouping)
}

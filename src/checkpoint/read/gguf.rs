//! Rebuilding a transformers config and tensor names from GGUF metadata, when a GGUF is converted
//! to another layout or evaluated.

use serde_json::Map;

use super::checkpoint::Checkpoint;
use crate::checkpoint::layout::Model;
use crate::checkpoint::layout::gguf::ARCHITECTURE_KEY;
use crate::error::{Result, error};
use crate::family::{Config, Role, View, ggml};

/// Sets `model`'s config from its GGUF metadata, and returns the tensors under transformers' names.
pub(crate) fn restore(
    source: &Checkpoint,
    model: &mut Model,
    views: Vec<View>,
) -> Result<Vec<View>> {
    let stored = model.gguf_keys.take().unwrap_or_default();
    let keys = Config::from(
        stored.into_iter().map(|(key, value)| (key, value.to_json())).collect::<Map<_, _>>(),
    );
    let stored_keys = keys.as_json().as_object().into_iter().flatten();
    if let Some((key, _)) = stored_keys.clone().find(|(key, _)| key.starts_with("prism.hadamard."))
    {
        return Err(error!(
            Unsupported,
            "its weights need their inputs rotated at run time (`{key}`), which is not supported"
        ));
    }
    let architecture = keys.get(ARCHITECTURE_KEY).as_str().unwrap_or_default();
    let prefix = format!("{architecture}.");
    let model_keys = stored_keys
        .filter_map(|(key, value)| Some((key.strip_prefix(&prefix)?.to_owned(), value.clone())));
    let table = |name: &str| {
        source.find(name).map(|_| Ok(source.array(name)?.into_iter().collect())).transpose()
    };
    let mut config = ggml::restore_config(
        architecture,
        model_keys.collect::<Map<_, _>>().into(),
        &views,
        table,
    )?;

    let embedding = views.iter().find(|view| view.role == Role::Embedding);
    let dtype = match embedding.map(|view| source.tensor_of(view).encoding()).as_deref() {
        Some("f32") => "float32",
        Some("f16") => "float16",
        _ => "bfloat16",
    };
    config.set("dtype", dtype.into());
    add_special_ids(&keys, &mut config);
    let views = ggml::restore_names(&config, views)?;
    model.config = Some(config);
    model.restored_keys = Some(keys);
    Ok(views)
}

fn add_special_ids(keys: &Config, config: &mut Config) {
    let id = |part: &str| keys.get(&format!("tokenizer.ggml.{part}_token_id")).as_u64();
    for (ours, theirs) in [("bos", "bos"), ("eos", "eos"), ("pad", "padding")] {
        config.set(&format!("{ours}_token_id"), id(theirs).into());
    }
    let mut stops: Vec<_> = ["eos", "eot", "eom"].into_iter().filter_map(id).collect();
    stops.dedup();
    if stops.len() > 1 {
        config.set("eos_token_id", stops.into());
    }
}

//! The config and the tokenizer that transformers needs, from a GGUF's keys.

use serde_json::Map;

use super::{ARCHITECTURE_KEY, tokenizer};
use crate::checkpoint::Checkpoint;
use crate::checkpoint::layout::Model;
use crate::error::{Result, error};
use crate::family::{Config, Role, View, ggml};
use crate::warning::warning;

/// Fills `model` in, and returns the tensors under transformers' names.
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
        return Err(error!(Unsupported, "by `{key}`, its weights need their inputs rotated"));
    }
    let architecture = keys.get(ARCHITECTURE_KEY).as_str().unwrap_or_default();
    let prefix = format!("{architecture}.");
    let own = stored_keys
        .filter_map(|(key, value)| Some((key.strip_prefix(&prefix)?.to_owned(), value.clone())));
    let table = |name: &str| {
        source.find(name).map(|_| Ok(source.array(name)?.into_iter().collect())).transpose()
    };
    let mut config =
        ggml::restore_config(architecture, &own.collect::<Map<_, _>>().into(), &views, table)?;

    let embedding = views.iter().find(|view| view.role == Role::Embedding);
    let dtype = match embedding.map(|view| source.behind(view).encoding()).as_deref() {
        Some("f32") => "float32",
        Some("f16") => "float16",
        _ => "bfloat16",
    };
    config.set("dtype", dtype.into());
    match tokenizer::export(&keys, &mut config) {
        Ok(files) => model.files = files,
        Err(cause) => model
            .warnings
            .push(warning!(TokenizerDiffers, "no tokenizer is written, because {cause}")),
    }
    let views = ggml::restore_names(&config, views)?;
    model.config = Some(config);
    Ok(views)
}

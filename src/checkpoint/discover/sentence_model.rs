//! Reading the settings of a sentence-transformers folder (`modules.json`): its model class, the
//! files of its modules, and the pooling mode that a GGUF embedding model needs.

use std::path::{Path, PathBuf};

use serde::Deserialize;

use super::index::stays_inside;
use super::json::{MAX_CONFIG, read_config, read_json};
use super::names::MODULES_FILE;
use crate::error::{Result, ensure};
use crate::family::{CONFIG_FILE, Config};

const SETTINGS_FILE: &str = "config_sentence_transformers.json";
const CROSS_ENCODER: &str = "CrossEncoder";
/// The model classes. The first is the default, for a folder that names none.
const CLASSES: [&str; 3] = ["SentenceTransformer", CROSS_ENCODER, "SparseEncoder"];
/// Older cross-encoders have no files of the library's, and one of these keys in their config.
const CROSS_ENCODER_KEYS: [&str; 2] =
    ["sbert_ce_default_activation_function", "sentence_transformers"];

#[derive(Deserialize)]
struct Module {
    path: String,
    #[serde(default, rename = "type")]
    class: String,
}

/// The class of sentence-transformers that loads a folder, if it is one of that library's.
pub(crate) fn sentence_class(folder: &Path, config: &Config) -> Option<&'static str> {
    if !has_modules(folder) {
        return CROSS_ENCODER_KEYS.iter().any(|key| config.has(key)).then_some(CROSS_ENCODER);
    }
    let settings = read_config(&folder.join(SETTINGS_FILE)).ok().flatten().unwrap_or_default();
    Some(CLASSES.into_iter().find(|&class| class == settings.model_type()).unwrap_or(CLASSES[0]))
}

pub(crate) fn has_modules(folder: &Path) -> bool {
    folder.join(MODULES_FILE).is_file()
}

/// The relative paths of the files and folders that configure the modules around the transformer.
pub(crate) fn module_paths(folder: &Path) -> Result<Vec<PathBuf>> {
    if !has_modules(folder) {
        return Ok(Vec::new());
    }
    let modules: Vec<Module> = read_json(&folder.join(MODULES_FILE), MAX_CONFIG)?;
    let folders = modules.iter().map(|module| &*module.path).filter(|path| stays_inside(path));
    let files = [MODULES_FILE, SETTINGS_FILE, "sentence_bert_config.json"];
    Ok(files.into_iter().chain(folders.filter(|&path| path != ".")).map(PathBuf::from).collect())
}

/// The pooling mode of an embedding model, such as `mean`. Modules and settings that llama.cpp
/// cannot reproduce are an error.
pub(crate) fn pooling_mode(folder: &Path) -> Result<Option<String>> {
    let modules: Vec<Module> = if has_modules(folder) {
        read_json(&folder.join(MODULES_FILE), MAX_CONFIG)?
    } else {
        Vec::new()
    };
    let Some(pooling) = modules.iter().find(|module| module.class.ends_with(".Pooling")) else {
        return Ok(None);
    };
    for Module { class, .. } in &modules {
        let is_plain =
            [".Transformer", ".Pooling", ".Normalize"].iter().any(|end| class.ends_with(end));
        ensure!(
            is_plain,
            Unsupported,
            "llama.cpp does not support the module `{class}` of {MODULES_FILE}"
        );
    }
    let settings = read_config(&folder.join(&pooling.path).join(CONFIG_FILE))?.unwrap_or_default();
    ensure!(
        settings.get("include_prompt") != false,
        Unsupported,
        "llama.cpp pools over the prompt too, whatever `include_prompt` says"
    );
    let stated = settings.get("pooling_mode");
    let listed = stated.as_array().map_or(std::slice::from_ref(stated), Vec::as_slice);
    let mut modes: Vec<_> = listed.iter().filter_map(|mode| mode.as_str()).collect();
    if modes.is_empty() {
        // Older folders have a switch for each, such as `pooling_mode_mean_tokens`.
        let switches = settings.entries().filter(|(_, is_on)| is_on == true);
        let named = switches.filter_map(|(key, _)| key.strip_prefix("pooling_mode_"));
        modes.extend(named.map(|mode| mode.trim_end_matches("_tokens").trim_end_matches("_token")));
    }
    Ok(Some(if modes.is_empty() { "mean".into() } else { modes.join(" and ") }))
}

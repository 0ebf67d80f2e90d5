//! Folders that sentence-transformers has saved.

use std::path::{Path, PathBuf};

use serde::Deserialize;

use super::index::stays_inside;
use super::json::{MAX_CONFIG, read_config, read_json};
use crate::error::Result;
use crate::family::Config;

pub(crate) const MODULES_FILE: &str = "modules.json";
const SETTINGS_FILE: &str = "config_sentence_transformers.json";
const CROSS_ENCODER: &str = "CrossEncoder";
/// The first is that of a folder which names none.
const CLASSES: [&str; 3] = ["SentenceTransformer", CROSS_ENCODER, "SparseEncoder"];
/// Older cross-encoders have no files of the library's, and one of these keys in their config.
const CROSS_ENCODER_KEYS: [&str; 2] =
    ["sbert_ce_default_activation_function", "sentence_transformers"];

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

/// The files and folders, within a model's, that say what is done around the transformer.
pub(crate) fn module_paths(folder: &Path) -> Result<Vec<PathBuf>> {
    #[derive(Deserialize)]
    struct Module {
        path: String,
    }

    if !has_modules(folder) {
        return Ok(Vec::new());
    }
    let modules: Vec<Module> = read_json(&folder.join(MODULES_FILE), MAX_CONFIG)?;
    let folders = modules.iter().map(|module| &*module.path).filter(|path| stays_inside(path));
    let files = [MODULES_FILE, SETTINGS_FILE, "sentence_bert_config.json"];
    Ok(files.into_iter().chain(folders.filter(|&path| path != ".")).map(PathBuf::from).collect())
}

//! Folders that sentence-transformers has saved.

use std::path::Path;

use super::json::read_config;

pub(crate) const MODULES_FILE: &str = "modules.json";
const SETTINGS_FILE: &str = "config_sentence_transformers.json";
/// The first is that of a folder which names none.
const CLASSES: [&str; 3] = ["SentenceTransformer", "CrossEncoder", "SparseEncoder"];

/// The class of sentence-transformers that loads a folder, if it is one of that library's.
pub(crate) fn sentence_class(folder: &Path) -> Option<&'static str> {
    folder.join(MODULES_FILE).is_file().then(|| {
        let settings = read_config(&folder.join(SETTINGS_FILE)).ok().flatten().unwrap_or_default();
        CLASSES.into_iter().find(|&class| class == settings.model_type()).unwrap_or(CLASSES[0])
    })
}

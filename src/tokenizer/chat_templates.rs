//! Collects a model's Jinja chat templates from all the files that transformers reads them from.

use std::collections::BTreeMap;
use std::path::Path;

use crate::checkpoint::discover::json::{read_config, read_text};
use crate::checkpoint::discover::names::{MAX_TOKENIZER, TOKENIZER_SETTINGS_FILE};
use crate::checkpoint::discover::paths::{has_extension, list};
use crate::error::Result;

pub(crate) const TEMPLATE_FILE: &str = "chat_template.jinja";
pub(crate) const PROCESSOR_TEMPLATE_FILE: &str = "chat_template.json";
pub(crate) const TEMPLATE_FOLDER: &str = "additional_chat_templates";
pub(crate) const TEMPLATE_KEY: &str = "chat_template";
pub(crate) const DEFAULT_TEMPLATE: &str = "default";

/// The chat templates in a folder, by name. As in transformers, `.jinja` files override JSON ones.
pub(crate) fn templates_in(folder: &Path) -> Result<BTreeMap<String, String>> {
    let mut templates = BTreeMap::new();
    for file in [PROCESSOR_TEMPLATE_FILE, TOKENIZER_SETTINGS_FILE] {
        let settings = read_config(&folder.join(file))?.unwrap_or_default();
        templates.extend(stated_templates(settings.get(TEMPLATE_KEY)));
    }
    if folder.join(TEMPLATE_FILE).exists() {
        let text = read_text(&folder.join(TEMPLATE_FILE), MAX_TOKENIZER)?;
        templates.insert(DEFAULT_TEMPLATE.into(), text);
    }
    let additional = folder.join(TEMPLATE_FOLDER);
    let files = if additional.is_dir() { list(&additional)? } else { Vec::new() };
    for path in files.iter().filter(|path| has_extension(path, "jinja")) {
        let name = path.file_stem().unwrap_or_default().to_string_lossy();
        if !name.starts_with('.') {
            templates.insert(name.into(), read_text(path, MAX_TOKENIZER)?);
        }
    }
    Ok(templates)
}

/// The named templates in a `chat_template` value: one template, a list of named ones, or a map.
pub(crate) fn stated_templates(
    stated: &serde_json::Value,
) -> impl Iterator<Item = (String, String)> {
    let listed = stated.as_array().into_iter().flatten();
    let listed = listed.filter_map(|one| Some((one["name"].as_str()?, &one["template"])));
    let mapped = stated.as_object().into_iter().flatten().map(|(name, text)| (&**name, text));
    let all = listed.chain(mapped).chain([(DEFAULT_TEMPLATE, stated)]);
    all.filter_map(|(name, text)| Some((name.to_owned(), text.as_str()?.to_owned())))
}

//! A model's chat templates, wherever among its files they are.

use std::collections::BTreeMap;
use std::path::Path;

use super::json::{read_config, read_text};
use crate::checkpoint::MAX_TOKENIZER;
use crate::checkpoint::paths::{has_extension, list};
use crate::error::Result;
use crate::family::Config;

pub(crate) const TEMPLATE_FILE: &str = "chat_template.jinja";
pub(crate) const DEFAULT_TEMPLATE: &str = "default";

/// By their names. As in transformers, files of their own come before the settings.
pub(crate) fn chat_templates(
    folder: Option<&Path>,
    settings: &Config,
) -> Result<BTreeMap<String, String>> {
    let of_processor = folder.map(|folder| read_config(&folder.join("chat_template.json")));
    let of_processor = of_processor.transpose()?.flatten().unwrap_or_default();
    let mut templates = BTreeMap::new();
    for stated in [&of_processor, settings].map(|config| config.get("chat_template")) {
        let listed = stated.as_array().into_iter().flatten();
        let listed = listed.filter_map(|one| Some((one["name"].as_str()?, &one["template"])));
        let mapped = stated.as_object().into_iter().flatten().map(|(name, text)| (&**name, text));
        for (name, text) in listed.chain(mapped).chain([(DEFAULT_TEMPLATE, stated)]) {
            templates.extend(text.as_str().map(|text| (name.to_owned(), text.to_owned())));
        }
    }
    let Some(folder) = folder else { return Ok(templates) };
    if folder.join(TEMPLATE_FILE).exists() {
        let text = read_text(&folder.join(TEMPLATE_FILE), MAX_TOKENIZER)?;
        templates.insert(DEFAULT_TEMPLATE.into(), text);
    }
    let additional = folder.join("additional_chat_templates");
    let files = if additional.is_dir() { list(&additional)? } else { Vec::new() };
    for path in files.iter().filter(|path| has_extension(path, "jinja")) {
        let name = path.file_stem().unwrap_or_default().to_string_lossy();
        if !name.starts_with('.') {
            templates.insert(name.into(), read_text(path, MAX_TOKENIZER)?);
        }
    }
    Ok(templates)
}

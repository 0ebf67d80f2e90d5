//! Parsing a Hugging Face model id, and telling it from a mistyped local path.

use std::path::Path;

use crate::checkpoint::discover::index::stays_inside;
use crate::family::is_model_id;

/// `owner/name[/path][@revision]`. Each part is safe to use in a path.
#[derive(Clone, Copy)]
pub(super) struct ModelId<'a> {
    pub owner: &'a str,
    pub name: &'a str,
    /// A file or a folder of the repository; empty for all of it.
    pub path: &'a str,
    pub revision: &'a str,
}

impl<'a> ModelId<'a> {
    pub fn parse(text: &'a str) -> Option<Self> {
        let (id, revision) = text.split_once('@').unwrap_or((text, "main"));
        let (owner, rest) = id.split_once('/')?;
        let (name, path) = rest.split_once('/').unwrap_or((rest, ""));
        let is_file = name.ends_with(".safetensors") || name.ends_with(".gguf");
        // If `owner/name` is a local folder, the text is a missing path in it, not an id.
        let is_local = !path.is_empty() && Path::new(owner).join(name).is_dir();
        let path = path.trim_end_matches('/');
        let is_id = is_model_id(&format!("{owner}/{name}"))
            && (path.is_empty() || stays_inside(path))
            && stays_inside(revision);
        (is_id && !is_file && !is_local).then_some(Self { owner, name, path, revision })
    }
}

/// Whether a text is the hash of a commit or of a file.
pub(super) fn is_hash(text: &str) -> bool {
    [40, 64].contains(&text.len()) && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

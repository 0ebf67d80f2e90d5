//! The name of a model on the Hub.

use crate::checkpoint::stays_inside;
use crate::family::is_model_id;

/// `owner/name`, or `owner/name@revision`. Each part is safe to use in a path.
#[derive(Clone, Copy)]
pub(super) struct ModelId<'a> {
    pub owner: &'a str,
    pub name: &'a str,
    pub revision: &'a str,
}

impl<'a> ModelId<'a> {
    pub fn parse(text: &'a str) -> Option<Self> {
        let (id, revision) = text.split_once('@').unwrap_or((text, "main"));
        let (owner, name) = id.split_once('/')?;
        let is_file = name.ends_with(".safetensors") || name.ends_with(".gguf");
        let is_id = is_model_id(id) && !is_file && stays_inside(revision);
        is_id.then_some(Self { owner, name, revision })
    }
}

/// Whether a text is the hash of a commit or of a file.
pub(super) fn is_hash(text: &str) -> bool {
    [40, 64].contains(&text.len()) && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

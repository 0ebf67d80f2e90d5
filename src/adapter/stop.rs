//! Finds the EOS token of an adapter's tokenizer: the fine-tune may have been trained to end its
//! answers with another token than the base model's.

use std::path::Path;

use serde::Deserialize;

use crate::checkpoint::discover::json::{read_config, read_json};
use crate::checkpoint::discover::names::{MAX_TOKENIZER, TOKENIZER_FILE, TOKENIZER_SETTINGS_FILE};
use crate::error::Result;
use crate::tokenizer::added_tokens::AddedToken;

#[derive(Deserialize)]
struct AddedTokens {
    #[serde(default)]
    added_tokens: Vec<AddedToken>,
}

/// The id of the token that ends a text, by the tokenizer in a folder.
pub(super) fn stop_token(folder: &Path) -> Result<Option<usize>> {
    let settings = read_config(&folder.join(TOKENIZER_SETTINGS_FILE))?.unwrap_or_default();
    let path = folder.join(TOKENIZER_FILE);
    let Some(text) = settings.special_token("eos").filter(|_| path.is_file()) else {
        return Ok(None);
    };
    let AddedTokens { added_tokens } = read_json(&path, MAX_TOKENIZER)?;
    Ok(added_tokens.iter().find(|token| token.content == text).map(|token| token.id))
}

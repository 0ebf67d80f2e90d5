//! The model card: what an output is made of, how, and under which licence.

mod front_matter;
mod gguf;

use std::path::Path;

use super::Checkpoint;
use super::discover::json::{MAX_CONFIG, read_text};
use super::paths::file_name;
use crate::container::gguf::Value;
use crate::error::Printable;
use crate::family::is_model_id;
use crate::warning::{Warning, warning};
use front_matter::FrontMatter;

pub(crate) const CARD_FILE: &str = "README.md";

const BASE_MODEL: &str = "base_model";
const LICENCE: &str = "license";
const RELATION: &str = "base_model_relation";
const WRITER: &str = concat!("microscale ", env!("CARGO_PKG_VERSION"));
/// The lines around our section, by which the next conversion finds it.
const START: &str = "<!-- microscale -->";
const END: &str = "<!-- /microscale -->";
/// It makes the recipe a block of code, in which no text has a meaning.
const INDENT: &str = "    ";

#[derive(Clone, Debug, Default)]
pub(crate) struct Card {
    front: FrontMatter,
    /// Without our section.
    body: String,
    /// How the weights were made, in a line. Without one, the source's card stays as it is.
    pub recipe: Option<String>,
    /// Whether the source has a card that cannot be rewritten.
    is_opaque: bool,
    /// That of an adapter, if it is not the model's.
    other_licence: Option<String>,
}

impl Card {
    pub fn of(source: &Checkpoint, gguf_keys: Option<&Vec<(String, Value)>>) -> Self {
        let mut card = match gguf_keys {
            Some(keys) => Self::from_gguf(keys),
            None => source.folder().map(Self::in_folder).unwrap_or_default(),
        };
        card.name_base(hub_id(source.path()), !source.adapters.is_empty());
        card.other_licence = source.adapter_folders().find_map(|own| card.licence_beside(own));
        card
    }

    fn in_folder(folder: &Path) -> Self {
        let path = folder.join(CARD_FILE);
        if !path.is_file() {
            return Self::default();
        }
        Self::read(&path).unwrap_or(Self { is_opaque: true, ..Self::default() })
    }

    fn read(path: &Path) -> Option<Self> {
        let text = without_local_base(read_text(path, MAX_CONFIG).ok()?);
        let lines: Vec<_> = text.lines().collect();
        let (front, body) = FrontMatter::split(&lines)?;
        let line = |wanted| body.iter().position(|&line| line == wanted);
        let ours = line(START).zip(line(END)).filter(|(start, end)| start < end);
        let mut body = body.to_vec();
        let mut recipe = None;
        if let Some((start, end)) = ours {
            let mut section = body.drain(start..=end);
            recipe = section.find_map(|line| line.strip_prefix(INDENT)).map(str::to_owned);
        }
        let body = body.join("\n").trim_matches('\n').to_owned();
        Some(Self { front, body, recipe, ..Self::default() })
    }

    /// Whether a card has our section.
    pub fn is_ours(path: &Path) -> bool {
        Self::read(path).is_some_and(|card| card.recipe.is_some())
    }

    /// The licence on the card in a folder, if it states another one.
    fn licence_beside(&self, folder: &Path) -> Option<String> {
        let other = Self::read(&folder.join(CARD_FILE))?;
        let stated = other.front.get(LICENCE);
        (!stated.is_empty() && stated != self.front.get(LICENCE)).then(|| stated.join(", "))
    }

    /// Without the source's `id`, what it says of its own base still holds.
    fn name_base(&mut self, id: Option<String>, is_tuned: bool) {
        let stated = self.front.get(BASE_MODEL);
        let has_base = !stated.is_empty() && stated.into_iter().all(is_model_id);
        match id {
            Some(id) => self.front.set(BASE_MODEL, &id),
            None if has_base && !is_tuned => return,
            None if has_base => {}
            None => self.front.remove(BASE_MODEL),
        }
        let is_of_ours = self.recipe.is_some() && self.front.get(BASE_MODEL).is_empty();
        if is_tuned || !is_of_ours {
            self.front.set(RELATION, if is_tuned { "finetune" } else { "quantized" });
        }
    }

    /// `None` if the source's file is to be copied.
    pub fn to_text(&self) -> Option<String> {
        let recipe = Printable(self.recipe.as_ref().filter(|_| !self.is_opaque)?);
        let mut text = format!(
            "{}\n{START}\n## Quantization\n\nThese weights were written by {WRITER}:\n\n{INDENT}{recipe}\n\n",
            self.front.to_text()
        );
        if self.body.is_empty() {
            return Some(format!("{text}{END}\n"));
        }
        text += "The rest of this card, with any scores in it, is that of the original model.\n";
        Some(format!("{text}{END}\n\n{}\n", self.body))
    }

    pub fn warnings(&self) -> impl Iterator<Item = Warning> {
        let unchanged = (self.is_opaque && self.recipe.is_some()).then(|| {
            warning!(CardUnchanged, "the source's {CARD_FILE} is not UTF-8 with plain metadata, so the output does not say where it comes from")
        });
        let licence = self.other_licence.iter().map(|licence| {
            warning!(LicenseDiffers, "the output keeps the base model's card and licence, but the adapter's is `{licence}`")
        });
        unchanged.into_iter().chain(licence)
    }
}

/// Trainers write the path of a local base model all over a card.
fn without_local_base(text: String) -> String {
    let lines: Vec<_> = text.lines().collect();
    let Some((front, _)) = FrontMatter::split(&lines) else { return text };
    let is_path = |base: &&str| base.len() > 2 && base.contains(['/', '\\']) && !is_model_id(base);
    let paths = front.get(BASE_MODEL).into_iter().filter(is_path);
    paths.fold(text.clone(), |text, path| text.replace(path, "(a local model)"))
}

/// The id of the model that a path within the cache of `huggingface_hub` belongs to.
fn hub_id(path: &Path) -> Option<String> {
    let absolute = std::path::absolute(path).ok()?;
    let snapshots = absolute.ancestors().find(|folder| folder.ends_with("snapshots"))?;
    let id = file_name(snapshots.parent()?).strip_prefix("models--")?.replacen("--", "/", 1);
    is_model_id(&id).then_some(id)
}

//! The output's Hugging Face model card (README.md): the source's card with local paths redacted,
//! plus the base model, the quantization recipe and the licences.

mod front_matter;
mod gguf;

use std::path::Path;

use super::side_files::{LocalPaths, is_local_model};
use crate::checkpoint::discover::json::{MAX_CONFIG, read_bytes};
use crate::checkpoint::discover::names::CARD_FILE;
use crate::checkpoint::discover::paths::file_name;
use crate::checkpoint::write::side_file::SideFile;
use crate::checkpoint::{Checkpoint, Layout};
use crate::container::gguf::Value;
use crate::error::{Printable, Result, ensure};
use crate::family::is_model_id;
use crate::warning::{Warning, warning};
use front_matter::FrontMatter;

const BASE_MODEL: &str = "base_model";
const LICENCE: &str = "license";
const LIBRARY: &str = "library_name";
/// The layouts that the Hub has a tag of the same name for.
const LAYOUT_TAGS: [&str; 7] =
    ["compressed-tensors", "modelopt", "quark", "mlx", "gguf", "torchao", "comfyui"];
/// The tags of files that an output never has.
const OTHER_EXPORTS: [&str; 5] = ["onnx", "transformers.js", "openvino", "coreml", "tflite"];
const RELATION: &str = "base_model_relation";
const WRITER: &str = concat!("microscale ", env!("CARGO_PKG_VERSION"));
/// The lines around our section, by which the next conversion finds it.
const START: &str = "<!-- microscale -->";
const END: &str = "<!-- /microscale -->";
/// The indent that makes the recipe a Markdown code block, in which no text is markup.
const INDENT: &str = "    ";

/// A model card: read from the source, and written to the output's README or GGUF metadata.
#[derive(Clone, Debug, Default)]
pub(crate) struct Card {
    front: FrontMatter,
    /// The Hub id of the source itself, if it is known.
    id: Option<String>,
    /// The Markdown after the front matter, without our section.
    body: String,
    /// How the weights were made, in a line. Without one, the source's card stays as it is.
    pub recipe: Option<String>,
    /// Whether some bytes of the source's card were not UTF-8.
    is_garbled: bool,
    /// A merged adapter's licence, if it differs from the model's.
    other_licence: Option<String>,
}

impl Card {
    /// `base` is the Hub id that the user has given for the source.
    pub fn of(
        source: &Checkpoint,
        gguf_keys: Option<&Vec<(String, Value)>>,
        base: Option<&str>,
    ) -> Result<Self> {
        if let Some(id) = base {
            ensure!(
                is_model_id(id),
                InvalidArgument,
                "the base model `{id}` is no Hugging Face id, such as org/name"
            );
        }
        let mut card = match gguf_keys {
            Some(keys) => Self::from_gguf(keys),
            None => source.folder().and_then(Self::in_folder).unwrap_or_default(),
        };
        card.id = base.map(str::to_owned).or_else(|| hub_id(source.path()));
        card.name_base(card.id.clone(), !source.adapters().is_empty());
        card.other_licence =
            source.adapter_folders().find_map(|folder| card.licence_beside(folder));
        Ok(card)
    }

    /// Makes the library and the tags, by which the Hub offers a model to programs, fit the layout.
    pub fn tag(&mut self, layout: Layout) {
        let ours = LAYOUT_TAGS.iter().copied().find(|&tag| tag == layout.to_string());
        let mut tags = self.front.get("tags");
        tags.retain(|tag| !LAYOUT_TAGS.contains(tag) && !OTHER_EXPORTS.contains(tag));
        let tags: Vec<_> = tags.into_iter().chain(ours).map(str::to_owned).collect();
        if tags != self.front.get("tags") {
            self.front.set("tags", tags);
        }
        let library = self.front.get(LIBRARY);
        if layout == Layout::MLX {
            self.front.set(LIBRARY, "mlx");
        } else if library.iter().any(|library| LAYOUT_TAGS.contains(library))
            && layout != Layout::NATIVE
        {
            self.front.set(LIBRARY, "transformers");
        }
    }

    fn in_folder(folder: &Path) -> Option<Self> {
        let bytes = read_bytes(&folder.join(CARD_FILE), MAX_CONFIG).ok()?;
        let (text, _, is_garbled) = encoding_rs::UTF_8.decode(&bytes);
        let lines: Vec<_> = text.lines().collect();
        let (mut front, body) = FrontMatter::split(&lines);
        let line = |wanted| body.iter().position(|&line| line == wanted);
        let ours = line(START).zip(line(END)).filter(|(start, end)| start < end);
        let mut body = body.to_vec();
        let mut recipe = None;
        if let Some((start, end)) = ours {
            let mut section = body.drain(start..=end);
            recipe = section.find_map(|line| line.strip_prefix(INDENT)).map(str::to_owned);
        }

        // Trainers write the path of a local base model all over a card.
        let mut bases = front.get(BASE_MODEL);
        bases.retain(|base| is_local_model(base) && base.contains(char::is_alphanumeric));
        let paths = LocalPaths::with(&bases);
        if !bases.is_empty() {
            front.remove(BASE_MODEL);
        }
        front.redact(&paths);
        let body = paths.redact(body.join("\n").trim_matches('\n')).into_owned();
        Some(Self { front, body, recipe, is_garbled, ..Self::default() })
    }

    /// Whether the card in a folder has our section.
    fn is_ours(folder: &Path) -> bool {
        Self::in_folder(folder).is_some_and(|card| card.recipe.is_some())
    }

    /// The licence on the card in a folder, if it states another one.
    fn licence_beside(&self, folder: &Path) -> Option<String> {
        let other = Self::in_folder(folder)?;
        let stated = other.front.get(LICENCE);
        (!stated.is_empty() && stated != self.front.get(LICENCE)).then(|| stated.join(", "))
    }

    /// Sets `base_model` and its relation. Without the source's Hub `id`, the base model on the
    /// source's card still holds.
    fn name_base(&mut self, id: Option<String>, is_tuned: bool) {
        let stated = self.front.get(BASE_MODEL);
        let has_base = !stated.is_empty() && stated.into_iter().all(is_model_id);
        match id {
            Some(id) => self.front.set(BASE_MODEL, id),
            None if has_base && !is_tuned => return,
            None if has_base => {}
            None => self.front.remove(BASE_MODEL),
        }
        let is_of_ours = self.recipe.is_some() && self.front.get(BASE_MODEL).is_empty();
        if is_tuned || !is_of_ours {
            self.front.set(RELATION, if is_tuned { "finetune" } else { "quantized" });
        }
    }

    /// The README's text, or `None` if there is nothing to say.
    fn to_text(&self) -> Option<String> {
        let front = self.front.to_text();
        let Some(recipe) = self.recipe.as_deref().map(Printable) else {
            return (!self.body.is_empty()).then(|| format!("{front}\n{}\n", self.body));
        };
        let mut text = format!(
            "{front}\n{START}\n## Quantization\n\nThese weights were written by {WRITER}:\n\n{INDENT}{recipe}\n\n"
        );
        if let Some(licence) = self.other_licence.as_deref().map(Printable) {
            text += &format!(
                "The adapter that was merged has a licence of its own:\n\n{INDENT}{licence}\n\n"
            );
        }
        if self.body.is_empty() {
            return Some(format!("{text}{END}\n"));
        }
        text += "The rest of this card, with any scores in it, is that of the original model.\n";
        Some(format!("{text}{END}\n\n{}\n", self.body))
    }

    /// Adds the card as the README among the files of an output folder.
    pub fn add_to(&self, files: &mut Vec<SideFile>, folder: &Path) {
        let Some(text) = self.to_text() else { return };
        let path = folder.join(CARD_FILE);
        if let Some(copied) = files.iter_mut().find(|file| file.relative == *CARD_FILE) {
            copied.text = Some(text);
        } else if !path.exists() || Self::is_ours(folder) {
            // Where the source has no card, one that a user has put beside an earlier output stays.
            files.push(SideFile { source: path, relative: CARD_FILE.into(), text: Some(text) });
        }
    }

    pub fn warnings(&self) -> impl Iterator<Item = Warning> {
        let garbled = self.is_garbled.then(|| {
            warning!(CardNotUtf8, "the source's {CARD_FILE} is not UTF-8, so some of its characters are replaced by U+FFFD in the output")
        });
        let licence = self.other_licence.iter().map(|licence| {
            warning!(LicenseDiffers, "the output is under the base model's licence, and also under the adapter's, `{licence}`")
        });
        garbled.into_iter().chain(licence)
    }
}

/// The Hub id of the model that a path within `huggingface_hub`'s download cache belongs to.
fn hub_id(path: &Path) -> Option<String> {
    let absolute = std::path::absolute(path).ok()?;
    let snapshots = absolute.ancestors().find(|folder| folder.ends_with("snapshots"))?;
    let id = file_name(snapshots.parent()?).strip_prefix("models--")?.replacen("--", "/", 1);
    is_model_id(&id).then_some(id)
}

//! Merging a PEFT adapter into a checkpoint, whose tensors then read as the fine-tuned model's.

mod merger;
mod pieces;
mod stacks;
mod stop;
pub(super) mod update;
mod vocabulary;

use std::path::{Path, PathBuf};

use super::Checkpoint;
use super::discover::chat_templates::templates_in;
use super::discover::file_kinds::{VOCABULARY_FILES, tokenizer_files};
use super::discover::folder::WeightFiles;
use super::discover::json::read_config;
use super::discover::sentence_model::has_modules;
use super::paths::{file_name, has_extension};
use crate::container::Opener;
use crate::error::{Error, Locate, Result, ensure, error};
use crate::family::Config;
use crate::family::lora::Lora;
use merger::Merger;
use pieces::Pieces;

pub(crate) const ADAPTER_CONFIG_FILE: &str = "adapter_config.json";
const ADAPTER_STEM: &str = "adapter_model";

/// One that has been merged.
#[derive(Clone, Debug)]
pub(crate) struct Adapter {
    pub folder: PathBuf,
    pub weights: PathBuf,
    /// The token that ends a text, if it brings a tokenizer.
    pub stop: Option<usize>,
    has_template: bool,
}

impl Checkpoint {
    /// Merges the LoRA that PEFT has saved in a folder. Nothing is read yet: the weights that it
    /// changes are summed in `f32` whenever they are read, whether or not they are quantized.
    ///
    /// It follows rank and alpha patterns, rsLoRA, `modules_to_save`, embeddings and transposed
    /// layers. A tokenizer or a chat template in the folder takes the place of the model's, and so
    /// do the modules of sentence-transformers.
    ///
    /// ```
    /// use microscale::{Checkpoint, Format, Plan};
    ///
    /// # let folder = tempfile::tempdir().unwrap();
    /// # let out = folder.path().join("out");
    /// let tuned = Checkpoint::open("fixtures/models/llama")?.with_adapter("fixtures/lora/adapter")?;
    /// let name = "model.layers.0.self_attn.q_proj.weight";
    /// let by_peft = Checkpoint::open("fixtures/lora/merged.safetensors")?.array(name)?;
    /// assert!((tuned.array(name)? - by_peft).iter().all(|error| error.abs() < 1e-6));
    /// Plan::quantize(&tuned, &out, Format::MXFP4)?.run()?;
    /// # Ok::<(), microscale::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// If it is another kind of adapter, such as DoRA, does not fit this model, or is merged
    /// already.
    pub fn with_adapter(self, folder: impl AsRef<Path>) -> Result<Self> {
        let folder = folder.as_ref();
        self.merge(folder).in_file(folder)
    }

    fn merge(mut self, folder: &Path) -> Result<Self> {
        let config = folder.join(ADAPTER_CONFIG_FILE);
        for name in tokenizer_files().chain([ADAPTER_CONFIG_FILE]) {
            self.watch.add(&folder.join(name));
        }
        ensure!(
            !self.files.main.iter().any(|file| has_extension(file, "gguf")),
            Unsupported,
            "goes by transformers' names, which a GGUF lacks; merge it into the original model"
        );
        ensure!(
            !self.adapter_folders().any(|merged| is_same_folder(merged, folder)),
            InvalidArgument,
            "is merged already; name an adapter once"
        );
        if !is_same_folder(self.path(), folder) {
            self.check_no_unmerged_adapter()?;
        }
        let settings = read_config(&config)?.ok_or_else(|| missing(ADAPTER_CONFIG_FILE))?;
        let lora = Lora::new(settings).in_file(&config)?;

        let path = &weights_in(folder)?;
        let WeightFiles { tensors, files, watch, .. } =
            WeightFiles::from_file(path, &Opener::default())?;
        self.watch.extend(watch);
        self.files.bytes += files.bytes;

        // A model's own folder may hold the adapter too.
        let extra = &self.files.extra;
        self.tensors.retain(|own| {
            !is_of_adapter(own.path()) || !extra.iter().any(|path| path == own.path())
        });
        if self.is_falsely_tied(&self.roles())? {
            self.config.iter_mut().for_each(Config::untie_head);
        }
        let pieces = Pieces::sort(tensors.into_values()).in_file(path)?;
        Merger::new(&mut self, &lora).apply(pieces).in_file(path)?;
        let stop = stop::stop_token(folder)?;
        let has_template = !templates_in(folder)?.is_empty();
        self.adapters.push(Adapter {
            folder: folder.to_owned(),
            weights: path.clone(),
            stop,
            has_template,
        });
        Ok(self)
    }

    /// Whether it is nothing but an adapter, in its folder.
    pub(crate) fn is_adapter(&self) -> bool {
        self.folder().is_some_and(|folder| folder.join(ADAPTER_CONFIG_FILE).is_file())
            && self.files.main.iter().all(|path| is_of_adapter(path))
    }

    /// Refuses a model with an adapter in its folder. transformers applies that and other engines
    /// do not, and nothing tells whether the weights have it already.
    pub(crate) fn check_no_unmerged_adapter(&self) -> Result<()> {
        let has_one = self.path().join(ADAPTER_CONFIG_FILE).is_file()
            && self.files.extra.iter().any(|path| is_of_adapter(path));
        if !has_one || self.adapter_folders().any(|merged| is_same_folder(merged, self.path())) {
            return Ok(());
        }
        Err(error!(
Unsupported,
"holds an adapter beside the model; give this folder as the adapter too to merge it, or move {ADAPTER_CONFIG_FILE} out if the weights have it already"
)).in_file(self.path())
    }

    /// The folder of the last adapter that has a tokenizer, or else its own.
    pub(crate) fn tokenizer_folder(&self) -> Option<&Path> {
        let has_one =
            |folder: &&Path| VOCABULARY_FILES.iter().any(|own| folder.join(own).is_file());
        self.adapter_folders().rfind(has_one).or(self.folder())
    }

    /// The folder of the last adapter that has a chat template, or else its own.
    pub(crate) fn template_folder(&self) -> Option<&Path> {
        self.adapters.iter().rfind(|own| own.has_template).map(|own| &*own.folder).or(self.folder())
    }

    /// The same for the modules of sentence-transformers.
    pub(crate) fn modules_folder(&self) -> Option<&Path> {
        self.adapter_folders().rfind(|folder| has_modules(folder)).or(self.folder())
    }

    pub(crate) fn adapter_folders(&self) -> impl DoubleEndedIterator<Item = &Path> {
        self.adapters.iter().map(|adapter| &*adapter.folder)
    }
}

pub(super) fn is_of_adapter(path: &Path) -> bool {
    file_name(path).starts_with(ADAPTER_STEM)
}

fn is_same_folder(a: &Path, b: &Path) -> bool {
    a.canonicalize().ok() == b.canonicalize().ok()
}

fn weights_in(folder: &Path) -> Result<PathBuf> {
    let mut paths =
        ["safetensors", "bin"].iter().map(|end| folder.join(ADAPTER_STEM).with_extension(end));
    let found = paths.find(|path| path.symlink_metadata().is_ok());
    found.ok_or_else(|| missing(&format!("{ADAPTER_STEM}.safetensors")))
}

fn missing(file: &str) -> Error {
    error!(
        NotFound,
        "has no {file}, so it is no adapter of PEFT's; merge another kind with its own library"
    )
}

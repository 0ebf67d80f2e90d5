//! Tracking the LoRA (PEFT) adapters merged into a checkpoint, and which folder then supplies the
//! tokenizer and the chat template. The merging itself is in the `adapter` module.

use std::path::{Path, PathBuf};

use super::checkpoint::Checkpoint;
use crate::checkpoint::decode::tensor_info::TensorInfo;
use crate::checkpoint::discover::file_kinds::{VOCABULARY_FILES, tokenizer_files};
use crate::checkpoint::discover::folder::WeightFiles;
use crate::checkpoint::discover::names::{ADAPTER_CONFIG_FILE, is_of_adapter};
use crate::checkpoint::discover::sentence_model::has_modules;
use crate::error::{Locate, Result, ensure, error};
use crate::family::Config;

/// A LoRA adapter that has been merged.
#[derive(Clone, Debug)]
pub(crate) struct Adapter {
    pub folder: PathBuf,
    pub weights: PathBuf,
    /// The stop token's ID, if the adapter brings a tokenizer.
    pub stop: Option<usize>,
    pub has_template: bool,
}

impl Checkpoint {
    /// Prepares this checkpoint as the base model for the adapter in `folder`.
    pub(crate) fn base_for(mut self, folder: &Path) -> Result<Self> {
        ensure!(
            !self.adapter_folders().any(|merged| is_same_folder(merged, folder)),
            InvalidArgument,
            "is merged already; name an adapter once"
        );
        if !is_same_folder(self.path(), folder) {
            self.check_no_unmerged_adapter()?;
        }
        for name in tokenizer_files().chain([ADAPTER_CONFIG_FILE]) {
            self.stamps.add(&folder.join(name));
        }
        // A model's own folder may hold the adapter too.
        let extra = &self.files.extra;
        self.tensors.retain(|tensor| {
            !is_of_adapter(tensor.path()) || !extra.iter().any(|path| path == tensor.path())
        });
        if self.is_falsely_tied(&self.roles())? {
            self.config.iter_mut().for_each(Config::untie_head);
        }
        Ok(self)
    }

    /// Records a merged adapter, and takes the `tensors` and `config` that merging it gave.
    pub(crate) fn adapted(
        mut self,
        adapter: Adapter,
        weights: WeightFiles,
        mut tensors: Vec<TensorInfo>,
        config: Config,
    ) -> Self {
        self.stamps.extend(weights.stamps);
        self.files.bytes += weights.files.bytes;
        self.adapters.push(adapter);
        tensors.sort_unstable_by(|a, b| a.name.cmp(&b.name));
        Self { tensors, config: self.config.and(Some(config)), ..self }
    }

    pub(crate) fn adapters(&self) -> &[Adapter] {
        &self.adapters
    }

    /// Whether the checkpoint is only a PEFT adapter, which must be merged into its base model.
    pub fn is_adapter(&self) -> bool {
        self.folder().is_some_and(|folder| folder.join(ADAPTER_CONFIG_FILE).is_file())
            && self.files.main.iter().all(|path| is_of_adapter(path))
    }

    /// Refuses a model with an unmerged adapter in its folder. transformers applies the adapter and
    /// other engines do not, and nothing tells whether the weights already include it.
    pub(crate) fn check_no_unmerged_adapter(&self) -> Result<()> {
        let has_one = self.path().join(ADAPTER_CONFIG_FILE).is_file()
            && self.files.extra.iter().any(|path| is_of_adapter(path));
        if !has_one || self.adapter_folders().any(|merged| is_same_folder(merged, self.path())) {
            return Ok(());
        }
        Err(error!(
            Unsupported,
            "holds an adapter beside the model; give this folder as the adapter too to merge it, \
             or move {ADAPTER_CONFIG_FILE} out if the weights have it already"
        ))
        .in_file(self.path())
    }

    /// The folder of the last adapter that has a tokenizer, or else the model's.
    pub(crate) fn tokenizer_folder(&self) -> Option<&Path> {
        let has_one =
            |folder: &&Path| VOCABULARY_FILES.iter().any(|name| folder.join(name).is_file());
        self.adapter_folders().rfind(has_one).or(self.folder())
    }

    /// The folder of the last adapter that has a chat template, or else the model's.
    pub(crate) fn template_folder(&self) -> Option<&Path> {
        self.adapters
            .iter()
            .rfind(|adapter| adapter.has_template)
            .map(|adapter| &*adapter.folder)
            .or(self.folder())
    }

    /// The folder of the last adapter that has sentence-transformers modules, or else the model's.
    pub(crate) fn modules_folder(&self) -> Option<&Path> {
        self.adapter_folders().rfind(|folder| has_modules(folder)).or(self.folder())
    }

    /// The folders of the merged adapters, in order.
    pub fn adapter_folders(&self) -> impl DoubleEndedIterator<Item = &Path> {
        self.adapters.iter().map(|adapter| &*adapter.folder)
    }
}

fn is_same_folder(a: &Path, b: &Path) -> bool {
    a.canonicalize().ok() == b.canonicalize().ok()
}

//! Opening a diffusers pipeline as one [`Checkpoint`]. Each tensor name is prefixed with its
//! component's, as in `vae.conv_in.bias`.

use std::path::{Path, PathBuf};

use super::checkpoint::Checkpoint;
use crate::checkpoint::decode::tensor_info::TensorInfo;
use crate::checkpoint::discover::folder::Files;
use crate::checkpoint::discover::json::read_config;
use crate::checkpoint::discover::names::{PIPELINE_FILE, is_of_adapter};
use crate::checkpoint::discover::paths::{file_name, list};
use crate::checkpoint::discover::pipeline::may_be_single_file_copy;
use crate::checkpoint::layout::Layout;
use crate::container::{Mapper, Metadata};
use crate::error::{Locate, Result};
use crate::family::diffusion::is_denoiser;
use crate::family::{CONFIG_FILE, Config, is_low_rank};

/// One model of a pipeline.
#[derive(Clone, Debug)]
pub(crate) struct Component {
    /// The component's folder name. Followed by a dot, it prefixes the component's tensor names.
    pub name: String,
    pub config: Option<Config>,
    pub metadata: Metadata,
    pub files: Files,
    /// Whether the component's tensors are left out of the checkpoint, and its files just copied.
    pub is_copied: bool,
}

impl Component {
    pub fn is_denoiser(&self) -> bool {
        self.config.as_ref().is_some_and(is_denoiser)
    }

    /// A tensor name without the component prefix, if the tensor belongs to this component.
    pub fn local_name<'a>(&self, name: &'a str) -> Option<&'a str> {
        name.strip_prefix(&self.name)?.strip_prefix('.')
    }
}

impl Checkpoint {
    pub(super) fn open_pipeline(
        root: &Path,
        folders: &[PathBuf],
        mapper: Mapper<'_>,
    ) -> Result<Self> {
        let mut pipeline = Self::empty(root);
        pipeline.stamps.add(&root.join(PIPELINE_FILE));
        for folder in folders {
            pipeline.add_component(
                file_name(folder),
                Self::open_model(folder, mapper).in_file(folder)?,
            );
        }
        pipeline.tensors.sort_unstable_by(|a, b| a.name.cmp(&b.name));
        pipeline.activations.tensors.sort_unstable_by(|a, b| a.part.name.cmp(&b.part.name));
        let mut copies = list(root)?;
        copies.retain(|path| may_be_single_file_copy(path) && pipeline.is_repeated_in(path));
        pipeline.files.second_copies = copies;
        pipeline.list_files();
        Ok(pipeline)
    }

    /// Whether a file looks like a single-file copy: it has as many weights as a component, or more
    /// than a denoiser.
    fn is_repeated_in(&self, path: &Path) -> bool {
        let Ok(file) = Self::open_model(path, None) else { return true };
        let weights = |tensor: &TensorInfo| tensor.shape.iter().product::<usize>() as f64;
        let in_file: f64 = file.tensors.iter().map(weights).sum();
        let repeats = |component: &Component| {
            let tensors =
                self.tensors.iter().filter(|info| component.local_name(&info.name).is_some());
            let ratio = in_file / tensors.map(weights).sum::<f64>();
            ratio > 0.99 && (ratio < 1.01 || component.is_denoiser())
        };
        self.components.iter().any(repeats)
            && !file.tensors.iter().any(|tensor| is_low_rank(&tensor.name))
    }

    fn add_component(&mut self, name: String, model: Self) {
        let Self {
            layout,
            tensors,
            config,
            metadata,
            files,
            stamps,
            activations,
            unknown_settings,
            ..
        } = model;
        let named = |tensor: TensorInfo| TensorInfo {
            name: format!("{name}.{}", tensor.name).into(),
            ..tensor
        };
        self.tensors.extend(tensors.into_iter().map(named));
        self.stamps.extend(stamps);
        self.activations.tensors.extend(activations.tensors);
        self.unknown_settings.extend(unknown_settings);
        let component = Component { name, config, metadata, files, is_copied: false };
        if layout != Layout::DENSE && (self.layout == Layout::DENSE || component.is_denoiser()) {
            self.layout = layout;
        }
        self.components.push(component);
    }

    /// Rebuilds the pipeline's file list from its components' files.
    fn list_files(&mut self) {
        let all = || self.components().map(|component| &component.files);
        self.files = Files {
            main: all().flat_map(|files| &files.main).cloned().collect(),
            index: None,
            extra: all().flat_map(|files| &files.extra).cloned().collect(),
            second_copies: self.files.second_copies.clone(),
            bytes: all().map(|files| files.bytes).sum(),
        };
    }

    /// The first component that the pipeline's index names but whose folder or weights are missing.
    pub(crate) fn missing_component(&self) -> Result<Option<String>> {
        if self.components.is_empty() {
            return Ok(None);
        }
        let index = read_config(&self.path.join(PIPELINE_FILE))?.unwrap_or_default();
        let is_missing = |name: &str| {
            let folder = self.path.join(name);
            // Schedulers, tokenizers and processors have no weights, and other config file names.
            let is_model = folder.join(CONFIG_FILE).exists()
                && !name.contains("tokenizer")
                && !name.contains("processor");
            !folder.is_dir()
                || is_model && self.components.iter().all(|component| component.name != name)
        };
        let mut named =
            index.entries().filter(|(name, class)| !name.starts_with('_') && class[1].is_string());
        Ok(named.find(|(name, _)| is_missing(name)).map(|(name, _)| name.to_owned()))
    }

    /// All components, including the ones whose files are only copied.
    pub(crate) fn all_components(&self) -> &[Component] {
        &self.components
    }

    /// The components whose tensors are in the checkpoint.
    pub(crate) fn components(&self) -> impl Iterator<Item = &Component> + Clone {
        self.components.iter().filter(|component| !component.is_copied)
    }

    /// The names of the components whose files are only copied.
    pub(crate) fn copied_components(&self) -> Vec<String> {
        self.components
            .iter()
            .filter(|component| component.is_copied)
            .map(|component| component.name.clone())
            .collect()
    }

    /// The pipeline narrowed to its denoisers and the components with a wanted or LoRA-merged
    /// tensor. `None` if that is all of the components, or none.
    pub(crate) fn select_components(
        &self,
        is_wanted: impl Fn(&TensorInfo) -> bool,
    ) -> Option<Self> {
        let is_adapted = |tensor: &TensorInfo| {
            !self.adapters.is_empty()
                && tensor.parts().iter().any(|stored| is_of_adapter(&stored.file.path))
        };
        let is_needed = |component: &Component| {
            let mut tensors =
                self.tensors.iter().filter(|info| component.local_name(&info.name).is_some());
            component.is_denoiser() || tensors.any(|tensor| is_wanted(tensor) || is_adapted(tensor))
        };
        if self.components().all(is_needed) || !self.components().any(is_needed) {
            return None;
        }
        let mut select_components = self.clone();
        for component in
            select_components.components.iter_mut().filter(|component| !is_needed(component))
        {
            component.is_copied = true;
            select_components.tensors.retain(|tensor| component.local_name(&tensor.name).is_none());
        }
        select_components.list_files();
        Some(select_components)
    }
}

//! The model that is being written, apart from its tensors.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use super::activations::CarriedScales;
use super::gguf;
use super::writable::Activations;
use crate::checkpoint::Checkpoint;
use crate::checkpoint::card::Card;
use crate::checkpoint::discover::sentence_model::sentence_class;
use crate::checkpoint::discover::stem::Stem;
use crate::checkpoint::provenance::Provenance;
use crate::checkpoint::read::pipeline::Component;
use crate::container::{self, Metadata};
use crate::error::{Locate, Result, error};
use crate::family::diffusion::is_of_diffusers;
use crate::family::{CONFIG_FILE, Config, ExpertBlock, Family, Form, View, mlx, modules};
use crate::warning::{Warning, warning};

/// Whose names and forms tensors have.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) enum Naming {
    #[default]
    Transformers,
    Mlx,
    Gguf,
}

#[derive(Clone, Debug)]
pub(crate) struct TextFile {
    pub name: &'static str,
    pub text: String,
}

#[derive(Debug, Default)]
pub(crate) struct Model {
    pub config: Option<Config>,
    pub folder: Option<PathBuf>,
    pub tokenizer_folder: Option<PathBuf>,
    pub template_folder: Option<PathBuf>,
    pub modules_folder: Option<PathBuf>,
    /// The class of sentence-transformers that loads it, if that library saved it.
    pub sentence_class: Option<&'static str>,
    /// What the files of its weights are called.
    pub stem: Stem,
    /// The models of a pipeline, in the order of their tensors, which go by their names.
    pub components: Vec<NamedModel>,
    pub card: Card,
    pub activations: Activations,
    pub scales: CarriedScales,
    /// The weights whose inputs the source keeps from being quantized.
    pub wide_inputs: HashSet<String>,
    pub naming: Naming,
    /// What the source's safetensors headers hold that is not its layout's own.
    pub metadata: Metadata,
    /// All keys of a source that is, and stays, a GGUF.
    pub gguf_keys: Option<Vec<(String, container::gguf::Value)>>,
    /// The form that the experts first had, if their family does not imply it.
    pub first_form: Option<Form>,
    /// What was made of a GGUF's keys beside the config.
    pub files: Vec<TextFile>,
    pub warnings: Vec<Warning>,
}

#[derive(Debug)]
pub(crate) struct NamedModel {
    pub name: String,
    pub model: Model,
}

impl Model {
    /// The model of a checkpoint as it is stored. `views` are its tensors.
    pub fn of(source: &Checkpoint, views: &[View]) -> Result<Self> {
        let is_sanitized = |config: &Config| mlx::is_sanitized(config, views, source.is_from_mlx);
        let mut model = Self {
            config: source.config.clone(),
            folder: source.folder().map(Path::to_owned),
            tokenizer_folder: source.tokenizer_folder().map(Path::to_owned),
            template_folder: source.template_folder().map(Path::to_owned),
            modules_folder: source.modules_folder().map(Path::to_owned),
            sentence_class: source
                .modules_folder()
                .zip(source.config.as_ref())
                .and_then(|(folder, config)| sentence_class(folder, config)),
            stem: Stem::for_output(&source.files.main),
            components: source.components().map(NamedModel::of).collect(),
            metadata: source.metadata.clone(),
            gguf_keys: source.gguf_keys()?,
            wide_inputs: source.activations.wide_inputs.clone(),
            ..Self::default()
        };
        model.card = Card::of(source, model.gguf_keys.as_ref());
        if model.gguf_keys.is_some() {
            model.naming = Naming::Gguf;
        } else if model.config.as_ref().is_some_and(is_sanitized) {
            model.naming = Naming::Mlx;
        } else {
            model.undo_provenance()?;
            model.note_first_form(views);
            let roles: Vec<_> = views.iter().map(|view| view.role).collect();
            if !source.is_from_mlx && source.is_falsely_tied(&roles)? {
                model.config.iter_mut().for_each(Config::untie_head);
            }
        }
        Ok(model)
    }

    pub fn config(&self) -> Result<&Config> {
        self.config
            .as_ref()
            .ok_or_else(|| error!(Unsupported, "it needs a model folder with a {CONFIG_FILE}"))
    }

    /// Gives the model and its tensors the names and forms that transformers loads.
    pub fn restore(&mut self, source: &Checkpoint, views: Vec<View>) -> Result<Vec<View>> {
        let before = format!("{}'s names and forms cannot be undone: ", self.naming.owner());
        self.undo_naming(source, views)
            .map_err(|error| error.between(&before, "; start from the original model"))
            .in_file(source.path())
    }

    /// The same, with errors that tell only their cause.
    pub fn undo_naming(&mut self, source: &Checkpoint, views: Vec<View>) -> Result<Vec<View>> {
        match std::mem::replace(&mut self.naming, Naming::Transformers) {
            Naming::Transformers => Ok(match &self.config {
                Some(config) => modules::as_published(config, views),
                None => views,
            }),
            Naming::Gguf => gguf::restore(source, self, views),
            Naming::Mlx => self.restore_from_mlx(views),
        }
    }

    /// Like [`restore`](Self::restore), and leaves no more than the language model where MLX has
    /// left no more of a multimodal one that transformers could use.
    pub fn restore_loadable(&mut self, source: &Checkpoint, views: Vec<View>) -> Result<Vec<View>> {
        if self.naming != Naming::Mlx || !mlx::has_lost_tower(self.config()?, &views) {
            return self.restore(source, views);
        }
        let views = self.restore(source, views)?;
        let lost = "the model's towers were dropped or rearranged for MLX";
        let config = modules::language_model_config(self.config()?)
            .ok_or_else(|| error!(Unsupported, "{lost}; start from the original model"));
        self.config = Some(config.in_file(source.path())?);
        self.warnings
            .push(warning!(TensorsLeftOut, "{lost}, so the output is its language model alone"));
        Ok(views.into_iter().filter_map(modules::as_language_model).collect())
    }

    fn restore_from_mlx(&mut self, views: Vec<View>) -> Result<Vec<View>> {
        self.undo_provenance()?;
        let views = mlx::restore_names(self.config()?, views)?;
        Ok(modules::as_published(self.config()?, views))
    }

    fn undo_provenance(&mut self) -> Result<()> {
        let provenance = Provenance::take(&mut self.metadata)?;
        self.config = self.config.take().map(|config| provenance.restored(config));
        let parse = |text: &str| Form::parse(text, self.published_form());
        self.first_form = provenance.experts.as_deref().and_then(parse);
        Ok(())
    }

    /// Experts that stand one by one may have been split, and so tell nothing.
    fn note_first_form(&mut self, views: &[View]) {
        let published = self.published_form();
        let blocks = ExpertBlock::among(views, published);
        if self.first_form.is_none() && blocks.iter().all(|block| !block.form.is_one_by_one()) {
            self.first_form =
                blocks.first().map(|block| block.form).filter(|&form| form != published);
        }
    }

    pub fn is_of_diffusers(&self) -> bool {
        !self.components.is_empty() || self.config.as_ref().is_some_and(is_of_diffusers)
    }

    /// Has its configs name this type, where they name any.
    pub fn set_dtype(&mut self, dtype: &str) {
        self.config.iter_mut().for_each(|config| config.set_dtype(dtype));
        self.components.iter_mut().for_each(|component| component.model.set_dtype(dtype));
    }

    pub fn published_form(&self) -> Form {
        self.config.as_ref().map_or(Form::ONE_BY_ONE, |config| Family::of_text(config).experts)
    }
}

impl NamedModel {
    fn of(component: &Component) -> Self {
        let model = Model {
            config: component.config.clone(),
            stem: Stem::for_output(&component.files.main),
            metadata: component.metadata.clone(),
            ..Model::default()
        };
        Self { name: component.name.clone(), model }
    }
}

impl Naming {
    pub fn owner(self) -> &'static str {
        match self {
            Self::Transformers => "transformers",
            Self::Mlx => "mlx-lm",
            Self::Gguf => "GGUF",
        }
    }
}

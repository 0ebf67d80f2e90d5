//! Building the [`Model`] (config and metadata) of a checkpoint, and restoring transformers' tensor
//! names and arrangement from GGUF's or mlx-lm's. Conversion does this before applying a new
//! layout.

use super::checkpoint::Checkpoint;
use super::gguf;
use super::pipeline::Component;
use crate::checkpoint::discover::names::Stem;
use crate::checkpoint::discover::sentence_model::sentence_class;
use crate::checkpoint::layout::provenance::Provenance;
use crate::checkpoint::layout::{Model, NamedModel, Naming};
use crate::error::{Locate, Result, error};
use crate::family::{Config, ExpertBlock, ExpertForm, View, mlx, modules};
use crate::warning::warning;

impl Model {
    /// The model of a checkpoint as it is stored. `views` are its tensors.
    pub fn of(source: &Checkpoint, views: &[View]) -> Result<Self> {
        let is_sanitized = |config: &Config| mlx::is_sanitized(config, views, source.is_from_mlx);
        let mut model = Self {
            config: source.config.clone(),
            sentence_class: source
                .modules_folder()
                .zip(source.config())
                .and_then(|(folder, config)| sentence_class(folder, config)),
            stem: Stem::for_output(&source.files().main),
            components: source.components().map(NamedModel::of).collect(),
            metadata: source.metadata().clone(),
            gguf_keys: source.gguf_keys()?,
            dense_inputs: source.activations().dense_inputs.clone(),
            ..Self::default()
        };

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

    /// Gives the model and its tensors the names and forms that transformers loads.
    pub fn restore(&mut self, source: &Checkpoint, views: Vec<View>) -> Result<Vec<View>> {
        let before =
            format!("{}'s renaming of the tensors cannot be undone: ", self.naming.owner());
        self.undo_naming(source, views)
            .map_err(|error| error.wrap_message(&before, "; start from the original model"))
            .in_file(source.path())
    }

    /// Like [`restore`](Self::restore), but errors give only the cause.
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

    /// Like [`restore`](Self::restore), but keeps only the language model of a multimodal one whose
    /// towers MLX has dropped or rearranged, since transformers could not load them.
    pub fn restore_loadable(&mut self, source: &Checkpoint, views: Vec<View>) -> Result<Vec<View>> {
        if self.naming != Naming::Mlx || !mlx::has_lost_tower(self.config()?, &views) {
            return self.restore(source, views);
        }
        let views = self.restore(source, views)?;
        let lost = "the model's vision or audio towers were dropped or rearranged for MLX";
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
        let parse = |text: &str| ExpertForm::parse(text, self.published_form());
        self.first_form = provenance.experts.as_deref().and_then(parse);
        Ok(())
    }

    /// Records the experts' form if it is not the family's usual one. Per-expert tensors may be the
    /// result of a split, so they say nothing about the original form.
    fn note_first_form(&mut self, views: &[View]) {
        let published = self.published_form();
        let blocks = ExpertBlock::among(views, published);
        if self.first_form.is_none() && blocks.iter().all(|block| !block.form.is_one_by_one()) {
            self.first_form =
                blocks.first().map(|block| block.form).filter(|&form| form != published);
        }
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

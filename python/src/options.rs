//! The keywords of the commands, as the library's builders.

use std::path::PathBuf;

use anyhow::{Result, anyhow};
use microscale::cli::parse_size;
use microscale::model::{Calibration, Evaluation, Text};
use microscale::{Activations, Format, IfExists, Recipe, Target};
use pyo3::prelude::*;

use crate::tensor::Tensor;

#[derive(FromPyObject)]
pub struct TargetOptions {
    pub out: PathBuf,
    layout: Option<String>,
    pub force: bool,
    pub resume: bool,
    shard_size: Option<String>,
}

impl TargetOptions {
    pub fn target(&self) -> Result<Target> {
        let if_exists = if self.force { IfExists::Replace } else { IfExists::Refuse };
        let mut target = Target::new(&self.out).if_exists(if_exists);
        if let Some(text) = &self.shard_size {
            target = target.max_shard_size(size(text)?);
        }
        if let Some(layout) = &self.layout {
            target = target.layout(layout.parse()?);
        }
        Ok(if self.resume { target.resumable() } else { target })
    }
}

#[derive(FromPyObject)]
pub struct RecipeOptions {
    format: Option<String>,
    /// It takes the place of the format.
    file: Option<PathBuf>,
    scale_rule: Option<String>,
    /// Globs, each with a format or with `None` to keep.
    patterns: Vec<(String, Option<String>)>,
    tensors: Vec<(String, Tensor)>,
    target_size: Option<String>,
    dtype: Option<String>,
    dynamic_activations: bool,
    calibration: Option<CalibrationOptions>,
}

impl RecipeOptions {
    pub fn recipe(self, usual: Format) -> Result<Recipe> {
        let mut recipe = match &self.file {
            Some(path) => Recipe::read(path)?,
            None => Recipe::new(self.format.map_or(Ok(usual), |name| name.parse())?),
        };
        if let Some(rule) = &self.scale_rule {
            recipe = recipe.scale_rule(rule.parse()?);
        }
        for (glob, format) in self.patterns {
            recipe = match format {
                Some(format) => recipe.set(glob, format.parse()?),
                None => recipe.keep(glob),
            };
        }
        for (name, Tensor(tensor)) in self.tensors {
            recipe = recipe.tensor(name, tensor);
        }
        if let Some(text) = &self.target_size {
            recipe = recipe.target_size(size(text)?);
        }
        if let Some(dtype) = &self.dtype {
            recipe = recipe.dtype(dtype.parse()?);
        }
        if self.dynamic_activations {
            recipe = recipe.activations(Activations::Dynamic);
        }
        if let Some(options) = &self.calibration {
            recipe = recipe.calibration(options.calibration()?);
        }
        Ok(recipe)
    }
}

#[derive(FromPyObject)]
struct CalibrationOptions {
    text: Option<TextSource>,
    text_only: bool,
    windows: Option<usize>,
    seed: u64,
}

impl CalibrationOptions {
    fn calibration(&self) -> Result<Calibration> {
        let calibration = match &self.text {
            Some(source) if self.text_only => Calibration::only_on(source.text()?),
            Some(source) => Calibration::on(source.text()?).seed(self.seed),
            None => Calibration::self_sampled(self.seed),
        };
        Ok(self.windows.into_iter().fold(calibration, Calibration::windows))
    }
}

#[derive(FromPyObject)]
pub struct EvaluationOptions {
    text: Option<TextSource>,
    windows: usize,
    window_len: usize,
}

impl EvaluationOptions {
    pub fn evaluation(&self) -> Result<Evaluation> {
        let text = self.text.as_ref().map(TextSource::text).transpose()?;
        let evaluation = text.map_or_else(Evaluation::self_sampled, Evaluation::new);
        Ok(evaluation.windows(self.windows).window_len(self.window_len))
    }
}

#[derive(FromPyObject)]
enum TextSource {
    File(PathBuf),
    Documents(Vec<String>),
}

impl TextSource {
    fn text(&self) -> Result<Text> {
        match self {
            Self::File(path) => Ok(Text::read(path)?),
            Self::Documents(documents) => Ok(Text::new(&documents.join("\n\n"))),
        }
    }
}

fn size(text: &str) -> Result<u64> {
    parse_size(text).map_err(|expected| anyhow!("{expected}, not `{text}`"))
}

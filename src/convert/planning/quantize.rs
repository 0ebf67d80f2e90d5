//! `Plan::quantize`: picks the default layout and applies a recipe, with its target size and
//! calibration if it has them.

use std::ops::ControlFlow;

use super::draft::Draft;
use super::prequantized::Prequantized;
use super::selection::select;
use super::warnings::{check_adapters, recipe_warnings};
use crate::checkpoint::layout::{Container, Writable};
use crate::checkpoint::{Activations, Checkpoint, Layout, Target};
use crate::convert::Recipe;
use crate::convert::budget::Budget;
use crate::convert::plan::Plan;
use crate::convert::recipe::patterns::Globs;
use crate::error::{Locate, Result};
#[cfg(feature = "model")]
use crate::model::Calibrator;
use crate::progress::{Monitor, Progress};
use crate::tensor::Format;

impl<'a> Plan<'a> {
    /// Plans to quantize `source`; if that is quantized already, from its decoded values.
    ///
    /// Unless the target names a layout, it is GGUF for a `.gguf` file, gpt-oss for that model
    /// type, torchao for diffusers, comfyui from a file in it to another, and compressed-tensors
    /// for any other model folder. If that does not hold the formats, it is native.
    ///
    /// In a diffusers pipeline, the denoisers and any component that a pattern matches are
    /// quantized, and the other components are copied.
    ///
    /// ```
    /// use microscale::{Checkpoint, Format, Plan, Recipe};
    ///
    /// # let folder = tempfile::tempdir().unwrap();
    /// # let out = folder.path().join("out");
    /// let source = Checkpoint::open("fixtures/models/llama")?;
    /// let recipe = Recipe::new(Format::MXFP4).set("*.down_proj", Format::MXFP8_E4M3);
    /// let report = Plan::quantize(&source, &out, recipe)?.run()?;
    /// assert!(report.error.unwrap().snr_db() > 18.0);
    ///
    /// let down = Checkpoint::open(&out)?.tensor("model.layers.0.mlp.down_proj.weight")?;
    /// assert_eq!(down.format(), Format::MXFP8_E4M3);
    /// # Ok::<(), microscale::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// If the layout cannot hold the model or a format, if a pattern matches nothing, if nothing
    /// is left to quantize, if no mix fits the target size, or if the target exists or overlaps the
    /// source.
    pub fn quantize(
        source: &'a Checkpoint,
        target: impl Into<Target>,
        recipe: impl Into<Recipe>,
    ) -> Result<Self> {
        plan(source, target.into(), &recipe.into(), &Monitor::silent())
    }

    /// Like [`quantize`](Self::quantize), with an observer that is told the [`Progress`] and can
    /// cancel. Planning takes time for a [target size](Recipe::target_size), which reads the
    /// weights, and runs the model if the recipe calibrates.
    ///
    /// # Errors
    ///
    /// As [`quantize`](Self::quantize), or if it is cancelled.
    pub fn quantize_with(
        source: &'a Checkpoint,
        target: impl Into<Target>,
        recipe: impl Into<Recipe>,
        observer: impl FnMut(Progress) -> ControlFlow<()> + Send,
    ) -> Result<Self> {
        plan(source, target.into(), &recipe.into(), &Monitor::new(observer))
    }
}

fn plan<'a>(
    source: &'a Checkpoint,
    target: Target,
    recipe: &Recipe,
    monitor: &Monitor<'_>,
) -> Result<Plan<'a>> {
    let globs = Globs::new(&recipe.patterns)?;
    if let Some(select_components) =
        source.select_components(|tensor| globs.matches(tensor.name()).next().is_some())
    {
        return plan(&select_components, target, recipe, monitor).map(Plan::into_owned);
    }
    let mut plan = Draft::for_recipe(source, target.clone(), recipe)?.follow(recipe)?;
    plan.output.check_destination()?;
    #[cfg(feature = "model")]
    let mut calibrator = calibrator_for(source, recipe)?;
    if let Some(size) = recipe.target_size {
        let measure = || {
            #[cfg(feature = "model")]
            if let Some(calibrator) = &mut calibrator {
                return calibrator.sensitivities(source, monitor);
            }
            Ok(None)
        };
        let fitted = Budget::new(source, plan, target, recipe, size)?.spend(measure, monitor);
        plan = fitted.in_file(source.path())?;
        plan.output.check_destination()?;
    }
    #[cfg(feature = "model")]
    if let Some(calibrator) = calibrator {
        plan.prepare_calibration(calibrator)?;
    }
    Ok(plan)
}

#[cfg(feature = "model")]
fn calibrator_for(source: &Checkpoint, recipe: &Recipe) -> Result<Option<Calibrator>> {
    recipe
        .calibration
        .as_ref()
        .map(|options| Calibrator::new(options, recipe.is_mix, source))
        .transpose()
}

impl<'a> Draft<'a> {
    pub(in crate::convert) fn for_recipe(
        source: &'a Checkpoint,
        target: Target,
        recipe: &Recipe,
    ) -> Result<Self> {
        let layout = target.layout.unwrap_or_else(|| default_layout(source, &target, recipe));
        for format in recipe.formats() {
            layout.check_format(format)?;
            recipe.method(format).quantizer().encoder(|| 1.0)?;
        }
        layout.check_activations(recipe.activations)?;
        let mut draft = Self::new(source, target, layout, None)?;
        draft.model.activations = recipe.activations;
        draft.measures_inputs = recipe.calibrates() && recipe.activations == Activations::Dynamic;
        if let Some(dtype) = recipe.dtype {
            draft.recast_floats(dtype);
        }
        Ok(draft)
    }

    /// [Lays out](Self::lay_out) what the recipe's format and patterns ask for.
    pub(in crate::convert) fn follow(mut self, recipe: &Recipe) -> Result<Plan<'a>> {
        let merged = if self.source.adapters().is_empty() { "" } else { "with a LoRA merged, " };
        self.card.recipe = Some(format!("{merged}{}", recipe.to_line()));
        self.given = Prequantized::of(recipe, self.source)?;
        let choices = select(recipe, &self).in_file(self.source.path())?;
        check_adapters(self.source, &choices)?;
        self.warnings.extend(self.given.rounding_warning(self.source, &choices));
        self.warnings.extend(recipe_warnings(self.source, &self.stored, &choices));
        Ok(Plan { recipe: Some(recipe.clone()), ..self.lay_out(choices)? })
    }
}

fn default_layout(source: &Checkpoint, target: &Target, recipe: &Recipe) -> Layout {
    let usual = usual_layout(source, target);
    let fits = target.is_gguf() || recipe.formats().all(|format| usual.can_write(format));
    if fits { usual } else { Layout::NATIVE }
}

fn usual_layout(source: &Checkpoint, target: &Target) -> Layout {
    if target.is_gguf() {
        return Layout::GGUF;
    }
    if target.is_file() {
        let is_one_file = |layout: &dyn Writable| layout.container() == Container::File;
        let stays = source.layout().writable().is_ok_and(is_one_file);
        return if stays { source.layout() } else { Layout::NATIVE };
    }
    let of_denoiser =
        || source.components().find(|component| component.is_denoiser())?.config.as_ref();
    source.config().or_else(of_denoiser).map_or(Layout::NATIVE, Layout::usual_for)
}

impl Target {
    /// The format that the command line takes unless it is given one: NVFP4 for diffusers and
    /// ComfyUI, and MXFP4 for all others.
    pub fn usual_format(&self, source: &Checkpoint) -> Format {
        let layout = self.layout.unwrap_or_else(|| usual_layout(source, self));
        layout.writable().map_or(Format::MXFP4, Writable::usual_format)
    }
}

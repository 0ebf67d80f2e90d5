//! `Plan::quantize`: picks the default layout and applies a recipe, with its target size and
//! calibration if it has them.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::ops::ControlFlow;

use super::draft::Draft;
use super::prequantized::Prequantized;
use super::selection::{Choice, select};
use super::warnings::{check_adapters, recipe_warnings, widening_warning};
use crate::block::ScaleRule;
use crate::checkpoint::layout::{Container, Writable};
use crate::checkpoint::{Activations, Checkpoint, Layout, Target};
use crate::convert::budget::Budget;
use crate::convert::plan::Plan;
use crate::convert::recipe::SizeLimit;
use crate::convert::recipe::patterns::Globs;
use crate::convert::{Gpu, Recipe};
use crate::encoding::Encoding;
use crate::error::{Locate, Result, ensure};
use crate::family::{Family, SplitExperts, View};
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

    /// Like [`quantize_with`](Self::quantize_with), for several outputs, each of at most so many
    /// [bits](Recipe::bits) a weight. The weights are surveyed once, and a calibration samples its
    /// text and measures sensitivities once.
    ///
    /// # Errors
    ///
    /// As [`quantize_with`](Self::quantize_with), or if the targets differ in their layout.
    pub fn quantize_to_bits(
        source: &'a Checkpoint,
        targets: impl IntoIterator<Item = (Target, f64)>,
        recipe: impl Into<Recipe>,
        observer: impl FnMut(Progress) -> ControlFlow<()> + Send,
    ) -> Result<Vec<Self>> {
        let (targets, limits): (Vec<_>, Vec<_>) =
            targets.into_iter().map(|(target, bits)| (target, SizeLimit::Bits(bits))).unzip();
        let recipe = Recipe { limits, is_mix: true, ..recipe.into() };
        plans(source, &targets, &recipe, &Monitor::new(observer))
    }
}

fn plan<'a>(
    source: &'a Checkpoint,
    target: Target,
    recipe: &Recipe,
    monitor: &Monitor<'_>,
) -> Result<Plan<'a>> {
    Ok(plans(source, &[target], recipe, monitor)?.remove(0))
}

/// A plan for each target, under the recipe's size limit of the same index if it has any.
fn plans<'a>(
    source: &'a Checkpoint,
    targets: &[Target],
    recipe: &Recipe,
    monitor: &Monitor<'_>,
) -> Result<Vec<Plan<'a>>> {
    let globs = Globs::new(&recipe.patterns)?;
    if let Some(selected) =
        source.select_components(|tensor| globs.matches(tensor.name()).next().is_some())
    {
        return Ok(plans(&selected, targets, recipe, monitor)?
            .into_iter()
            .map(Plan::into_owned)
            .collect());
    }
    let Some(first) = targets.first() else { return Ok(Vec::new()) };
    let recipe = &recipe.for_output(source, first)?;
    #[cfg(feature = "model")]
    let mut calibrator = recipe.calibrator(source)?;
    #[cfg(feature = "model")]
    let recipe =
        &Recipe { reached: calibrator.as_ref().map(Calibrator::projections), ..recipe.clone() };
    let mut plans = Vec::new();
    for target in targets {
        plans.push(Draft::for_recipe(source, target.clone(), recipe)?.follow(recipe)?);
        plans[plans.len() - 1].output.check_destination()?;
    }
    let is_alike = plans.iter().all(|plan| plan.summary.layout == plans[0].summary.layout);
    ensure!(is_alike, InvalidArgument, "outputs of several sizes must have one layout");

    if !recipe.limits.is_empty() {
        #[cfg(feature = "model")]
        let kept = plans[0].kept_sensitivities();
        let measure = || {
            #[cfg(feature = "model")]
            if let Some(calibrator) = &mut calibrator {
                return kept
                    .map_or_else(|| calibrator.sensitivities(monitor), |kept| Ok(Some(kept)));
            }
            Ok(None)
        };
        let mut budget = Budget::new(source, plans.remove(0), first, recipe)?;
        // Some GPUs round the inputs of MXFP4 layers, so only a size that needs them gets any.
        let narrower = &Recipe { format: Format::MXFP4.into(), ..recipe.clone() };
        if recipe.is_default && budget.layout == Layout::COMPRESSED_TENSORS && !budget.fits(targets)
        {
            let baseline = Draft::for_recipe(source, first.clone(), narrower)?.follow(narrower)?;
            budget = Budget::new(source, baseline, first, narrower)?;
        }
        plans = budget.spend(targets, measure, monitor).in_file(source.path())?;
        plans.iter().try_for_each(|plan| plan.output.check_destination())?;
    }
    #[cfg(feature = "model")]
    for plan in &mut plans {
        match &calibrator {
            Some(calibrator) => plan.prepare_calibration(calibrator.clone()),
            None => plan.suggest_calibration(recipe),
        }
    }
    Ok(plans)
}

impl Recipe {
    /// The recipe with the defaults of an output filled in: its format, and the size of its engine's
    /// usual 4-bit file. A mix chooses the formats of the embedding and the head itself.
    pub(crate) fn for_output(&self, source: &Checkpoint, target: &Target) -> Result<Self> {
        let mut recipe = self.clone();
        let layout = target.layout.unwrap_or_else(|| self.usual_layout(source, target));
        if let Some(gpu) = self.gpu {
            recipe.suit(gpu, source, layout)?;
        } else if self.is_default {
            let writable = layout.writable()?;
            recipe.format = writable.usual_format().into();
            if layout == Layout::COMPRESSED_TENSORS {
                recipe.fall_back_to_mxfp4(source);
            }
            if writable.usual_bits().is_some() && self.limits.is_empty() && self.tensors.is_empty()
            {
                (recipe.limits, recipe.is_mix) = (vec![SizeLimit::Usual], true);
            }
        }
        recipe.quantizes_vocabulary &= recipe.limits.is_empty();
        Ok(recipe)
    }

    /// Takes MXFP4 in place of the default NVFP4, where options or transformers rule that out.
    fn fall_back_to_mxfp4(&mut self, source: &Checkpoint) {
        let loader = source.config().and_then(|config| Family::of_text(config).transformers);
        let joins_experts = source.roles().iter().any(|role| role.is_expert())
            && loader.is_none_or(|loader| loader.split_experts == SplitExperts::Joined);
        let needs_one_format = joins_experts && loader.is_some_and(|loader| loader.must_dequantize);
        let lacks_scales = self.activations == Activations::Dynamic && !self.calibrates();
        if needs_one_format
            || lacks_scales
            || self.scale_rule.is_some_and(|rule| rule != ScaleRule::Mse)
        {
            self.format = Format::MXFP4.into();
        } else if joins_experts {
            self.expert_format = Some(Format::MXFP4.into());
        }
    }

    fn usual_layout(&self, source: &Checkpoint, target: &Target) -> Layout {
        let usual = usual_layout(source, target);
        // SGLang runs MXFP4 on AMD's GPUs in no other.
        if usual == Layout::COMPRESSED_TENSORS && self.gpu == Some(Gpu::Mi355) {
            Layout::QUARK
        } else {
            usual
        }
    }

    #[cfg(feature = "model")]
    pub(crate) fn calibrator(&self, source: &Checkpoint) -> Result<Option<Calibrator>> {
        let calibration = self.calibration.as_ref();
        calibration.map(|options| Calibrator::new(options, self.is_mix, source)).transpose()
    }
}

impl<'a> Draft<'a> {
    pub(in crate::convert) fn for_recipe(
        source: &'a Checkpoint,
        target: Target,
        recipe: &Recipe,
    ) -> Result<Self> {
        let layout = target.layout.unwrap_or_else(|| default_layout(source, &target, recipe));
        for format in recipe.formats() {
            ensure!(
                !format.is_ggml() || target.is_gguf(),
                Unsupported,
                "only a GGUF holds {format}; end the output's name in .gguf"
            );
            layout.check_format(format)?;
            recipe.method(format).encoder(|| 1.0)?;
        }
        layout.check_activations(recipe.activations, recipe.kv_cache.unwrap_or_default())?;
        let mut draft = Self::new(source, target, layout, None)?;
        draft.model.activations = recipe.activations;
        (draft.gpu, draft.gpu_flags) = (recipe.gpu, recipe.gpu_flags.clone());
        draft.measures_inputs = recipe.calibrates() && recipe.activations == Activations::Dynamic;
        if let Some(dtype) = recipe.dtype {
            draft.recast_floats(dtype);
        }
        Ok(draft)
    }

    /// [Lays out](Self::lay_out) what the recipe's format and patterns ask for.
    pub(in crate::convert) fn follow(mut self, recipe: &Recipe) -> Result<Plan<'a>> {
        self.given = Prequantized::of(recipe, self.source)?;
        self.leave_room_for_cache_scales(recipe).in_file(self.source.path())?;
        let choices = select(recipe, &self).in_file(self.source.path())?;
        check_adapters(self.source, &choices)?;
        let merged = if self.source.adapters().is_empty() { "" } else { "with a LoRA merged, " };
        self.card.recipe = Some(format!(
            "{merged}{}",
            recipe.to_line(&shares(self.source, &self.stored, &choices))
        ));
        self.warnings.extend(self.given.rounding_warning(self.source, &choices));
        self.warnings.extend(widening_warning(recipe, &self.stored, &choices));
        self.warnings.extend(recipe_warnings(self.source, &self.stored, &choices));
        let mut plan = Plan { recipe: Some(recipe.clone()), ..self.lay_out(choices)? };
        if let Some(matrix) = &recipe.importance_matrix {
            plan.summary.warn(matrix.check(&plan)?);
        }
        Ok(plan)
    }
}

/// Each encoding's share of the quantized weights, the largest first.
fn shares(source: &Checkpoint, views: &[View], choices: &[Choice]) -> Vec<(Encoding, f64)> {
    let mut weights = HashMap::<_, usize>::new();
    for (view, choice) in views.iter().zip(choices) {
        let encoding = match choice {
            Choice::Quantize { method, .. } => Some(method.encoding),
            Choice::CarryOver | Choice::KeepFp8(_) => source.fp8_format_of(view).map(Encoding::Fp8),
            _ => None,
        };
        encoding.inspect(|&encoding| *weights.entry(encoding).or_default() += view.len());
    }
    let all = weights.values().sum::<usize>() as f64;
    let mut weights = Vec::from_iter(weights);
    weights.sort_by_key(|&(encoding, weights)| (Reverse(weights), encoding.to_string()));
    weights.into_iter().map(|(encoding, weights)| (encoding, weights as f64 / all)).collect()
}

fn default_layout(source: &Checkpoint, target: &Target, recipe: &Recipe) -> Layout {
    let usual = recipe.usual_layout(source, target);
    let fits = target.is_gguf()
        || recipe.gpu.is_some()
        || recipe.formats().all(|format| usual.can_write(format));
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
    /// The format of [`Recipe::default`]: NVFP4 for compressed-tensors, ModelOpt, diffusers and
    /// ComfyUI, and MXFP4 for all others.
    pub fn usual_format(&self, source: &Checkpoint) -> Format {
        let layout = self.layout.unwrap_or_else(|| usual_layout(source, self));
        layout.writable().map_or(Format::MXFP4, Writable::usual_format)
    }
}

//! Deciding everything about a conversion before a byte is written.

use std::collections::HashMap;

use super::report::{Report, TensorReport};
use super::selection::{Choice, select};
use super::{DenseType, Recipe};
use crate::block::TensorFactor;
use crate::checkpoint::{
    Checkpoint, Content, FactorRole, Item, Layout, Model, Origin, Output, Target, TensorInfo,
    Writable, file_name, has_extension,
};
use crate::error::{Locate, Result, ensure, error};
use crate::family::{Role, fused_name, roles};

/// A conversion that has been checked and laid out, but not yet run.
///
/// Running it takes little memory whatever the model's size, uses the current rayon pool, and
/// gives the same bytes for any number of threads. The source is never changed.
#[derive(Debug)]
#[must_use = "nothing is written until it is run"]
pub struct Plan<'a> {
    pub(super) source: &'a Checkpoint,
    /// Has one item for each of the source's tensors, in their order.
    pub(super) output: Output,
    pub(super) purpose: Purpose,
    pub(super) report: Report,
    #[cfg(feature = "model")]
    pub(super) calibrator: Option<crate::model::Calibrator>,
}

#[derive(Debug)]
pub(super) enum Purpose {
    Quantize(Recipe),
    Dequantize,
    Relayout,
}

impl<'a> Plan<'a> {
    /// Plans to quantize `source`; if that is quantized already, from its decoded values.
    ///
    /// Unless the target names a layout, it is GGUF for a `.gguf` file, gpt-oss for that model
    /// type, compressed-tensors for another model folder if it holds the formats, and else native.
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
    /// is left to quantize, or if the target exists or overlaps the source.
    pub fn quantize(
        source: &'a Checkpoint,
        target: impl Into<Target>,
        recipe: impl Into<Recipe>,
    ) -> Result<Self> {
        let (target, recipe) = (target.into(), recipe.into());
        let layout = target.layout.unwrap_or_else(|| default_layout(source, &target, &recipe));
        for format in recipe.formats() {
            layout.check_format(format)?;
            recipe.quantizer(format).encoder(|| 1.0)?;
        }
        let model = Model { activations: recipe.activations, ..model_of(source) };
        let mut items = dense_items(source, DenseType::of(source))?;
        layout.check_model(&target, &model, &items).in_file(source.path())?;
        let choices = select(&recipe, layout.writable()?, &model, source.tensors(), &items)
            .in_file(source.path())?;
        for (item, choice) in items.iter_mut().zip(&choices) {
            if let Choice::Quantize { format, axis } = *choice {
                item.content = Content::blocks(format, axis);
            }
        }
        let mut plan =
            Self::new(source, &target, layout, model, items, Purpose::Quantize(recipe.clone()))?;
        let mut kept_experts = 0;
        for ((tensor, item), choice) in
            plan.report.tensors.iter_mut().zip(&plan.output.items).zip(choices)
        {
            tensor.scale_rule = item.format().and_then(|format| recipe.rule_for(format));
            if let Choice::Keep(reason) = choice {
                kept_experts += usize::from(matches!(item.role, Role::Experts(_)));
                tensor.kept = Some(reason);
            }
        }
        if kept_experts > 0 {
            plan.warn(format!(
                "{kept_experts} tensors of fused experts, usually most of such a model, were NOT quantized; see the reasons"
            ));
        }
        if source.tensors().iter().any(|tensor| tensor.plain().is_none()) {
            plan.warn("the source is already quantized; quantizing twice loses more than starting from the original");
        }
        #[cfg(feature = "model")]
        if let Some(calibration) = &recipe.calibration {
            plan.prepare_calibration(calibration)?;
        }
        Ok(plan)
    }

    /// Plans to decode every quantized tensor to `dtype`, or else to the config's type, or bf16.
    /// Other tensors stay as they are; the quantization config and activation scales are dropped.
    ///
    /// ```
    /// use microscale::{Checkpoint, DenseType, Layout, Plan};
    ///
    /// # let folder = tempfile::tempdir().unwrap();
    /// # let out = folder.path().join("out");
    /// let source = Checkpoint::open("fixtures/layouts/gpt-oss/model")?;
    /// Plan::dequantize(&source, &out, Some(DenseType::F32))?.run()?;
    /// assert_eq!(Checkpoint::open(&out)?.layout(), Layout::DENSE);
    /// # Ok::<(), microscale::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// If a tensor's scheme is not decoded, or if the target exists or overlaps the source.
    pub fn dequantize(
        source: &'a Checkpoint,
        target: impl Into<Target>,
        dtype: Option<DenseType>,
    ) -> Result<Self> {
        let (target, dtype) = (target.into(), dtype.unwrap_or(DenseType::of(source)));
        let layout =
            target.layout.unwrap_or(if target.is_gguf() { Layout::GGUF } else { Layout::DENSE });
        let is_dense = layout.writable().is_ok_and(Writable::holds_dense_models);
        ensure!(is_dense, InvalidArgument, "layout {layout} is for quantized tensors");
        let mut config = source.config.clone();
        if source.tensors().iter().any(|tensor| tensor.plain().is_none()) {
            config.iter_mut().for_each(|config| config.set_dtype(dtype.config_name()));
        }
        let model = Model { config: config.as_ref(), ..model_of(source) };
        let items = dense_items(source, dtype)?;
        layout.check_model(&target, &model, &items).in_file(source.path())?;
        let mut plan = Self::new(source, &target, layout, model, items, Purpose::Dequantize)?;
        if source.tensors().iter().all(|tensor| tensor.plain().is_some()) {
            plan.warn("the source has no quantized tensors, so nothing is decoded");
        }
        Ok(plan)
    }

    /// Plans to write the same codes and scales in the target's layout, without requantizing.
    ///
    /// ```
    /// use microscale::{Checkpoint, Layout, Plan, Target};
    ///
    /// # let folder = tempfile::tempdir().unwrap();
    /// # let out = folder.path().join("out");
    /// let source = Checkpoint::open("fixtures/layouts/ct-mxfp4/model")?;
    /// Plan::relayout(&source, Target::new(&out).layout(Layout::MLX))?.run()?;
    ///
    /// let name = "model.layers.0.mlp.up_proj.weight";
    /// assert_eq!(Checkpoint::open(&out)?.tensor(name)?, source.tensor(name)?);
    /// # Ok::<(), microscale::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// If the target has no layout, if that cannot hold every tensor without loss, or if the
    /// target exists or overlaps the source.
    pub fn relayout(source: &'a Checkpoint, target: impl Into<Target>) -> Result<Self> {
        let target = target.into();
        let layout = target.layout.or(target.is_gguf().then_some(Layout::GGUF));
        let layout = layout.ok_or_else(|| error!(InvalidArgument, "the target needs a layout"))?;
        let (model, mut items) = (model_of(source), dense_items(source, DenseType::of(source))?);
        layout.check_model(&target, &model, &items).in_file(source.path())?;
        for (item, tensor) in
            items.iter_mut().zip(source.tensors()).filter(|(_, tensor)| tensor.plain().is_none())
        {
            item.content = tensor.blame(carried_over(tensor, item, layout, &model))?;
        }
        let is_useful = layout.writable()?.holds_dense_models() && target.is_gguf()
            || items.iter().any(|item| item.format().is_some());
        ensure!(
            is_useful,
            InvalidArgument,
            "{} has no MX tensors to convert; quantize it",
            source.path().display()
        );
        let mut plan = Self::new(source, &target, layout, model, items, Purpose::Relayout)?;
        plan.warn_of_changed_meaning()?;
        Ok(plan)
    }

    /// The same codes and scales may still not mean quite the same in another layout.
    fn warn_of_changed_meaning(&mut self) -> Result<()> {
        let (mut fused, mut is_split, mut is_inverted) = (HashMap::new(), false, false);
        for (index, tensor) in self.source.tensors().iter().enumerate() {
            let factors = tensor
                .blocks()
                .map(|blocks| blocks.factors(tensor.geometry(), 0..1))
                .transpose()?;
            let roles =
                factors.as_deref().map(FactorRole::fitting).zip(self.output.factor_role(index));
            is_inverted |= roles.is_some_and(|(own, stored)| own != stored);
            if let Some(group) = fused_name(&tensor.name) {
                let own = (tensor.format(), factors);
                is_split |= *fused.entry(group).or_insert_with(|| own.clone()) != own;
            }
        }
        if is_inverted {
            self.warn("this layout stores the reciprocal of nvfp4's factor, which can move values by 2^-23");
        }
        if is_split && self.report.layout.writable()?.fuses_layers() {
            self.warn("layers that vLLM fuses differ in format or factor, so it would misread them; `quantize` avoids that");
        }
        Ok(())
    }

    fn new(
        source: &'a Checkpoint,
        target: &Target,
        layout: Layout,
        model: Model<'_>,
        items: Vec<Item>,
        purpose: Purpose,
    ) -> Result<Self> {
        let (side_files, files) = (source.side_files()?, &source.files);
        let side_paths = side_files
            .copied
            .iter()
            .chain(&side_files.skipped)
            .map(|path| source.path().join(path));
        let paths = [source.path().to_owned()]
            .into_iter()
            .chain(files.main.iter().chain(&files.extra).cloned());
        let paths = paths.chain(side_paths).collect();
        let origin = Origin { model, metadata: source.metadata.clone(), side_files, paths };
        let output = Output::new(target, layout, items, &origin).in_file(source.path())?;
        let tensor = |(index, item): (usize, &Item)| TensorReport {
            name: item.name.clone(),
            shape: item.shape.clone(),
            format: item.format(),
            scale_rule: None,
            bytes: output.stored_bytes(index),
            kept: None,
            error: None,
        };
        let tensors = output.items.iter().enumerate().map(tensor).collect();
        let mut report = Report::new(source, target, layout, output.weight_bytes(), tensors)?;
        report.warnings.clone_from(&output.warnings);
        if source.is_gguf() {
            report.warnings.push(
                "the output keeps GGUF's tensor names and row order, and has no config".into(),
            );
        }
        let left_out = origin
            .side_files
            .copied
            .iter()
            .filter(|path| target.is_file() && has_extension(path, "safetensors"));
        report.warnings.extend(
            left_out.map(|path| format!("`{}` is left out of a one-file output", path.display())),
        );
        report.skipped_files =
            origin.side_files.skipped.iter().map(|path| path.display().to_string()).collect();
        Ok(Self {
            source,
            output,
            purpose,
            report,
            #[cfg(feature = "model")]
            calibrator: None,
        })
    }

    pub(super) fn warn(&mut self, warning: impl Into<String>) {
        self.report.warnings.push(warning.into());
    }

    /// What running it will write. Errors are not yet measured.
    pub fn report(&self) -> &Report {
        &self.report
    }
}

fn model_of(source: &Checkpoint) -> Model<'_> {
    Model { config: source.config.as_ref(), folder: source.folder(), ..Model::default() }
}

fn default_layout(source: &Checkpoint, target: &Target, recipe: &Recipe) -> Layout {
    if target.is_gguf() {
        return Layout::GGUF;
    }
    let usual = source.config.as_ref().map_or(Layout::NATIVE, Layout::usual_for);
    let fits = !target.is_file() && recipe.formats().all(|format| usual.can_write(format));
    if fits { usual } else { Layout::NATIVE }
}

/// The source's tensors as plain ones, with those that are quantized decoded to `dtype`.
fn dense_items(source: &Checkpoint, dtype: DenseType) -> Result<Vec<Item>> {
    let item = |(tensor, role): (&TensorInfo, Role)| {
        tensor.check_decodable()?;
        let content = Content::Plain(tensor.dtype().unwrap_or(dtype.scalar().into()));
        let extra_file = source
            .files
            .extra
            .iter()
            .find(|path| *path == tensor.path())
            .map(|path| file_name(path));
        Ok(Item {
            name: tensor.name.clone(),
            shape: tensor.shape.clone(),
            role,
            content,
            extra_file,
        })
    };
    let outlines: Vec<_> = source.tensors().iter().map(TensorInfo::outline).collect();
    source.tensors().iter().zip(roles(&outlines, source.config.is_some())).map(item).collect()
}

/// How a quantized tensor is held in another layout, without loss.
fn carried_over(
    tensor: &TensorInfo,
    item: &Item,
    layout: Layout,
    model: &Model<'_>,
) -> Result<Content> {
    let lossy = |why: String| {
        error!(
            Unsupported,
            "cannot be converted to {layout} without loss: {why}; `quantize` requantizes it"
        )
    };
    let blocks = tensor
        .blocks()
        .ok_or_else(|| lossy(format!("it is {}, which is only read", tensor.encoding())))?;
    let (writable, format, axis, geometry) =
        (layout.writable()?, blocks.format, blocks.axis, tensor.geometry());
    layout.check_format(format)?;
    match writable.objection(model, item, format, axis) {
        // MLX quantizes embeddings, which others hold dense. Their values are checked to be exact.
        Some(_) if matches!(item.role, Role::Embedding | Role::Head) => return Ok(item.content),
        Some(objection) => return Err(lossy(objection)),
        None => {}
    }
    let factors = blocks.factors(geometry, 0..geometry.rows())?;
    let are_ones = factors.iter().all(|factor| factor.apply(1.0) == TensorFactor::ONE.apply(1.0));
    if !(writable.holds_factors() || are_ones)
        || factors.len() > 1 && !writable.holds_factor_lists()
    {
        return Err(lossy("that layout has no place for its nvfp4 tensor factor".into()));
    }
    Ok(Content::Blocks {
        format,
        axis,
        factor_count: factors.len(),
        factor_role: FactorRole::fitting(&factors),
    })
}

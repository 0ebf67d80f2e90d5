//! [`Plan`]: a conversion, decided in full before a byte is written. Plans to dequantize and to
//! change the layout are made here, and plans to quantize in `planning::quantize`.

use std::borrow::Cow;
use std::sync::OnceLock;

use super::planning::draft::Draft;
use super::planning::prequantized::Prequantized;
use super::planning::relayout::carry_over;
use super::planning::selection::Choice;
use super::report::{Report, outcomes};
use super::task::Task;
use super::{DenseType, ImportanceMatrix, Recipe};
use crate::checkpoint::layout::{Naming, Writable};
use crate::checkpoint::write::output::Output;
use crate::checkpoint::write::slots::Slots;
use crate::checkpoint::{Checkpoint, Layout, Target, TensorInfo};
use crate::encoding::fp8::Fp8Format;
use crate::error::{Result, ensure, error};
use crate::family::Reason;
use crate::tensor::ErrorStats;
use crate::warning::warning;

/// A conversion that has been checked and laid out, but not yet run.
///
/// Running it takes little memory whatever the model's size, uses the current rayon pool, and
/// gives the same bytes for any number of threads. The source is never changed.
#[derive(Debug)]
#[must_use = "nothing is written until it is run"]
pub struct Plan<'a> {
    pub(super) source: Cow<'a, Checkpoint>,
    pub(super) output: Output,
    pub(super) tasks: Vec<Task>,
    pub(super) given: Prequantized,
    /// The report without its per-tensor list, which takes as much memory as the tasks.
    pub(super) summary: Report,
    pub(super) report: OnceLock<Report>,
    /// Why each source tensor stays dense, if that is reported to the user.
    pub(super) reasons: Vec<Option<Reason>>,
    pub(super) recipe: Option<Recipe>,
    pub(super) identity: OnceLock<u64>,
    #[cfg(feature = "model")]
    pub(super) calibrator: Option<crate::model::Calibrator>,
}

impl<'a> Plan<'a> {
    /// Plans to dequantize every quantized tensor to `dtype`, or else to the config's dtype, or
    /// bf16. Tensors that a LoRA adapter changes take `dtype` too, or keep their dtype. Other
    /// tensors stay as they are; the quantization config and activation scales are dropped. Experts
    /// that were split for an engine are joined again; all other names are the stored ones.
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
    /// If a tensor's quantization scheme cannot be decoded, or if the target exists or overlaps the
    /// source.
    pub fn dequantize(
        source: &'a Checkpoint,
        target: impl Into<Target>,
        dtype: Option<DenseType>,
    ) -> Result<Self> {
        Self::decode(source, target.into(), dtype, None)
    }

    /// Like [`dequantize`](Self::dequantize), and gives a GGUF or an mlx-lm checkpoint the tensor
    /// names, weight arrangement, config and tokenizer that transformers loads.
    ///
    /// ```
    /// use microscale::{Checkpoint, Format, Plan};
    ///
    /// # let folder = tempfile::tempdir().unwrap();
    /// # let [gguf, out] = ["model.gguf", "out"].map(|name| folder.path().join(name));
    /// Plan::quantize(&Checkpoint::open("fixtures/models/llama")?, &gguf, Format::MXFP4)?.run()?;
    /// Plan::dequantize_to_transformers(&Checkpoint::open(&gguf)?, &out, None)?.run()?;
    /// assert!(Checkpoint::open(&out)?.info("model.layers.0.mlp.up_proj.weight").is_ok());
    /// assert!(out.join("tokenizer.json").exists());
    /// # Ok::<(), microscale::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// As [`dequantize`](Self::dequantize), if the target is not a folder, or if it is not known
    /// how to undo what the engine did to this family.
    pub fn dequantize_to_transformers(
        source: &'a Checkpoint,
        target: impl Into<Target>,
        dtype: Option<DenseType>,
    ) -> Result<Self> {
        let target = target.into();
        ensure!(
            !target.is_file(),
            InvalidArgument,
            "transformers needs a folder, not {}",
            target.path().display()
        );
        Self::decode(source, target, dtype, Some(Naming::Transformers))
    }

    fn decode(
        source: &'a Checkpoint,
        target: Target,
        dtype: Option<DenseType>,
        naming: Option<Naming>,
    ) -> Result<Self> {
        if let Some(selected) = source.select_components(TensorInfo::is_quantized) {
            return Plan::decode(&selected, target, dtype, naming).map(Plan::into_owned);
        }
        let layout =
            target.layout.unwrap_or(if target.is_gguf() { Layout::GGUF } else { Layout::DENSE });
        let is_dense = layout.writable().is_ok_and(Writable::holds_dense_models);
        ensure!(is_dense, InvalidArgument, "layout {layout} is for quantized tensors");
        let mut draft = Draft::new(source, target, layout, naming)?;
        if let Some(dtype) = dtype {
            draft.decode_to(dtype);
        }
        let merged = (!source.adapters().is_empty()).then(|| "with a LoRA merged".to_owned());
        let decoded = draft.card.recipe.as_ref().filter(|_| source.is_quantized());
        let decoded = decoded.map(|recipe| format!("{recipe}; then decoded"));
        draft.card.recipe = merged.or(decoded).or(draft.card.recipe);
        if source.is_quantized() || dtype.is_some() && !source.adapters().is_empty() {
            draft.model.set_dtype(draft.dense_type.config_name());
        } else if source.adapters().is_empty() {
            draft.warnings.push(warning!(
                NothingDecoded,
                "the source has no quantized tensors, so nothing is decoded"
            ));
        }
        draft.finish(vec![Choice::Dense; source.tensors().len()])
    }

    /// Plans to write the same codes and scales in the target's layout, without requantizing.
    /// Activation scales and KV cache scales are carried over if that layout can store them.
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
        if let Some(selected) = source.select_components(TensorInfo::is_quantized) {
            return Plan::relayout(&selected, target).map(Plan::into_owned);
        }
        let layout = target.layout.or(target.is_gguf().then_some(Layout::GGUF));
        let layout = layout.ok_or_else(|| error!(InvalidArgument, "the target needs a layout"))?;
        let mut draft = Draft::new(source, target, layout, None)?;
        draft.keeps_codes = true;
        draft.card.recipe.get_or_insert_with(|| "the source's codes and scales".into());
        let choose = |view| source.tensor_of(view).locate_error(carry_over(&draft, view));
        let choices = draft.stored.iter().map(choose).collect::<Result<Vec<_>>>()?;
        ensure!(
            draft.target.is_gguf()
                || choices.iter().any(|choice| matches!(choice, Choice::CarryOver)),
            InvalidArgument,
            "{} has no MX or FP8 tensors to convert; quantize it",
            source.path().display()
        );
        draft.finish(choices)
    }

    /// The report of what running the plan will write. Quantization errors are not yet measured.
    pub fn report(&self) -> &Report {
        self.report.get_or_init(|| {
            let outcomes = outcomes(&self.source, &self.tasks, &self.output);
            self.summary.clone().with_tensors(&self.source, &outcomes, &self.reasons, &[])
        })
    }

    /// The recipe that gives this output, if it quantizes. In place of a
    /// [target size](Recipe::target_size) it has a pattern for each format that was chosen.
    pub fn recipe(&self) -> Option<&Recipe> {
        self.recipe.as_ref()
    }

    /// Copies the source's headers into the plan, so that the plan can outlive the source.
    ///
    /// ```
    /// use microscale::{Checkpoint, Format, Plan};
    ///
    /// # let folder = tempfile::tempdir().unwrap();
    /// # let out = folder.path().join("out");
    /// let source = Checkpoint::open("fixtures/models/llama")?;
    /// let plan = Plan::quantize(&source, &out, Format::MXFP4)?.into_owned();
    /// let report = std::thread::spawn(|| plan.run()).join().unwrap()?;
    /// assert_eq!(Checkpoint::open(&out)?.layout(), report.layout);
    /// # Ok::<(), microscale::Error>(())
    /// ```
    pub fn into_owned(self) -> Plan<'static> {
        Plan {
            source: Cow::Owned(self.source.into_owned()),
            output: self.output,
            tasks: self.tasks,
            given: self.given,
            summary: self.summary,
            report: self.report,
            reasons: self.reasons,
            recipe: self.recipe,
            identity: self.identity,
            #[cfg(feature = "model")]
            calibrator: self.calibrator,
        }
    }

    /// The final report. `errors` has one entry per source tensor.
    pub(super) fn into_report(self, errors: &[Option<ErrorStats>]) -> Report {
        let outcomes = outcomes(&self.source, &self.tasks, &self.output);
        drop((self.tasks, self.output, self.report));
        self.summary.with_tensors(&self.source, &outcomes, &self.reasons, errors)
    }

    /// The tasks that write the model itself, and not a GGUF's `mmproj`.
    pub(super) fn own_tasks(&self) -> impl Iterator<Item = &Task> {
        self.tasks.iter().filter(|task| !self.output.manifest.is_of_mmproj(task.item))
    }

    pub(super) fn importance_matrix(&self) -> Option<&ImportanceMatrix> {
        self.recipe.as_ref()?.importance_matrix.as_ref()
    }

    pub(super) fn fp8_format(&self, task: &Task) -> Option<Fp8Format> {
        self.output.manifest.items[task.item].encoding()?.fp8()
    }

    pub(super) fn slots(&self, task: &Task) -> &Slots {
        &self.output.slots[task.item]
    }
}

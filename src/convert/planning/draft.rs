//! [`Draft`], the builder of every [`Plan`]: from a [`Choice`] for each source tensor to the
//! output's tensors, config, side files and warnings, and the tasks that write them.

use std::borrow::Cow;
use std::collections::BTreeSet;
use std::sync::OnceLock;

use super::prequantized::Prequantized;
use super::relayout::{check_global_scales_fit, inversion_warning, is_uneven};
use super::selection::Choice;
use crate::checkpoint::discover::paths::has_extension;
use crate::checkpoint::discover::sentence_model::pooling_mode;
use crate::checkpoint::layout::{Container, Model, Naming, Writable, gguf};
use crate::checkpoint::write::manifest::{Manifest, Mmproj};
use crate::checkpoint::write::output::{Origin, Output};
use crate::checkpoint::write::slots::Slots;
use crate::checkpoint::{Checkpoint, Layout, Target, TensorInfo};
use crate::container::gguf::Value;
use crate::convert::Gpu;
use crate::convert::card::Card;
use crate::convert::check::evident_damage;
use crate::convert::engines::Written;
use crate::convert::plan::Plan;
use crate::convert::report::Report;
use crate::convert::report::summary::first_and_more;
use crate::convert::side_files::{SideFiles, remove_local_paths};
use crate::convert::task::{Action, Task, gather_groups, groups};
use crate::convert::{DenseType, Finding};
use crate::error::{Locate, Result, error};
use crate::family::modules::is_of_language_model;
use crate::family::{Config, View, is_mtp_layer};
use crate::tokenizer;
use crate::warning::{Warning, warning};

/// A plan under construction: a source, and an output layout that has been checked to hold it.
pub(in crate::convert) struct Draft<'a> {
    pub source: &'a Checkpoint,
    pub target: Target,
    pub layout: Layout,
    pub writable: &'static dyn Writable,
    pub model: Model,
    pub card: Card,
    /// Each tensor of the source, as it is stored.
    pub stored: Vec<View>,
    /// The `stored` views under transformers' names, unless the output keeps the stored names.
    restored: Option<Vec<View>>,
    /// The dtype of dequantized tensors.
    pub dense_type: DenseType,
    pub recast: Recast,
    /// Whether codes are carried over unchanged, so that the source's activation scales still
    /// apply.
    pub keeps_codes: bool,
    /// Whether calibration measures the global scales of NVFP4 activations.
    pub measures_inputs: bool,
    pub gpu: Option<Gpu>,
    /// The flags that it stands for.
    pub gpu_flags: Option<String>,
    pub given: Prequantized,
    pub warnings: Vec<Warning>,
    /// Damage in the source, such as a missing tensor, which the output inherits.
    damage: Option<Finding>,
}

/// Which of the source's dense float tensors are cast to [`Draft::dense_type`].
#[derive(Clone, Copy)]
pub(in crate::convert) enum Recast {
    None,
    /// The tensors that a LoRA adapter is merged into.
    Merged,
    All,
}

impl<'a> Draft<'a> {
    /// Starts a plan. `naming` picks the output's tensor names, if the layout leaves that open.
    pub fn new(
        source: &'a Checkpoint,
        target: Target,
        layout: Layout,
        naming: Option<Naming>,
    ) -> Result<Self> {
        if source.is_adapter() {
            let alone =
                error!(InvalidArgument, "is an adapter; merge it into its base model first");
            return Err(alone).in_file(source.path());
        }
        source.check_settings_are_known()?;
        let writable = layout.writable()?;
        // transformers applies an adapter beside the output's weights only if those are dense.
        if target.is_file() || layout != Layout::DENSE {
            source.check_no_unmerged_adapter()?;
        }
        let stored = source.views();
        let mut model = Model::of(source, &stored).in_file(source.path())?;
        let mut card = Card::of(source, model.gguf_keys.as_ref(), target.base_model.as_deref())?;
        card.tag(layout);
        let wanted = writable.naming().or(naming);
        let restored = match wanted {
            Some(Naming::Transformers) => Some(model.restore_loadable(source, stored.clone())?),
            Some(other) if other != model.naming => Some(model.restore(source, stored.clone())?),
            _ => None,
        };
        tokenizer::export(&mut model);
        layout
            .check_model(&target, &model, restored.as_ref().unwrap_or(&stored))
            .in_file(source.path())?;
        let dense_type = DenseType::of(model.config.as_ref());
        let draft = Self {
            source,
            target,
            layout,
            writable,
            model,
            card,
            stored,
            restored,
            dense_type,
            recast: Recast::None,
            keeps_codes: false,
            measures_inputs: false,
            gpu_flags: None,
            gpu: None,
            given: Prequantized::default(),
            warnings: Vec::new(),
            damage: evident_damage(source)?,
        };
        let mut decoded =
            source.tensors().iter().filter(|tensor| !draft.can_copy_ggml_blocks(tensor));
        decoded.try_for_each(TensorInfo::check_decodable)?;
        Ok(draft)
    }

    /// The source's tensors, under the names that the output's are made from.
    pub fn loadable(&self) -> &[View] {
        self.restored.as_ref().unwrap_or(&self.stored)
    }

    /// Casts all float tensors that stay dense to `dtype`.
    pub fn recast_floats(&mut self, dtype: DenseType) {
        self.dense_type = dtype;
        self.recast = Recast::All;
        self.model.set_dtype(dtype.config_name());
    }

    /// Casts dequantized and LoRA-merged tensors to `dtype`.
    pub fn decode_to(&mut self, dtype: DenseType) {
        self.dense_type = dtype;
        self.recast = Recast::Merged;
    }

    /// Whether a tensor in a ggml quantization type, such as Q4_K, can be copied as it is.
    pub fn can_copy_ggml_blocks(&self, tensor: &TensorInfo) -> bool {
        self.writable.container() == Container::Gguf && tensor.ggml_dtype().is_some()
    }

    /// Builds the plan, and checks that the target path can be written. `choices` has one entry per
    /// source tensor.
    pub fn finish(self, choices: Vec<Choice>) -> Result<Plan<'a>> {
        let plan = self.lay_out(choices)?;
        plan.output.check_destination().map(|()| plan)
    }

    /// Like [`finish`](Self::finish), without checking the target path: for a plan that is not run.
    pub fn lay_out(mut self, mut choices: Vec<Choice>) -> Result<Plan<'a>> {
        let source = self.source;
        if self.layout == Layout::GGUF && self.model.gguf_keys.is_none() {
            let described = add_pooling(source, &mut self.model)
                .and_then(|()| tokenizer::import(source, &mut self.model));
            self.layout.explain(described).in_file(source.path())?;
        }
        let (views, mmproj) = self.arrange(&mut choices).in_file(source.path())?;
        let (items, mut tasks) = self.encode_all(views, &choices)?;
        self.settle_scales(&items, &tasks).in_file(source.path())?;
        let reasons = choices.into_iter().map(Choice::into_reason).collect();
        gather_groups(&mut tasks);

        let side_files = SideFiles::of(source)?;
        let Self {
            target, layout, mut model, card, given, warnings, damage, gpu_flags, gpu, ..
        } = self;
        let mut origin = side_files.origin(source);
        card.add_to(&mut origin.side_files, target.path());
        remove_local_paths(&mut model);
        let mut manifest = Manifest::new(layout, model, items, mmproj).in_file(source.path())?;
        let own = tasks.iter().filter(|task| !manifest.is_of_mmproj(task.item));
        let weights = own.map(|task| task.view.len()).sum();
        manifest.gguf_keys_mut().into_iter().for_each(|keys| card.label_gguf(keys, weights));
        let output = Output::new(&target, manifest, &origin).in_file(source.path())?;
        for task in &mut tasks {
            settle(source, task, &output.slots[task.item], layout)?;
        }

        let mut summary = Report::new(source, &output, &side_files)?;
        summary.warn(inversion_warning(&tasks, &output.slots));
        let Manifest { model, items, warnings: of_layout, .. } = &output.manifest;
        summary.warn([&of_layout[..], &model.warnings, &warnings].concat());
        summary.warn(card.warnings());
        summary.warn(left_out_files(&origin, &target));
        let is_even = !groups(&tasks).any(|group| is_uneven(group, items));
        Written::new(&summary, model, items, is_even).advise(&mut summary, damage.as_ref(), gpu);
        summary.gpu_flags = gpu_flags;
        Ok(Plan {
            source: Cow::Borrowed(source),
            output,
            tasks,
            given,
            summary,
            report: OnceLock::new(),
            reasons,
            recipe: None,
            identity: OnceLock::new(),
            #[cfg(feature = "model")]
            calibrator: None,
        })
    }

    /// The tensors of the output, in the order in which the source holds them, and then those of its
    /// `mmproj`, which are all dense.
    fn arrange(&mut self, choices: &mut [Choice]) -> Result<(Vec<View>, Option<Mmproj>)> {
        let along_inputs = |view: View| match choices[view.first_tensor()] {
            Choice::Quantize { axis, .. } if view.whole().is_some() => {
                view.along(axis).expect("it is whole")
            }
            _ => view,
        };
        let stored = std::mem::take(&mut self.stored);
        let views = self.restored.take().unwrap_or(stored);
        let views: Vec<_> = views.into_iter().map(along_inputs).collect();
        if self.model.naming != Naming::Transformers {
            return Ok((views, None));
        }
        let offered = tensors_behind(&views);
        let config = self.model.config.as_ref().filter(|_| self.layout == Layout::GGUF);
        let with_eyes =
            config.filter(|config| config.get("vision_config").is_object()).map(|_| views.clone());
        let is_quantized = |view: &View| {
            matches!(
                choices[view.first_tensor()],
                Choice::Quantize { .. } | Choice::CarryOver | Choice::KeepFp8(_)
            )
        };
        let mut views =
            self.layout.explain(self.writable.arrange(&self.model, views, &is_quantized))?;
        views.sort_by_cached_key(View::first_tensor);

        let mut mmproj = None;
        match with_eyes.map(|offered| self.plan_mmproj(&offered, &views)) {
            Some(Ok((file, tensors))) => {
                tensors_behind(&tensors)
                    .into_iter()
                    .for_each(|tensor| choices[tensor] = Choice::Dense);
                views.extend(tensors);
                mmproj = Some(file);
            }
            Some(Err(cause)) => {
                self.warnings.push(warning!(TensorsLeftOut, "the output cannot see: {cause}"))
            }
            None => {}
        }
        self.warn_of_left_out(&(&offered - &tensors_behind(&views)));
        Ok((views, mmproj))
    }

    fn warn_of_left_out(&mut self, tensors: &BTreeSet<usize>) {
        let is_multimodal = self.model.config.as_ref().is_some_and(Config::is_multimodal);
        let name = |&tensor: &usize| self.source.tensors()[tensor].name();
        let is_of_tower = |name: &&str| {
            is_multimodal
                && !is_of_language_model(name)
                && !is_mtp_layer(name)
                && !name.contains(".head.")
        };
        let (of_towers, unused): (Vec<_>, Vec<_>) = tensors.iter().map(name).partition(is_of_tower);
        let (of_ears, of_eyes): (Vec<_>, _) =
            of_towers.into_iter().partition(|name| name.contains("audio"));
        let groups = [
            (of_eyes, "and so has no vision"),
            (of_ears, "and so cannot hear"),
            (unused, "which the model does not use to predict a token"),
        ];
        for (names, remark) in groups {
            let warning =
                |names| warning!(TensorsLeftOut, "the output leaves out {names}, {remark}");
            self.warnings.extend(first_and_more(names.into_iter()).map(warning));
        }
    }
}

/// Finalizes the parts of a task's action that depend on how the layout stores the tensor.
fn settle(source: &Checkpoint, task: &mut Task, slots: &Slots, layout: Layout) -> Result<()> {
    let tensor = source.tensor_of(&task.view);
    match &mut task.action {
        Action::Decode if task.view.whole().is_some() && tensor.dtype() == Some(slots.dtype()) => {
            task.action = Action::Copy;
        }
        Action::Quantize(method) => method.has_global_scale = slots.global_scale_form().is_some(),
        Action::Repack(global_scales) | Action::Substitute(global_scales) => {
            tensor.locate_error(check_global_scales_fit(global_scales, slots, layout))?
        }
        _ => {}
    }
    Ok(())
}

/// llama.cpp's `pooling_type` for each sentence-transformers pooling mode that it supports.
const POOLING_TYPES: [(&str, u32); 3] = [("mean", 1), ("cls", 2), ("lasttoken", 3)];

fn add_pooling(source: &Checkpoint, model: &mut Model) -> Result<()> {
    let Some(mode) = source.modules_folder().map(pooling_mode).transpose()?.flatten() else {
        return Ok(());
    };
    let code = POOLING_TYPES.iter().find(|(name, _)| *name == mode).map(|(_, code)| *code);
    let code = code.ok_or_else(|| error!(Unsupported, "llama.cpp has no pooling mode `{mode}`"))?;
    model
        .extra_gguf_keys
        .push((format!("{}.pooling_type", gguf::architecture(model)), Value::u32(code)));
    Ok(())
}

fn left_out_files(origin: &Origin, target: &Target) -> Vec<Warning> {
    let copied = origin.side_files.iter().map(|file| &file.relative);
    let left_out = copied.filter(|path| target.is_file() && has_extension(path, "safetensors"));
    left_out
        .map(|path| warning!(FileLeftOut, "`{}` is left out of a one-file output", path.display()))
        .collect()
}

fn tensors_behind(views: &[View]) -> BTreeSet<usize> {
    views.iter().flat_map(View::sources).map(|source| source.tensor).collect()
}

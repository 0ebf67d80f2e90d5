//! From what becomes of each source tensor to the tasks that write the output.

use super::DenseType;
use super::plan::Plan;
use super::relayout::{check_factors_fit, meaning_warnings};
use super::report::{Report, TensorReport};
use super::selection::Choice;
use super::task::{Action, Group, Task};
use crate::block::NVFP4_RANGE;
use crate::checkpoint::{
    Checkpoint, Content, FactorRole, Item, Layout, Model, Origin, Output, Slots, Target,
    TensorInfo, Writable, has_extension,
};
use crate::error::{Locate, Result, error};
use crate::family::View;

/// A source, and a layout that has agreed to hold it.
pub(super) struct Draft<'a, 'm> {
    pub source: &'a Checkpoint,
    pub target: Target,
    pub layout: Layout,
    pub writable: &'static dyn Writable,
    pub model: Model<'m>,
    /// Each tensor of the source, as it is stored.
    pub views: Vec<View>,
    /// The type of what is decoded.
    pub dense_type: DenseType,
}

impl<'a, 'm> Draft<'a, 'm> {
    pub fn new(
        source: &'a Checkpoint,
        target: Target,
        layout: Layout,
        model: Model<'m>,
    ) -> Result<Self> {
        source.tensors().iter().try_for_each(TensorInfo::check_decodable)?;
        let views = source.views();
        layout.check_model(&target, &model, &views).in_file(source.path())?;
        let (writable, dense_type) = (layout.writable()?, DenseType::of(source));
        Ok(Self { source, target, layout, writable, model, views, dense_type })
    }

    /// `choices` has one for each tensor of the source.
    pub fn finish(self, choices: &[Choice]) -> Result<Plan<'a>> {
        let source = self.source;
        let views = self.arranged(choices).in_file(source.path())?;
        let encode = |view: &View| self.encode(view, &choices[view.first_tensor()]);
        let (items, actions): (Vec<_>, Vec<_>) = views.iter().map(encode).collect::<Result<_>>()?;

        let origin = Origin::of(source, self.model)?;
        let (output, slots) =
            Output::new(&self.target, self.layout, &items, &origin).in_file(source.path())?;
        let tasks = views.into_iter().zip(actions).zip(slots);
        let tasks = tasks.map(|((view, action), slots)| self.task(view, action, slots));
        let groups = Group::all(tasks.collect::<Result<Vec<_>>>()?);

        let tensors = self.tensor_reports(&groups, choices);
        let mut report =
            Report::new(source, &self.target, self.layout, output.weight_bytes(), tensors)?;
        report.warnings.clone_from(&output.warnings);
        report.warnings.extend(self.origin_warnings(&origin));
        report.warnings.extend(meaning_warnings(&groups, self.writable));
        report.skipped_files =
            origin.side_files.skipped.iter().map(|path| path.display().to_string()).collect();
        Ok(Plan {
            source,
            output,
            groups,
            report,
            #[cfg(feature = "model")]
            calibrator: None,
        })
    }

    /// The tensors of the output, in the order in which the source holds them.
    fn arranged(&self, choices: &[Choice]) -> Result<Vec<View>> {
        let along_inputs = |(view, choice): (&View, &Choice)| match *choice {
            Choice::Quantize { axis, .. } => view.clone().along(axis).expect("it is whole"),
            _ => view.clone(),
        };
        let views = self.views.iter().zip(choices).map(along_inputs).collect();
        let mut views = self.layout.explain(self.writable.arrange(&self.model, views))?;
        views.sort_by_key(View::first_tensor);
        Ok(views)
    }

    fn encode(&self, view: &View, choice: &Choice) -> Result<(Item, Action)> {
        let tensor = self.source.behind(view);
        let dense =
            Content::Plain(self.source.dtype_of(view).unwrap_or(self.dense_type.scalar().into()));
        let (content, action) = match *choice {
            Choice::Quantize { quantizer, .. } => {
                (Content::blocks(quantizer.format(), view.axis), Action::Quantize(quantizer))
            }
            Choice::CarryOver => tensor.blame(self.carried_over(view))?,
            Choice::DecodeExactly => (dense, Action::DecodeExactly),
            Choice::Dense | Choice::Keep(_) => (dense, Action::Decode),
        };
        let item = Item {
            name: view.name.clone(),
            shape: view.shape.clone(),
            role: view.role,
            content,
            extra_file: self.source.extra_file_of(tensor),
        };
        Ok((item, action))
    }

    fn carried_over(&self, view: &View) -> Result<(Content, Action)> {
        let format = self.source.format_of(view).ok_or_else(|| {
            error!(
                Unsupported,
                "would share `{}` with rows of another format; `quantize` requantizes it",
                view.name
            )
        })?;
        let factors = self.source.read_factors(view)?;
        let content = Content::Blocks {
            format,
            axis: view.axis,
            factor_count: factors.len(),
            factor_role: FactorRole::fitting(&factors),
        };
        Ok((content, Action::Repack(factors)))
    }

    /// Settles what depends on how the layout has placed the tensor.
    fn task(&self, view: View, action: Action, slots: Slots) -> Result<Task> {
        let tensor = self.source.behind(&view);
        let action = match action {
            Action::Decode if view.whole().is_some() && tensor.dtype() == Some(slots.dtype()) => {
                Action::Copy
            }
            Action::Quantize(quantizer) if slots.factor_role().is_none() => {
                Action::Quantize(quantizer.tensor_amax(NVFP4_RANGE))
            }
            Action::Repack(factors) => {
                tensor.blame(check_factors_fit(&factors, &slots, self.layout))?;
                Action::Repack(factors)
            }
            other => other,
        };
        Ok(Task { view, action, slots })
    }

    /// One for each tensor of the source, however it is split or joined.
    fn tensor_reports(&self, groups: &[Group], choices: &[Choice]) -> Vec<TensorReport> {
        let report = |(view, choice): (&View, &Choice)| TensorReport {
            name: view.name.clone(),
            shape: view.shape.clone(),
            format: None,
            scale_rule: None,
            bytes: 0,
            kept: if let Choice::Keep(reason) = choice { Some(reason.clone()) } else { None },
            error: None,
        };
        let mut reports: Vec<_> = self.views.iter().zip(choices).map(report).collect();
        for task in groups.iter().flat_map(|group| &group.tasks) {
            let sources = task.view.sources();
            for source in &sources {
                let report = &mut reports[source.tensor];
                report.format = task.slots.format();
                report.bytes += task.slots.bytes() / sources.len() as u64;
                if let Action::Quantize(quantizer) = task.action {
                    report.scale_rule = quantizer.rule();
                }
            }
        }
        reports
    }

    fn origin_warnings(&self, origin: &Origin<'_>) -> Vec<String> {
        let mut warnings = Vec::new();
        if self.source.is_gguf() {
            warnings.push(
                "the output keeps GGUF's tensor names and row order, and has no config".into(),
            );
        }
        let left_out = origin.side_files.copied.iter();
        let left_out =
            left_out.filter(|path| self.target.is_file() && has_extension(path, "safetensors"));
        warnings.extend(
            left_out.map(|path| format!("`{}` is left out of a one-file output", path.display())),
        );
        warnings
    }
}

//! Evaluates several formats on a model by fake quantization, without writing a checkpoint.

use std::ops::ControlFlow;

use super::Recipe;
use super::plan::Plan;
use super::planning::draft::Draft;
use super::running::pending::{Pending, needs_amax, prepare};
use super::task::groups;
use crate::checkpoint::{Checkpoint, Target};
use crate::encoding::Encoding;
use crate::error::Result;
use crate::model::{Evaluation, FakeQuantizers, FormatScore};
use crate::progress::{Monitor, Progress};
use crate::region::cut;

impl Evaluation {
    /// For each format, the size and the score that [`Plan::quantize`] to a folder would give.
    /// Weights are rounded as they are read, and the original runs only once.
    ///
    /// ```
    /// use microscale::model::Evaluation;
    /// use microscale::{Checkpoint, Format};
    ///
    /// let source = Checkpoint::open("fixtures/models/llama")?;
    /// let evaluation = Evaluation::self_sampled().windows(1);
    /// let found = evaluation.run_formats(&source, &[Format::MXFP4, Format::MXINT8])?;
    /// assert!(found[0].output_bytes < found[1].output_bytes && found[0].score.kl > found[1].score.kl);
    /// # Ok::<(), microscale::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// As [`run`](Self::run), or if the model cannot be quantized to a format.
    pub fn run_formats(
        &self,
        source: &Checkpoint,
        formats: &[impl Into<Encoding> + Copy],
    ) -> Result<Vec<FormatScore>> {
        self.run_formats_with(source, formats, |_| ControlFlow::Continue(()))
    }

    /// Like [`run_formats`](Self::run_formats), with an observer that is told the [`Progress`] and
    /// can cancel.
    ///
    /// # Errors
    ///
    /// As [`run_formats`](Self::run_formats), or if it is cancelled.
    pub fn run_formats_with(
        &self,
        source: &Checkpoint,
        formats: &[impl Into<Encoding> + Copy],
        observer: impl FnMut(Progress) -> ControlFlow<()> + Send,
    ) -> Result<Vec<FormatScore>> {
        let monitor = Monitor::new(observer);
        let formats: Vec<Encoding> = formats.iter().map(|&format| format.into()).collect();
        let plan = |&format: &Encoding| {
            let any_folder = Target::new("");
            let recipe = Recipe::new(format).activations(self.activations);
            let mut draft = Draft::for_recipe(source, any_folder, &recipe)?;
            draft.measures_inputs = true;
            draft.follow(&recipe)
        };
        let plans = formats.iter().map(plan).collect::<Result<Vec<_>>>()?;
        let roundings = || plans.iter().map(|plan| roundings(plan, &monitor)).collect();
        let scores = self.score_rounded(source, roundings, &monitor);
        let scores = source.stamps().check().and(scores)?;

        let each = formats.iter().zip(&plans).zip(scores).map(|((&format, plan), score)| {
            let report = plan.report();
            FormatScore {
                format,
                layout: report.layout,
                output_bytes: report.output_bytes,
                bits_per_weight: report.bits_per_weight,
                score,
            }
        });
        Ok(each.collect())
    }
}

/// The fake quantization that running a plan would apply to each source row.
fn roundings(plan: &Plan<'_>, monitor: &Monitor<'_>) -> Result<FakeQuantizers> {
    let measured = plan.tasks.iter().filter(|task| needs_amax(task));
    monitor.start("reading", measured.map(|task| task.view.len() as u64).sum())?;
    let groups: Vec<Vec<_>> = groups(&plan.tasks).map(Vec::from_iter).collect();
    let mut roundings = FakeQuantizers::default();
    for Pending { task, encoders } in prepare(plan, &groups, monitor)? {
        let rows = task.view.geometry().rows();
        let parts = cut(0..rows, (rows / encoders.len().max(1)).max(1));
        for (rows, encoder) in parts.zip(&encoders) {
            task.view.runs(rows).into_iter().for_each(|run| roundings.add(run, encoder));
        }
    }
    Ok(roundings)
}

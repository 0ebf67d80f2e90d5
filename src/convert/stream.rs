//! Running a plan: the steps of all its tasks, on the current pool.

use std::collections::HashSet;
use std::ops::ControlFlow;

use super::Report;
use super::jobs::in_order;
use super::plan::Plan;
use super::scratch::Scratch;
use super::step::{Loss, Step};
use super::task::{Action, Group, Task};
use crate::block::{Encoder, TensorFactor};
use crate::checkpoint::{Checkpoint, Writer};
use crate::error::Result;
use crate::progress::{Monitor, Progress};
use crate::tensor::ErrorStats;

impl Plan<'_> {
    /// Writes the output.
    ///
    /// # Errors
    ///
    /// If reading or writing fails, if a weight to be quantized is NaN or infinite, if a value
    /// would overflow its type, or if the source has changed since it was opened. No output is left behind.
    pub fn run(self) -> Result<Report> {
        run(self, &Monitor::silent())
    }

    /// Like [`run`](Self::run), with an observer that is told the [`Progress`] and can cancel.
    ///
    /// # Errors
    ///
    /// As [`run`](Self::run), or if it is cancelled.
    pub fn run_with(
        self,
        observer: impl FnMut(Progress) -> ControlFlow<()> + Send,
    ) -> Result<Report> {
        run(self, &Monitor::new(observer))
    }
}

/// What has been written so far, by the index of each source tensor.
pub(super) struct Tally {
    pub errors: Vec<Option<ErrorStats>>,
    /// The tensors that calibration has replaced.
    pub replaced: HashSet<usize>,
}

impl Tally {
    pub fn add(&mut self, Loss { tensor, error }: Loss) {
        self.errors[tensor] = Some(self.errors[tensor].unwrap_or_default() + error);
    }
}

/// A task that is yet to be written, with an encoder for each of its factors if it quantizes.
struct Pending<'a> {
    task: &'a Task,
    encoders: Vec<Encoder>,
}

fn run(plan: Plan<'_>, monitor: &Monitor<'_>) -> Result<Report> {
    let writer = Writer::new(&plan.output)?;
    let tally = fill(&plan, &writer, monitor);
    // A change explains any other error.
    let tally = plan.source.watch.check().and(tally)?;
    writer.commit()?;
    Ok(plan.report.with_errors(plan.source, &tally.errors))
}

fn fill(plan: &Plan<'_>, writer: &Writer<'_>, monitor: &Monitor<'_>) -> Result<Tally> {
    let source = plan.source;
    let mut tally = Tally { errors: vec![None; source.tensors().len()], replaced: HashSet::new() };
    #[cfg(feature = "model")]
    plan.calibrate(writer, monitor, &mut tally)?;

    let is_pending = |task: &Task| !tally.replaced.contains(&task.view.first_tensor());
    let amaxes = measure(source, &plan.groups, is_pending, monitor)?;
    let mut pending = Vec::new();
    for (group, amaxes) in plan.groups.iter().zip(&amaxes) {
        for task in group.tasks.iter().filter(|task| is_pending(task)) {
            let encoders = start(task, amaxes, writer);
            pending.push(Pending { task, encoders: source.behind(&task.view).blame(encoders)? });
        }
    }

    monitor.start("writing", pending.iter().map(|own| Step::total_size(own.task)).sum())?;
    let steps = pending.iter().flat_map(|Pending { task, encoders }| {
        Step::all(source, task).map(move |step| (step, encoders))
    });
    let work = |scratch: &mut Scratch, (step, encoders): (Step<'_>, &Vec<Encoder>)| {
        monitor.advance(step.size())?;
        step.run(writer, encoders, scratch)
    };
    in_order(steps, work, |losses| losses.into_iter().for_each(|loss| tally.add(loss)))?;
    writer.complete(monitor)?;
    Ok(tally)
}

/// For each group, the largest magnitude under each of its factors.
fn measure(
    source: &Checkpoint,
    groups: &[Group],
    is_pending: impl Fn(&Task) -> bool,
    monitor: &Monitor<'_>,
) -> Result<Vec<Vec<f32>>> {
    let mut amaxes = vec![Vec::new(); groups.len()];
    let mut measured = Vec::new();
    for (index, group) in groups.iter().enumerate() {
        for task in group.tasks.iter().filter(|task| is_pending(task)) {
            if matches!(task.action, Action::Quantize(quantizer) if quantizer.needs_amax()) {
                let count = amaxes[index].len().max(task.slots.factor_count());
                amaxes[index].resize(count, 0.0_f32);
                measured.push((index, task));
            }
        }
    }
    if measured.is_empty() {
        return Ok(amaxes);
    }
    monitor.start("measuring", measured.iter().map(|(_, task)| Step::total_size(task)).sum())?;
    let steps = measured
        .iter()
        .flat_map(|&(group, task)| Step::all(source, task).map(move |step| (group, step)));
    let work = |scratch: &mut Scratch, (group, step): (usize, Step<'_>)| {
        monitor.advance(step.size())?;
        Ok((group, step.factor_index(), step.amax(scratch)?))
    };
    in_order(steps, work, |(group, factor, amax)| {
        amaxes[group][factor] = amax.max(amaxes[group][factor]);
    })?;
    Ok(amaxes)
}

/// Writes a task's factors, and returns the encoders that go with them.
fn start(task: &Task, amaxes: &[f32], writer: &Writer<'_>) -> Result<Vec<Encoder>> {
    match &task.action {
        Action::Quantize(quantizer) => {
            let encoder = |index: usize| quantizer.encoder(|| amaxes[index]);
            let encoders =
                (0..task.slots.factor_count()).map(encoder).collect::<Result<Vec<_>>>()?;
            let factors = encoders.iter().map(|encoder| TensorFactor::Multiply(encoder.factor));
            writer.write_factors(&task.slots, &factors.collect::<Vec<_>>())?;
            Ok(encoders)
        }
        Action::Repack(factors) => writer.write_factors(&task.slots, factors).map(|()| Vec::new()),
        Action::Copy | Action::Decode | Action::DecodeExactly => Ok(Vec::new()),
    }
}

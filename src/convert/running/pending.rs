//! Prepares tasks for quantizing: an amax pass over the weights gives NVFP4's global scales, and
//! with them the encoders.

use super::step::Step;
use crate::convert::jobs::in_order;
use crate::convert::plan::Plan;
use crate::convert::scratch::Scratch;
use crate::convert::task::{Action, Task};
use crate::encoding::method::BlockEncoder;
use crate::error::Result;
use crate::progress::Monitor;

/// A task that is ready to run, with an encoder for each global scale if it quantizes.
pub(in crate::convert) struct Pending<'a> {
    pub task: &'a Task,
    pub encoders: Vec<BlockEncoder>,
}

pub(in crate::convert) fn needs_amax(task: &Task) -> bool {
    matches!(task.action, Action::Quantize(method) if method.has_global_scale)
}

/// Makes each task's encoders. The tasks of a group share their global scales.
pub(in crate::convert) fn prepare<'a>(
    plan: &Plan<'_>,
    groups: &[Vec<&'a Task>],
    monitor: &Monitor<'_>,
) -> Result<Vec<Pending<'a>>> {
    let mut pending = Vec::new();
    for (group, amaxes) in groups.iter().zip(measure(plan, groups, monitor)?) {
        for &task in group {
            let mut encoders = Vec::new();
            if let Action::Quantize(method) = task.action {
                let encoder = |index: usize| method.encoder(|| amaxes[index]);
                let each = (0..plan.slots(task).global_scale_count()).map(encoder);
                encoders = plan.source.tensor_of(&task.view).locate_error(each.collect())?;
            }
            pending.push(Pending { task, encoders });
        }
    }
    Ok(pending)
}

/// The amax (largest magnitude) under each global scale of each group.
fn measure(plan: &Plan<'_>, groups: &[Vec<&Task>], monitor: &Monitor<'_>) -> Result<Vec<Vec<f32>>> {
    let mut amaxes = vec![Vec::new(); groups.len()];
    let mut measured = Vec::new();
    for (index, group) in groups.iter().enumerate() {
        for task in group.iter().filter(|task| needs_amax(task)) {
            let count = amaxes[index].len().max(plan.slots(task).global_scale_count());
            amaxes[index].resize(count, 0.0_f32);
            measured.push((index, task));
        }
    }
    let steps = measured
        .iter()
        .flat_map(|&(group, task)| Step::all(plan, task).map(move |step| (group, step)));
    let work = |scratch: &mut Scratch, (group, step): (usize, Step<'_>)| {
        monitor.advance(step.size() as u64)?;
        Ok((group, step.global_scale_index(), step.amax(scratch)?))
    };
    in_order(steps, work, |(group, global_scale, amax)| {
        amaxes[group][global_scale] = amax.max(amaxes[group][global_scale]);
    })?;
    Ok(amaxes)
}

//! Cuts a plan's tasks into parts, and writes a part on the current rayon pool. A part is a run of
//! whole task groups, so it depends on no other; it is the unit of resuming and of distribution.

use super::pending::{Pending, needs_amax, prepare};
use super::step::Step;
use super::tally::Tally;
use crate::checkpoint::write::writer::Writer;
use crate::convert::jobs::in_order;
use crate::convert::plan::Plan;
use crate::convert::scratch::Scratch;
use crate::convert::task::{Action, Task, groups};
use crate::encoding::method::BlockEncoder;
use crate::error::Result;
use crate::progress::Monitor;

/// The values in a part: enough to keep many threads busy, and few enough to stay in the page cache
/// when they are read twice.
const PART_LEN: u64 = 1 << 28;
/// The least that a task counts for, which bounds the number of tasks in a part.
const TASK_LEN: usize = 1 << 14;

pub(in crate::convert) fn part_len(plan: &Plan<'_>) -> u64 {
    if plan.output.resume_folder().is_some() { short_part_len(plan) } else { PART_LEN }
}

/// A part length that gives enough parts for many processes, and loses little work with each.
pub(in crate::convert) fn short_part_len(plan: &Plan<'_>) -> u64 {
    const FEWEST_PARTS: u64 = 64;
    PART_LEN.min(len_of(&plan.tasks) / FEWEST_PARTS)
}

fn len_of(tasks: &[Task]) -> u64 {
    tasks.iter().map(|task| task.view.len().max(TASK_LEN) as u64).sum()
}

/// Cuts tasks into parts. Each part ends with the group that brings it to `len` values.
pub(in crate::convert) fn parts(mut tasks: &[Task], len: u64) -> impl Iterator<Item = &[Task]> {
    std::iter::from_fn(move || {
        let mut count = 0;
        let mut filled = 0;
        for group in groups(tasks) {
            count += group.len();
            filled += len_of(group);
            if filled >= len {
                break;
            }
        }
        tasks.split_off(..count).filter(|part| !part.is_empty())
    })
}

/// A task's share of the progress.
pub(in crate::convert) fn work_of(plan: &Plan<'_>, task: &Task) -> u64 {
    Step::total_size(plan, task) as u64 * if needs_amax(task) { 2 } else { 1 }
}

/// Writes the tasks of a part.
pub(in crate::convert) struct Worker<'a, 'm> {
    pub plan: &'a Plan<'a>,
    pub writer: &'a Writer<'a>,
    pub monitor: &'a Monitor<'m>,
}

impl Worker<'_, '_> {
    pub fn run(&self, tasks: &[Task], tally: &mut Tally) -> Result<()> {
        let groups: Vec<Vec<_>> = groups(tasks)
            .map(|group| group.iter().filter(|task| tally.is_pending(task)).collect())
            .collect();
        let pending = prepare(self.plan, &groups, self.monitor)?;
        for ready in &pending {
            self.plan
                .source
                .tensor_of(&ready.task.view)
                .locate_error(self.write_global_scales(ready))?;
        }

        let steps = pending.iter().flat_map(|Pending { task, encoders }| {
            Step::all(self.plan, task).map(move |step| (step, encoders))
        });
        let work = |scratch: &mut Scratch, (step, encoders): (Step<'_>, &Vec<BlockEncoder>)| {
            self.monitor.advance(step.size() as u64)?;
            step.run(self.writer, encoders, scratch)
        };
        in_order(steps, work, |losses| losses.into_iter().for_each(|loss| tally.add(loss)))
    }

    fn write_global_scales(&self, Pending { task, encoders }: &Pending<'_>) -> Result<()> {
        let slots = self.plan.slots(task);
        match &task.action {
            Action::Quantize(_) => {
                let global_scales = encoders.iter().map(BlockEncoder::global_scale);
                self.writer.write_global_scales(slots, &global_scales.collect::<Vec<_>>())
            }
            Action::Repack(global_scales) | Action::Substitute(global_scales) => {
                self.writer.write_global_scales(slots, global_scales)
            }
            Action::Copy | Action::Decode | Action::DecodeExactly => Ok(()),
        }
    }
}

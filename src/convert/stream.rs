//! Running a plan: one part after another.

use std::ops::ControlFlow;

use super::Report;
use super::part::{PART_LEN, Part, parts, work_of};
use super::plan::Plan;
use super::tally::Tally;
use crate::checkpoint::Writer;
use crate::error::Result;
use crate::progress::{Monitor, Progress};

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

fn run(plan: Plan<'_>, monitor: &Monitor<'_>) -> Result<Report> {
    let writer = Writer::new(&plan.output)?;
    let tally = fill(&plan, &writer, monitor);
    // A change explains any other error.
    let tally = plan.source.watch.check().and(tally)?;
    writer.commit()?;
    Ok(plan.into_report(&tally.errors))
}

fn fill(plan: &Plan<'_>, writer: &Writer<'_>, monitor: &Monitor<'_>) -> Result<Tally> {
    let mut tally = Tally::new(plan.source);
    #[cfg(feature = "model")]
    plan.calibrate(writer, monitor, &mut tally)?;

    let pending = plan.tasks.iter().filter(|task| tally.is_pending(task));
    monitor.start("writing", pending.map(|task| work_of(plan, task)).sum())?;
    for tasks in parts(&plan.tasks, PART_LEN) {
        Part { plan, writer, monitor }.run(tasks, &mut tally)?;
    }
    writer.complete(monitor)?;
    Ok(tally)
}

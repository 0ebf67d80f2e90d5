//! Running a plan: one part after another.

use std::fmt::{self, Write};
use std::hash::{DefaultHasher, Hasher};
use std::ops::ControlFlow;

use super::Report;
use super::part::{Part, part_len, parts, work_of};
use super::plan::Plan;
use super::tally::Tally;
use crate::checkpoint::Transaction;
use crate::error::Result;
use crate::progress::{Monitor, Progress};
use crate::warning::warning;

impl Plan<'_> {
    /// Writes the output.
    ///
    /// # Errors
    ///
    /// If reading or writing fails, if a weight to be quantized is NaN or infinite, if a value
    /// would overflow its type, or if the source has changed since it was opened. No output
    /// is left behind, but for the hidden work of a [resumable](crate::Target::resumable) one.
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

fn run(mut plan: Plan<'_>, monitor: &Monitor<'_>) -> Result<Report> {
    let (mut tally, kept_folder) = (Tally::new(&plan.source), plan.output.kept_folder());
    let transaction = match kept_folder {
        Some(_) => {
            Transaction::resuming(&plan.output, identity(&plan), |record| tally.replay(record))?
        }
        None => Transaction::new(&plan.output)?,
    };
    if transaction.started_over {
        plan.summary.warn([warning!(
            StartedOver,
            "the work of an interrupted run was dropped: the source or the options differ"
        )]);
    }
    let filled = fill(&plan, &transaction, monitor, &mut tally);
    // A change explains any other error.
    let written = plan.source.watch.check().and(filled).and_then(|()| transaction.commit());
    #[cfg(feature = "model")]
    if let Some(calibrator) = &plan.calibrator {
        plan.summary.warn(calibrator.starvation_warning(tally.finished.starved));
    }
    match (written, kept_folder) {
        (Ok(()), _) => Ok(plan.into_report(&tally.errors)),
        (Err(error), None) => Err(error),
        (Err(error), Some(folder)) => {
            Err(error.between("", &format!("; finished work is kept in {}", folder.display())))
        }
    }
}

fn fill(
    plan: &Plan<'_>,
    transaction: &Transaction<'_>,
    monitor: &Monitor<'_>,
    tally: &mut Tally,
) -> Result<()> {
    #[cfg(feature = "model")]
    plan.calibrate(transaction, monitor, tally)?;

    let left = plan.tasks.get(tally.finished.tasks..).unwrap_or_default();
    let pending = left.iter().filter(|task| tally.is_pending(task));
    monitor.start("writing", pending.map(|task| work_of(plan, task)).sum())?;
    for tasks in parts(left, part_len(plan)) {
        Part { plan, writer: &transaction.writer, monitor }.run(tasks, tally)?;
        tally.finished.tasks += tasks.len();
        transaction.record(&tally.take_record())?;
    }
    transaction.complete(monitor)
}

/// A hash of all that decides the bytes of the tensors.
fn identity(plan: &Plan<'_>) -> u64 {
    struct Hashing(DefaultHasher);

    impl Write for Hashing {
        fn write_str(&mut self, text: &str) -> fmt::Result {
            self.0.write(text.as_bytes());
            Ok(())
        }
    }

    // A derived description leaves out no field, whichever are added.
    let mut hashing = Hashing(DefaultHasher::new());
    let mut add = |part: &dyn fmt::Debug| write!(hashing, "{part:?}").expect("hashing cannot fail");
    add(&(env!("CARGO_PKG_VERSION"), &plan.source.watch, &plan.tasks, &plan.output.slots));
    #[cfg(feature = "model")]
    add(&plan.calibrator.as_ref().map(|calibrator| (calibrator, crate::simd_level())));
    hashing.0.finish()
}

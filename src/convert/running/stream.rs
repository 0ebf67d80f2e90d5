//! `Plan::run`: calibrates if asked, and then writes one part after another, in a transaction that
//! is committed only if all succeed.

use std::ops::ControlFlow;
use std::path::PathBuf;

use super::part::{Worker, part_len, parts, work_of};
use super::tally::Tally;
use crate::checkpoint::write::transaction::Transaction;
use crate::convert::Report;
use crate::convert::plan::Plan;
use crate::error::{Error, ErrorKind, Result};
use crate::progress::{Monitor, Progress};

impl Plan<'_> {
    /// Writes the output.
    ///
    /// # Errors
    ///
    /// If reading or writing fails, if a weight to be quantized is NaN or infinite, if a value
    /// would overflow its type, or if the source has changed since it was opened. No output
    /// is left behind, but for the hidden work of a [resumable](crate::Target::resumable) one.
    pub fn run(self) -> Result<Report> {
        self.run_with(|_| ControlFlow::Continue(()))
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
        let monitor = Monitor::new(observer);
        transact(self, |plan, transaction, tally| fill(plan, transaction, &monitor, tally))
    }

    /// The folder that finished work is kept in, if any. transformers can fail hours into a run, as
    /// when a GPU's memory runs out, so its work is kept even if that was not asked for.
    pub(super) fn work_folder(&self) -> Option<PathBuf> {
        #[cfg(feature = "model")]
        if self.calibrator.as_ref().is_some_and(|calibrator| calibrator.device().is_some()) {
            return Some(self.output.destination.staging_folder());
        }
        self.output.resume_folder()
    }
}

/// Begins or resumes the output's transaction, calls `fill` to write it, and commits it.
pub(in crate::convert) fn transact(
    #[cfg_attr(not(feature = "model"), expect(unused_mut))] mut plan: Plan<'_>,
    fill: impl FnOnce(&Plan<'_>, &Transaction<'_>, &mut Tally) -> Result<()>,
) -> Result<Report> {
    let mut tally = Tally::new(&plan.source);
    let mut folder = plan.work_folder();
    let transaction = match folder {
        Some(_) => Transaction::resuming(&plan.output, plan.local_identity(), |record| {
            tally.replay(record)
        })?,
        None => Transaction::new(&plan.output)?,
    };

    let filled = fill(&plan, &transaction, &mut tally);
    // A changed source file explains any other error, so it is reported first.
    let filled = plan.source.stamps().check().and(filled);
    let is_worth_keeping = match filled.as_ref().map_err(Error::kind) {
        Err(ErrorKind::Cancelled) => false,
        // With more room, even the sampled text is of use.
        Err(ErrorKind::Io) => tally.finished.layers.is_some(),
        _ => tally.finished.layers > Some(0),
    };
    if plan.output.resume_folder().is_none() && !is_worth_keeping {
        transaction.forget();
        folder = None;
    }
    let written = filled.and_then(|()| transaction.commit());
    #[cfg(feature = "model")]
    if let Some(calibrator) = &plan.calibrator {
        plan.summary.warn(calibrator.undersampling_warning(tally.finished.undersampled));
    }
    written.map_err(|error| match folder {
        Some(folder) => {
            let kept = format!(
                "; finished work is kept in {}, and `Target::resumable` goes on from it",
                folder.display()
            );
            error.wrap_message("", &kept)
        }
        None => error,
    })?;
    Ok(plan.into_report(&tally.errors))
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
        Worker { plan, writer: &transaction.writer, monitor }.run(tasks, tally)?;
        tally.finished.tasks += tasks.len();
        transaction.record(&tally.take_record())?;
    }
    transaction.complete(monitor)
}

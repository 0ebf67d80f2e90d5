//! Distributed conversion: runs the parts of a plan in several processes, such as Ray workers,
//! which share a file system.

use std::collections::BTreeMap;
use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::part::{Worker, parts, short_part_len};
use super::stream::transact;
use super::tally::{Tally, TallyRecord};
use crate::checkpoint::write::transaction::Transaction;
use crate::checkpoint::write::writer::Writer;
use crate::convert::Report;
use crate::convert::plan::Plan;
use crate::error::{Error, Result, ensure, error};
use crate::progress::Monitor;

/// A share of a [`Plan`]'s work that depends on no other. It serializes, for another process of
/// the same release. [`Plan::run_shared`] has an example.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct PlanPart {
    plan: u64,
    tasks: Range<usize>,
}

/// The receipt that tells [`Plan::run_shared`] that a [`PlanPart`] is written. It serializes too.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct FinishedPart {
    part: PlanPart,
    errors: TallyRecord,
}

impl Plan<'_> {
    /// Writes the same bytes as [`run`](Self::run), but has other workers write the tensors.
    ///
    /// It makes the output's hidden files and gives `hand_out` the parts. Each is to go to
    /// [`run_part`](Self::run_part) of an equal plan, in any process that sees the same files, in
    /// any order, and as often as it takes. Once all have come back, the output appears whole.
    ///
    /// ```
    /// use microscale::{Checkpoint, Format, Plan};
    ///
    /// # let folder = tempfile::tempdir().unwrap();
    /// # let out = folder.path().join("out");
    /// let source = Checkpoint::open("fixtures/models/llama")?;
    /// let plan = || Plan::quantize(&source, &out, Format::MXFP4);
    /// let elsewhere = plan()?;
    /// let report = plan()?.run_shared(|parts| parts.into_iter().rev().map(|part| elsewhere.run_part(&part)))?;
    /// assert!(report.error.unwrap().snr_db() > 18.0);
    /// # Ok::<(), microscale::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// As [`run`](Self::run), or if the plan calibrates, which goes layer after layer. The first
    /// error among the parts ends the run. If a part never comes back, the error is
    /// [`Cancelled`](crate::ErrorKind::Cancelled).
    pub fn run_shared<I, E>(self, hand_out: impl FnOnce(Vec<PlanPart>) -> I) -> Result<Report, E>
    where
        I: IntoIterator<Item = Result<FinishedPart, E>>,
        E: From<Error>,
    {
        let mut failure = None;
        let report = self.share(|parts| {
            let outcomes = hand_out(parts).into_iter();
            outcomes.map_while(|outcome| outcome.map_err(|error| failure = Some(error)).ok())
        });
        failure.map_or_else(|| Ok(report?), Err)
    }

    fn share<I: Iterator<Item = FinishedPart>>(
        self,
        hand_out: impl FnOnce(Vec<PlanPart>) -> I,
    ) -> Result<Report> {
        ensure!(
            !self.summary.calibrated,
            Unsupported,
            "calibration goes layer after layer, so it cannot be shared among processes"
        );
        transact(self, |plan, transaction, tally| {
            transaction.allow_workers(plan.identity())?;
            let parts = plan.parts_from(tally.finished.tasks);
            plan.collect(&mut hand_out(parts), transaction, tally)?;
            transaction.complete(&Monitor::silent())
        })
    }

    /// Writes one part of an equal plan that is being [shared](Self::run_shared), on the current
    /// rayon pool.
    ///
    /// # Errors
    ///
    /// As [`run`](Self::run), if the plans or their sources differ, or if that run has ended.
    pub fn run_part(&self, part: &PlanPart) -> Result<FinishedPart> {
        let tasks = self.tasks_of(part)?;
        let writer = Writer::joining(&self.output, part.plan);
        let worker = Worker { plan: self, writer: &writer, monitor: &Monitor::silent() };
        let mut tally = Tally::new(&self.source);
        let written = worker.run(&self.tasks[tasks], &mut tally).and_then(|()| writer.flush());
        // A changed source file explains any other error, so it is reported first.
        self.source.stamps().check().and(written)?;
        Ok(FinishedPart { part: part.clone(), errors: tally.take_record() })
    }

    fn parts_from(&self, mut first: usize) -> Vec<PlanPart> {
        let left = self.tasks.get(first..).unwrap_or_default();
        let each = parts(left, short_part_len(self)).map(|part| {
            let tasks = first..first + part.len();
            first = tasks.end;
            PlanPart { plan: self.identity(), tasks }
        });
        each.collect()
    }

    fn tasks_of(&self, PlanPart { plan, tasks }: &PlanPart) -> Result<Range<usize>> {
        ensure!(
            *plan == self.identity() && self.tasks.get(tasks.clone()).is_some(),
            InvalidArgument,
            "a part is another plan's: the release, the options or the files of {} differ",
            self.source.path().display()
        );
        Ok(tasks.clone())
    }

    /// Records finished parts in plan order, so that neither the report nor the journal depends on
    /// which finishes first.
    fn collect(
        &self,
        finished: &mut dyn Iterator<Item = FinishedPart>,
        transaction: &Transaction<'_>,
        tally: &mut Tally,
    ) -> Result<()> {
        let mut early = BTreeMap::new();
        while tally.finished.tasks < self.tasks.len() {
            let Some(FinishedPart { part, errors }) = early.remove(&tally.finished.tasks) else {
                let next = finished.next();
                let next = next.ok_or_else(|| {
                    error!(Cancelled, "not all parts have come back from the workers")
                })?;
                early.insert(self.tasks_of(&next.part)?.start, next);
                continue;
            };
            tally.merge(errors);
            tally.finished.tasks = part.tasks.end;
            transaction.record(&tally.take_record())?;
        }
        Ok(())
    }
}

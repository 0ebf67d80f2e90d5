//! An ordered parallel map on the current rayon pool, whose results do not depend on the thread
//! count. Conversion, `compare` and `check` run their regions through it.

use std::collections::BTreeMap;
use std::sync::Mutex;

use rayon::prelude::*;

use crate::error::Result;

/// Runs `work` on each job, with one scratch value per thread, and hands the results to `collect`
/// in the order of the jobs. Jobs start in order too, so a disk is read from front to back. The
/// error is that of the first job that fails.
pub(super) fn in_order<J, R: Send, S: Default>(
    jobs: impl Iterator<Item = J> + Send,
    work: impl Fn(&mut S, J) -> Result<R> + Sync,
    collect: impl FnMut(R) + Send,
) -> Result<()> {
    const POISONED: &str = "no job panics";
    let queue = Mutex::new(Some(jobs.enumerate()));
    let finished = Mutex::new(ReorderBuffer { due: 0, early: BTreeMap::new(), collect });
    let worker = |_| {
        let mut scratch = S::default();
        let next = || queue.lock().expect(POISONED).as_mut()?.next();
        while let Some((number, job)) = next() {
            let result = work(&mut scratch, job).map_err(|error| {
                *queue.lock().expect(POISONED) = None;
                (number, error)
            })?;
            finished.lock().expect(POISONED).add(number, result);
        }
        Ok(())
    };
    let workers = (0..rayon::current_num_threads()).into_par_iter().with_max_len(1);
    let failures = workers.map(worker).filter_map(Result::err);
    failures.min_by_key(|(number, _)| *number).map_or(Ok(()), |(_, error)| Err(error))
}

/// Holds each result back until those of all earlier jobs have been collected.
struct ReorderBuffer<R, C> {
    due: usize,
    early: BTreeMap<usize, R>,
    collect: C,
}

impl<R, C: FnMut(R)> ReorderBuffer<R, C> {
    fn add(&mut self, number: usize, result: R) {
        self.early.insert(number, result);
        while let Some(result) = self.early.remove(&self.due) {
            (self.collect)(result);
            self.due += 1;
        }
    }
}

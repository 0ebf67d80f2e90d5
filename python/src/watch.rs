//! Long work, which shows its progress and ends on Ctrl-C.

use std::num::NonZeroUsize;
use std::ops::ControlFlow;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::OnceLock;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use anyhow::Result;
use microscale::Progress;
use pyo3::prelude::*;

use crate::errors::guarded;
use crate::threads::pool;

/// How often signals are looked for, and progress is shown.
const TICK: Duration = Duration::from_millis(100);

pub type Observer<'a> = &'a mut (dyn FnMut(Progress) -> ControlFlow<()> + Send);

#[derive(Default, FromPyObject)]
pub struct Watch {
    threads: Option<NonZeroUsize>,
    /// It is called with a stage, the work done and the total, and may raise.
    show: Option<Py<PyAny>>,
}

impl Watch {
    /// An exception cancels the work, and is raised once that has cleaned up.
    pub fn run<T: Send>(
        &self,
        py: Python<'_>,
        work: impl FnOnce(Observer<'_>) -> Result<T> + Send,
    ) -> PyResult<T> {
        let pool = pool(py, self.threads)?;
        let raised = OnceLock::new();
        let mut observer = self.observer(&raised);
        let outcome = py.detach(|| {
            let (sender, receiver) = mpsc::channel();
            pool.in_place_scope(|scope| {
                scope.spawn(move |_| _ = sender.send(guarded(|| work(&mut observer))));
                loop {
                    match receive(&receiver) {
                        Ok(outcome) => return outcome,
                        Err(interruption) => _ = raised.set(interruption),
                    }
                }
            })
        });
        raised.into_inner().map_or(outcome, Err)
    }

    fn observer<'a>(
        &'a self,
        raised: &'a OnceLock<PyErr>,
    ) -> impl FnMut(Progress) -> ControlFlow<()> + Send + 'a {
        let mut last = None::<Progress>;
        let mut shown_at = Instant::now();
        move |progress| {
            let Progress { stage, done, total, .. } = progress;
            let is_due = last != Some(progress)
                && (last.is_none_or(|last| last.stage != stage)
                    || done == total
                    || shown_at.elapsed() >= TICK);
            if let Some(show) = self.show.as_ref().filter(|_| is_due && raised.get().is_none()) {
                if let Err(error) =
                    Python::attach(|py| show.call1(py, (stage, done, total)).map(drop))
                {
                    _ = raised.set(error);
                }
                (last, shown_at) = (Some(progress), Instant::now());
            }
            if raised.get().is_some() { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        }
    }
}

/// For work that cannot be cancelled and has nothing to clean up: Ctrl-C leaves it behind.
pub fn abandonable<T: Send + 'static>(
    py: Python<'_>,
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> PyResult<T> {
    let outcome = py.detach(|| {
        let (sender, receiver) = mpsc::channel();
        // The interpreter may be gone by its end, so that it must not make an exception itself.
        let caught = || catch_unwind(AssertUnwindSafe(work));
        std::thread::Builder::new().spawn(move || _ = sender.send(caught()))?;
        receive(&receiver)
    });
    let outcome = outcome?;
    guarded(|| outcome.unwrap_or_else(|panic| resume_unwind(panic)))
}

/// Waits for a value, unless a signal's handler raises first.
fn receive<T>(receiver: &Receiver<T>) -> PyResult<T> {
    loop {
        match receiver.recv_timeout(TICK) {
            Ok(value) => return Ok(value),
            Err(RecvTimeoutError::Timeout) => Python::attach(|py| py.check_signals())?,
            Err(RecvTimeoutError::Disconnected) => unreachable!("the work always sends"),
        }
    }
}

//! Running long work on other threads, while the calling one shows its progress and handles Ctrl-C.

use std::num::NonZeroUsize;
use std::ops::ControlFlow;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::OnceLock;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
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
pub struct Callbacks {
    threads: Option<NonZeroUsize>,
    /// The progress callback. It takes a stage, the work done and the total, and may raise.
    show: Option<Py<PyAny>>,
}

impl Callbacks {
    /// An exception cancels the work, and is raised once that has cleaned up.
    pub fn run<T: Send>(
        &self,
        py: Python<'_>,
        work: impl FnOnce(Observer<'_>) -> Result<T> + Send,
    ) -> PyResult<T> {
        let mut workers = pool(py, self.threads)?;
        if self.show.is_some() && self.threads.is_none() {
            // They wait for `show`, which may have work of its own for the shared pool.
            workers = pool(py, NonZeroUsize::new(workers.current_num_threads()))?;
        }
        let raised = OnceLock::new();
        let outcome = py.detach(|| {
            let (sender, receiver) = mpsc::channel();
            let mut observer = self.observer(sender.clone(), &raised);
            workers.in_place_scope(|scope| {
                scope.spawn(move |_| _ = sender.send(Event::Done(guarded(|| work(&mut observer)))));
                loop {
                    match receive(&receiver) {
                        Ok(Event::Done(outcome)) => return outcome,
                        Ok(Event::Progress(progress, _waiting)) => {
                            _ = self.show(progress).map_err(|error| raised.set(error))
                        }
                        Err(interruption) => _ = raised.set(interruption),
                    }
                }
            })
        });
        raised.into_inner().map_or(outcome, Err)
    }

    fn show(&self, Progress { stage, done, total, .. }: Progress) -> PyResult<()> {
        Python::attach(|py| {
            self.show.iter().try_for_each(|show| show.call1(py, (stage, done, total)).map(drop))
        })
    }

    fn observer<'a, T: Send + 'a>(
        &'a self,
        events: Sender<Event<T>>,
        raised: &'a OnceLock<PyErr>,
    ) -> impl FnMut(Progress) -> ControlFlow<()> + Send + 'a {
        let mut last = None::<Progress>;
        let mut shown_at = Instant::now();
        move |progress| {
            let is_due = last != Some(progress)
                && (last.is_none_or(|last| last.stage != progress.stage)
                    || progress.done == progress.total
                    || shown_at.elapsed() >= TICK);
            if is_due && self.show.is_some() && raised.get().is_none() {
                let (waiting, shown) = mpsc::channel();
                _ = events.send(Event::Progress(progress, waiting));
                _ = shown.recv();
                (last, shown_at) = (Some(progress), Instant::now());
            }
            if raised.get().is_some() { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        }
    }
}

/// What the work tells the thread that called for it.
enum Event<T> {
    /// The work goes on once the sender is dropped.
    Progress(Progress, Sender<()>),
    Done(PyResult<T>),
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

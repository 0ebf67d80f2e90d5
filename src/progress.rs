//! Progress reporting and cancellation for long calls, such as quantizing and calibrating.

use std::ops::ControlFlow;
use std::sync::Mutex;

use crate::error::{Result, ensure};

/// How far a long call has come.
///
/// Calls that take an observer give it one of these many times a second, one at a time, from any
/// thread. If it returns [`ControlFlow::Break`], the call cleans up and fails with
/// [`ErrorKind::Cancelled`](crate::ErrorKind::Cancelled).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Progress {
    /// The current stage, as a word to display. Each stage counts from zero.
    pub stage: &'static str,
    /// The work done in this stage, in units that take about equally long.
    pub done: u64,
    /// The work of the whole stage.
    pub total: u64,
}

type Observer<'a> = Box<dyn FnMut(Progress) -> ControlFlow<()> + Send + 'a>;

/// Counts work from any thread and calls the observer. Updates fail if the observer cancels.
#[doc(hidden)]
#[allow(missing_debug_implementations, reason = "it holds a closure")]
pub struct Monitor<'a>(Mutex<State<'a>>);

struct State<'a> {
    progress: Progress,
    observer: Observer<'a>,
}

impl<'a> Monitor<'a> {
    pub fn new(observer: impl FnMut(Progress) -> ControlFlow<()> + Send + 'a) -> Self {
        let progress = Progress { stage: "starting", done: 0, total: 0 };
        Self(Mutex::new(State { progress, observer: Box::new(observer) }))
    }

    pub fn silent() -> Self {
        Self::new(|_| ControlFlow::Continue(()))
    }

    pub fn start(&self, stage: &'static str, total: u64) -> Result<()> {
        self.update(|progress| *progress = Progress { stage, done: 0, total })
    }

    pub fn advance(&self, work: u64) -> Result<()> {
        self.update(|progress| progress.done += work)
    }

    fn update(&self, change: impl FnOnce(&mut Progress)) -> Result<()> {
        let State { progress, observer } =
            &mut *self.0.lock().expect("the observer does not panic");
        change(progress);
        ensure!(observer(*progress).is_continue(), Cancelled, "cancelled");
        Ok(())
    }
}

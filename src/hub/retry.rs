//! Retrying Hub requests after transient failures, with exponential backoff.

use std::thread;
use std::time::Duration;

use crate::error::{Error, Result};

const ATTEMPTS: u32 = 5;
const FIRST_PAUSE: Duration = Duration::from_millis(500);
/// The Hub renews its quotas every five minutes. A server that asks for more is given up on.
const LONGEST_PAUSE: Duration = Duration::from_secs(310);

/// A failed attempt, classified by whether to retry.
pub(super) enum Failure {
    /// A retry would fail the same way.
    Permanent(Error),
    /// A retry may succeed. `pause` is the wait that the server asked for, if any.
    Transient { error: Error, pause: Option<Duration> },
    /// The download got further than any attempt before it, which resets the count of failures.
    Progressed,
}

impl Failure {
    pub fn transient(error: Error) -> Self {
        Self::Transient { error, pause: None }
    }
}

impl<E: Into<Error>> From<E> for Failure {
    fn from(error: E) -> Self {
        Self::Permanent(error.into())
    }
}

/// Calls `attempt` until it succeeds, doubling the pause after each failure in a row.
pub(super) fn with_retries<T>(mut attempt: impl FnMut() -> Result<T, Failure>) -> Result<T> {
    let mut failures = 0;
    loop {
        match attempt() {
            Ok(value) => return Ok(value),
            Err(Failure::Permanent(error)) => return Err(error),
            Err(Failure::Progressed) => failures = 0,
            Err(Failure::Transient { error, pause }) => {
                let pause = pause.unwrap_or(FIRST_PAUSE * (1 << failures));
                failures += 1;
                if failures == ATTEMPTS || pause > LONGEST_PAUSE {
                    return Err(error);
                }
                thread::sleep(pause);
            }
        }
    }
}

//! Trying again after a failure that may pass.

use std::thread;
use std::time::Duration;

use crate::error::{Error, Result};

const ATTEMPTS: u32 = 5;
const FIRST_PAUSE: Duration = Duration::from_millis(500);
/// The Hub renews its quotas every five minutes. A server that asks for more is given up on.
const LONGEST_PAUSE: Duration = Duration::from_secs(310);

pub(super) enum Failure {
    /// Trying again would end the same way.
    Lasting(Error),
    /// It may pass, after the pause that the server asks for, if it does.
    Passing { error: Error, pause: Option<Duration> },
    /// The attempt got further than any before it, so it does not count.
    Partway,
}

impl Failure {
    pub fn passing(error: Error) -> Self {
        Self::Passing { error, pause: None }
    }
}

impl<E: Into<Error>> From<E> for Failure {
    fn from(error: E) -> Self {
        Self::Lasting(error.into())
    }
}

/// Doubles the pause after each failure in a row.
pub(super) fn with_retries<T>(mut attempt: impl FnMut() -> Result<T, Failure>) -> Result<T> {
    let mut failures = 0;
    loop {
        match attempt() {
            Ok(value) => return Ok(value),
            Err(Failure::Lasting(error)) => return Err(error),
            Err(Failure::Partway) => failures = 0,
            Err(Failure::Passing { error, pause }) => {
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

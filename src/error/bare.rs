//! An error without an allocator, which has no room for a message.

use core::fmt;

use super::ErrorKind;

/// A wrong argument. With the feature `std`, it also has a message.
#[derive(Debug)]
pub struct Error(ErrorKind);

impl Error {
    /// The class of failure.
    pub fn kind(&self) -> ErrorKind {
        self.0
    }

    pub(crate) fn new(kind: ErrorKind, _cause: impl fmt::Display) -> Self {
        Self(kind)
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}", self.0)
    }
}

impl core::error::Error for Error {}

//! The `no_std` version of `Error`: only an `ErrorKind`, since a message would need an allocator.

use core::fmt;

use super::ErrorKind;

/// An error from a wrong argument. With the feature `std`, it also has a message.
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

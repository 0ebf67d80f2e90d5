//! The crate's one error type, its `ErrorKind`, and the `error!` and `ensure!` macros that build
//! it.

#[cfg_attr(not(feature = "std"), path = "bare.rs")]
mod located;

pub use located::*;

/// A result whose error is this crate's [`Error`].
pub type Result<T, E = Error> = core::result::Result<T, E>;

/// What went wrong, in terms that a program can act on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// An argument or option is wrong: an unknown name, a pattern that matches nothing.
    InvalidArgument,
    /// Shapes or lengths do not fit each other.
    Shape,
    /// A file, tensor or model does not exist.
    NotFound,
    /// The output exists, and was not to be replaced.
    AlreadyExists,
    /// A file is truncated, malformed, ambiguous or past a limit.
    InvalidFile,
    /// The input is valid, but this scheme, layout or architecture cannot serve the request.
    Unsupported,
    /// A value is NaN or infinite, or would become so.
    NonFinite,
    /// The operating system or the network failed.
    Io,
    /// The caller stopped the work.
    Cancelled,
}

/// Builds an [`Error`] from the name of its kind and a format string.
macro_rules! error {
    ($kind:ident, $($cause:tt)+) => {
        $crate::Error::new($crate::ErrorKind::$kind, format_args!($($cause)+))
    };
}

/// Returns an error unless the condition holds.
macro_rules! ensure {
    ($condition:expr, $kind:ident, $($cause:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            return Err($crate::error::error!($kind, $($cause)+));
        }
    };
}

pub(crate) use {ensure, error};

//! The `std` version of `Error`: a message, with the file and the tensor that it is about, which
//! callers attach through `Locate`.

use std::fmt::{self, Write as _};
use std::io;
use std::panic::AssertUnwindSafe;
use std::path::{Path, PathBuf};

use super::{ErrorKind, Result};

/// An error that names the file, the tensor and the cause, as far as they apply.
///
/// The message is one line. Control characters, which a file can smuggle in through its tensor
/// names, are escaped. It includes the words of its [source](std::error::Error::source), which
/// is the operating system's [`io::Error`] if there is one.
///
/// ```
/// use microscale::{Checkpoint, ErrorKind};
///
/// let error = Checkpoint::open("no/such/model").unwrap_err();
/// assert_eq!(error.kind(), ErrorKind::NotFound);
/// assert_eq!((error.file(), error.tensor()), (Some("no/such/model".as_ref()), None));
/// assert!(error.to_string().starts_with("no/such/model: "));
/// ```
pub struct Error(Box<Details>);

struct Details {
    kind: ErrorKind,
    file: Option<PathBuf>,
    tensor: Option<String>,
    cause: String,

    /// The underlying I/O error. It is never mutated, so no panic can leave it half changed.
    source: Option<AssertUnwindSafe<io::Error>>,
}

impl Error {
    /// The class of failure.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// The file or folder that the error is about, if any.
    pub fn file(&self) -> Option<&Path> {
        self.0.file.as_deref()
    }

    /// The name of the tensor that the error is about, if any.
    pub fn tensor(&self) -> Option<&str> {
        self.0.tensor.as_deref()
    }

    pub(crate) fn cause(&self) -> &str {
        &self.0.cause
    }

    #[cold]
    pub(crate) fn new(kind: ErrorKind, cause: impl fmt::Display) -> Self {
        let cause = cause.to_string();
        Self(Box::new(Details { kind, file: None, tensor: None, cause, source: None }))
    }

    /// Names a file, unless a more exact one is named already.
    pub(crate) fn in_file(mut self, path: &Path) -> Self {
        self.0.file.get_or_insert_with(|| path.to_owned());
        self
    }

    /// Names a tensor, unless one is named already.
    pub(crate) fn in_tensor(mut self, name: &str) -> Self {
        self.0.tensor.get_or_insert_with(|| name.to_owned());
        self
    }

    /// Adds context before and after the message.
    pub(crate) fn wrap_message(mut self, before: &str, after: &str) -> Self {
        self.0.cause = format!("{before}{}{after}", self.0.cause);
        self
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Details { file, tensor, cause, .. } = &*self.0;
        if let Some(file) = file {
            write!(f, "{}: ", Printable(&file.to_string_lossy()))?;
        }
        if let Some(tensor) = tensor {
            write!(f, "tensor `{}`: ", Printable(tensor))?;
        }
        write!(f, "{}", Printable(cause))
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {self}", self.0.kind)
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        Some(&self.0.source.as_ref()?.0)
    }
}

impl From<io::Error> for Error {
    fn from(source: io::Error) -> Self {
        let missing = source.kind() == io::ErrorKind::NotFound;
        let mut error =
            Self::new(if missing { ErrorKind::NotFound } else { ErrorKind::Io }, &source);
        error.0.source = Some(AssertUnwindSafe(source));
        error
    }
}

/// Attaches a file or tensor name to an error. The innermost call wins, being the most exact.
pub(crate) trait Locate<T> {
    fn in_file(self, path: &Path) -> Result<T>;
    fn in_tensor(self, name: &str) -> Result<T>;
}

impl<T, E: Into<Error>> Locate<T> for Result<T, E> {
    fn in_file(self, path: &Path) -> Result<T> {
        self.map_err(|error| error.into().in_file(path))
    }

    fn in_tensor(self, name: &str) -> Result<T> {
        self.map_err(|error| error.into().in_tensor(name))
    }
}

/// Text from a file, shown with its control characters escaped.
pub(crate) struct Printable<'a>(pub &'a str);

impl fmt::Display for Printable<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.chars().try_for_each(|c| match c.is_control() {
            true => c.escape_default().fmt(f),
            false => f.write_char(c),
        })
    }
}

//! Errors and panics, as Python's built-in exceptions.

use std::error::Error as _;
use std::fmt::Display;
use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;
use std::str::FromStr;

use anyhow::Result;
use microscale::cli::advice::with_keywords;
use microscale::{Error, ErrorKind};
use pyo3::exceptions::{
    PyFileExistsError, PyFileNotFoundError, PyKeyError, PyMemoryError, PyOSError, PyRuntimeError,
    PyValueError,
};
use pyo3::prelude::*;

/// Runs `work`, and turns its errors and panics into Python exceptions.
pub fn guarded<T>(work: impl FnOnce() -> Result<T>) -> PyResult<T> {
    let outcome = catch_unwind(AssertUnwindSafe(work)).map_err(|panic| {
        let words = panic.downcast_ref::<String>().map(String::as_str);
        let words = words.or(panic.downcast_ref::<&str>().copied()).unwrap_or_default();
        PyRuntimeError::new_err(format!("microscale has a bug, please report it: {words}"))
    });
    outcome?.map_err(exception)
}

pub fn parse<T: FromStr<Err: Display>>(text: &str) -> PyResult<T> {
    text.parse().map_err(|error: T::Err| PyValueError::new_err(error.to_string()))
}

/// Establishes that a result has room, as running short would abort the interpreter. An input
/// tells nothing of that: a broadcast array of any shape is a few bytes.
pub fn check_room(len: usize, bytes_each: usize) -> PyResult<()> {
    const SURELY_GRANTED: usize = 1 << 26;
    let bytes = len.saturating_mul(bytes_each);
    let mut room = Vec::<u8>::new();
    let is_granted = bytes < SURELY_GRANTED || room.try_reserve_exact(bytes).is_ok();
    std::hint::black_box(room);
    match is_granted {
        true => Ok(()),
        false => Err(PyMemoryError::new_err(format!("not enough memory for {bytes} bytes"))),
    }
}

fn exception(error: anyhow::Error) -> PyErr {
    if let Some(error) = error.downcast_ref::<Error>() {
        return Python::attach(|py| of_library(py, error));
    }
    if let Some(source) = error.downcast_ref::<io::Error>() {
        return io::Error::new(source.kind(), format!("{error:#}")).into();
    }
    error.downcast().unwrap_or_else(|other| PyValueError::new_err(format!("{other:#}")))
}

fn of_library(py: Python<'_>, error: &Error) -> PyErr {
    let message = with_keywords(error);
    let source = error.source().and_then(|source| source.downcast_ref::<io::Error>());
    let raised = match (error.kind(), source) {
        (ErrorKind::NotFound, _) => PyFileNotFoundError::new_err(message),
        (ErrorKind::AlreadyExists, _) => PyFileExistsError::new_err(message),
        (ErrorKind::Io, Some(source)) => io::Error::new(source.kind(), message).into(),
        (ErrorKind::Io, None) => PyOSError::new_err(message),
        (ErrorKind::Cancelled, _) => PyRuntimeError::new_err(message),
        _ => PyValueError::new_err(message),
    };
    if let Some(number) = source.and_then(io::Error::raw_os_error) {
        _ = raised.value(py).setattr("errno", number);
    }
    with_place(py, raised, error.file(), error.tensor())
}

pub fn missing_tensor(py: Python<'_>, error: &Error, name: &str) -> PyErr {
    with_place(py, PyKeyError::new_err(error.to_string()), error.file(), Some(name))
}

fn with_place(py: Python<'_>, raised: PyErr, file: Option<&Path>, tensor: Option<&str>) -> PyErr {
    let value = raised.value(py);
    let set = value
        .setattr("file", file.map(Path::as_os_str))
        .and_then(|()| value.setattr("tensor", tensor));
    set.err().unwrap_or(raised)
}

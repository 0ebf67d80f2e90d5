//! Calling Python from a runner. Python runs on a thread of its own, and asks the calling one for
//! whatever only that has borrowed: to show progress, and to write a layer.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Mutex;
use std::sync::mpsc::{self, Sender};

use microscale::model::external::{LayerResult, Monitor, failure};
use microscale::{Error, ErrorKind, Result};
use pyo3::exceptions::{PyArithmeticError, PyBaseException, PyMemoryError, PyOSError};
use pyo3::prelude::*;

use crate::solver::Layer;
use crate::threads::STACK_BYTES;

const STAGES: [&str; 4] = ["sampling", "measuring", "surveying", "calibrating"];

enum Request {
    Start(&'static str, u64),
    Advance(u64),
    Finish(LayerResult),
}

/// Python's end of a call. Its methods raise if the work is cancelled.
#[pyclass(frozen, module = "microscale._native")]
pub struct Link(Sender<Option<(Request, Sender<Result<()>>)>>);

#[pymethods]
impl Link {
    fn start(&self, py: Python<'_>, stage: &str, total: u64) -> PyResult<()> {
        let stage = STAGES.into_iter().find(|known| *known == stage).expect("it is listed");
        trim_heap();
        self.ask(py, Request::Start(stage, total))
    }

    fn advance(&self, py: Python<'_>, work: u64) -> PyResult<()> {
        self.ask(py, Request::Advance(work))
    }

    fn finish(&self, py: Python<'_>, layer: &Layer) -> PyResult<()> {
        self.ask(py, Request::Finish(layer.take())).inspect(|()| trim_heap())
    }
}

impl Link {
    fn ask(&self, py: Python<'_>, request: Request) -> PyResult<()> {
        let answer = py.detach(|| {
            let (sender, receiver) = mpsc::channel();
            _ = self.0.send(Some((request, sender)));
            receiver.recv().unwrap_or_else(|_| Err(failure(ErrorKind::Cancelled, "cancelled")))
        });
        answer.map_err(carried)
    }
}

/// Returns freed memory to the system. glibc's holes would otherwise add up from layer to layer.
fn trim_heap() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    #[expect(unsafe_code, reason = "the standard library has no way to trim its allocator")]
    // SAFETY: it takes no pointer, locks the allocator itself, and touches only what is free.
    unsafe {
        libc::malloc_trim(0)
    };
}

/// Runs `call`, and serves its requests until it ends.
pub fn converse<T: Send>(
    monitor: &Monitor<'_>,
    finish_layer: &mut dyn FnMut(LayerResult) -> Result<()>,
    call: impl FnOnce(Python<'_>, Link) -> PyResult<T> + Send,
) -> Result<T> {
    let (sender, receiver) = mpsc::channel();
    let run = move || {
        let outcome =
            catch_unwind(AssertUnwindSafe(|| attached(|py| call(py, Link(sender.clone())))));
        _ = sender.send(None);
        outcome
    };
    std::thread::scope(|scope| {
        let python =
            std::thread::Builder::new().stack_size(STACK_BYTES).spawn_scoped(scope, run)?;
        for (request, answer) in receiver.into_iter().map_while(|request| request) {
            _ = answer.send(match request {
                Request::Start(stage, total) => monitor.start(stage, total),
                Request::Advance(work) => monitor.advance(work),
                Request::Finish(layer) => finish_layer(layer),
            });
        }
        python.join().flatten().unwrap_or_else(|panic| resume_unwind(panic))
    })
}

/// An error of the library's, on its way through Python.
#[pyclass(frozen)]
struct Carried(Mutex<Option<Error>>);

/// An exception that no model's `except Exception` catches, and that [`attached`] unpacks.
pub fn carried(error: Error) -> PyErr {
    PyBaseException::new_err((Carried(Mutex::new(Some(error))),))
}

/// Runs `call` with the GIL, and turns its exception into an error.
pub fn attached<T>(call: impl FnOnce(Python<'_>) -> PyResult<T>) -> Result<T> {
    Python::attach(|py| {
        call(py).map_err(|raised| unpacked(py, &raised).unwrap_or_else(|| described(py, &raised)))
    })
}

fn unpacked(py: Python<'_>, raised: &PyErr) -> Option<Error> {
    let argument = raised.value(py).getattr("args").ok()?.get_item(0).ok()?;
    argument.cast::<Carried>().ok()?.get().0.lock().ok()?.take()
}

fn described(py: Python<'_>, raised: &PyErr) -> Error {
    let kind = if raised.is_instance_of::<PyArithmeticError>(py) {
        ErrorKind::NonFinite
    } else if raised.is_instance_of::<PyMemoryError>(py) || raised.is_instance_of::<PyOSError>(py) {
        ErrorKind::Io
    } else {
        ErrorKind::Unsupported
    };
    failure(kind, &raised.value(py).to_string())
}

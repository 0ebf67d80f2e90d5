//! The extension's rayon thread pool, which survives a fork, and running work without the GIL.

use std::num::NonZeroUsize;
use std::sync::{Arc, Mutex, Once, PoisonError};

use pyo3::exceptions::PyOSError;
use pyo3::prelude::*;
use rayon::{ThreadPool, ThreadPoolBuilder};

use crate::errors::guarded;

/// The library starts no task for so few values, and they take less time than waking a thread.
pub const FEW_VALUES: usize = 1 << 14;
/// As much as the main thread has, on which the command makes its plans.
pub const STACK_BYTES: usize = 8 << 20;

/// The shared pool. Unlike rayon's global one, it can be resized, and made anew in a forked child.
static SHARED: Mutex<Option<Pool>> = Mutex::new(None);

struct Pool {
    process: u32,
    threads: Arc<ThreadPool>,
}

impl Pool {
    /// Zero threads are as many as there are cores.
    fn new(threads: usize) -> PyResult<Self> {
        let built = ThreadPoolBuilder::new().num_threads(threads).stack_size(STACK_BYTES).build();
        let threads = built.map_err(|error| PyOSError::new_err(error.to_string()))?;
        Ok(Self { process: std::process::id(), threads: Arc::new(threads) })
    }

    fn is_inherited(&self) -> bool {
        self.process != std::process::id()
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        // A child has none of its parent's threads, and must not wait for a lock that one held.
        if self.is_inherited() {
            std::mem::forget(self.threads.clone());
        }
    }
}

/// The shared pool, or one of its own for a call that names a size.
pub fn pool(_holds_off_forks: Python<'_>, size: Option<NonZeroUsize>) -> PyResult<Arc<ThreadPool>> {
    if let Some(size) = size {
        return Ok(Pool::new(size.get())?.threads.clone());
    }
    let mut shared = SHARED.lock().unwrap_or_else(PoisonError::into_inner);
    let pool = match shared.take() {
        Some(pool) if pool.is_inherited() => Pool::new(pool.threads.current_num_threads())?,
        Some(pool) => pool,
        None => Pool::new(0)?,
    };
    Ok(shared.insert(pool).threads.clone())
}

/// Does work on `len` values, without the GIL unless they are few.
pub fn compute<T: Send>(
    py: Python<'_>,
    len: usize,
    work: impl FnOnce() -> anyhow::Result<T> + Send,
) -> PyResult<T> {
    if len <= FEW_VALUES {
        keep_work_on_its_thread();
        return guarded(work);
    }
    let pool = pool(py, None)?;
    guarded(|| py.detach(|| pool.install(work)))
}

/// Outside of our pools the library would share its work with rayon's global one, unless that has
/// a single thread. Only the command has a use for it, and calls none of this.
pub fn keep_work_on_its_thread() {
    static DONE: Once = Once::new();
    DONE.call_once(|| _ = ThreadPoolBuilder::new().num_threads(1).build_global());
}

#[pyfunction]
pub fn set_num_threads(count: NonZeroUsize) -> PyResult<()> {
    *SHARED.lock().unwrap_or_else(PoisonError::into_inner) = Some(Pool::new(count.get())?);
    Ok(())
}

#[pyfunction]
pub fn get_num_threads(py: Python<'_>) -> PyResult<usize> {
    Ok(pool(py, None)?.current_num_threads())
}

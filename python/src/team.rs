//! Running quantized matrix products on torch's own OpenMP threads.
//!
//! After each of torch's operators they spin for milliseconds. So between two such operators, a
//! pool of ours would wait for the cores, and gain nothing over one thread.
#![expect(unsafe_code, reason = "torch has loaded the runtime, so it is found and called by hand")]

use std::ffi::{c_uint, c_void};
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::{LazyLock, Mutex, PoisonError};

use microscale::ndarray::{Array2, Axis};
use microscale::{Batch, MxTensor, Result};

use crate::threads::keep_work_on_its_thread;

/// GNU's entry to a parallel region, which LLVM's and Intel's runtimes have too.
type Parallel = unsafe extern "C" fn(extern "C" fn(*mut c_void), *mut c_void, c_uint, c_uint);
type Work<'a> = &'a (dyn Fn() + Sync);

/// A band of rows is a multiple of those that the kernel takes at once.
const ROW_GROUP: usize = 64;

/// The process that imported the module. A forked child has none of the runtime's threads.
pub static FIRST_PROCESS: LazyLock<u32> = LazyLock::new(std::process::id);

#[derive(Clone, Copy)]
pub struct Team {
    parallel: Parallel,
    threads: u16,
}

impl Team {
    /// `None` where torch has no such threads.
    pub fn of(threads: u16) -> Option<Self> {
        static PARALLEL: LazyLock<Option<Parallel>> = LazyLock::new(find);
        let parallel = PARALLEL.filter(|_| *FIRST_PROCESS == std::process::id())?;
        Some(Self { parallel, threads: threads.max(1) })
    }

    /// As [`MxTensor::linear_into`].
    pub fn linear_into(self, weights: &MxTensor, x: &Batch, y: &mut Array2<f32>) -> Result<()> {
        let len =
            y.ncols().div_ceil(2 * usize::from(self.threads)).max(1).next_multiple_of(ROW_GROUP);
        let bands = Mutex::new(y.axis_chunks_iter_mut(Axis(1), len).enumerate());
        let next = || bands.lock().unwrap_or_else(PoisonError::into_inner).next();
        self.on_each_thread(|| {
            while let Some((band, mut y)) = next() {
                let rows = band * len..band * len + y.ncols();
                weights.slice_outer(rows)?.linear_into(x, &mut y)?;
            }
            Ok(())
        })
    }

    fn on_each_thread(self, work: impl Fn() -> Result<()> + Sync) -> Result<()> {
        keep_work_on_its_thread();
        let outcomes = Mutex::new(Vec::new());
        let caught = || {
            let outcome = catch_unwind(AssertUnwindSafe(&work));
            outcomes.lock().unwrap_or_else(PoisonError::into_inner).push(outcome);
        };
        let mut caught: Work<'_> = &caught;
        // SAFETY: the call returns only once every thread is done with the work, which may be
        // shared and never unwinds.
        unsafe { (self.parallel)(enter, (&raw mut caught).cast(), self.threads.into(), 0) };
        let outcomes = outcomes.into_inner().unwrap_or_else(PoisonError::into_inner);
        outcomes.into_iter().try_for_each(|end| end.unwrap_or_else(|panic| resume_unwind(panic)))
    }
}

extern "C" fn enter(work: *mut c_void) {
    // SAFETY: the runtime hands on the pointer that it was given, to work that is still alive.
    let work = unsafe { *work.cast::<Work<'_>>() };
    work();
}

#[cfg(unix)]
fn find() -> Option<Parallel> {
    // SAFETY: the name ends in a zero, and every runtime that has it gives it this signature.
    unsafe { std::mem::transmute(libc::dlsym(libc::RTLD_DEFAULT, c"GOMP_parallel".as_ptr())) }
}

#[cfg(not(unix))]
fn find() -> Option<Parallel> {
    None
}

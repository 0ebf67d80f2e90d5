//! Threads that stay awake between an engine's products. Those take microseconds, which is less
//! than rayon needs to wake a thread.

use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, RwLock};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use rayon::prelude::*;

/// How long a worker looks for the next job before it sleeps. It gives way to any other thread.
const SPIN_TIME: Duration = Duration::from_micros(300);

type Job<'a> = &'a (dyn Fn() + Sync);

/// A thread, and the flag that calls it.
type Worker = (Thread, Arc<AtomicBool>);

/// The workers, after the process that started them.
static WORKERS: Mutex<(u32, Vec<Worker>)> = Mutex::new((0, Vec::new()));
/// Workers hold it for reading as long as they run it.
static JOB: RwLock<Option<Job<'static>>> = RwLock::new(None);
static HAS_PANICKED: AtomicBool = AtomicBool::new(false);

/// Runs `job` on this thread, and on as many of `threads - 1` others as come in time. So it must
/// take its tasks from a queue.
pub(super) fn run(threads: usize, job: Job<'_>) {
    if threads <= 1 {
        return job();
    }
    let Some((mut guard, mut slot)) =
        WORKERS.try_lock().ok().and_then(|guard| Some((guard, JOB.try_write().ok()?)))
    else {
        // Another caller has the workers.
        return (0..threads).into_par_iter().for_each(|_| job());
    };
    let (process, workers) = &mut *guard;
    if std::mem::replace(process, std::process::id()) != *process {
        // A fork leaves threads behind.
        workers.clear();
    }
    workers.extend((workers.len() + 1..threads).map_while(|_| start_worker()));

    #[expect(unsafe_code, reason = "the workers outlive what the job borrows")]
    // SAFETY: the job is taken back below, before anything can return or unwind, and under the lock
    // that workers hold while they use it.
    let lent = unsafe { std::mem::transmute::<Job<'_>, Job<'static>>(job) };
    *slot = Some(lent);
    drop(slot);
    for (thread, is_called) in workers.iter().take(threads - 1) {
        is_called.store(true, Ordering::Release);
        thread.unpark();
    }
    let outcome = panic::catch_unwind(AssertUnwindSafe(job));
    // Blocking would put this thread to sleep.
    while JOB.try_write().map(|mut slot| *slot = None).is_err() {
        thread::yield_now();
    }

    let has_panicked = HAS_PANICKED.swap(false, Ordering::Relaxed);
    drop(guard);
    outcome.unwrap_or_else(|payload| panic::resume_unwind(payload));
    assert!(!has_panicked, "a worker thread panicked");
}

fn start_worker() -> Option<Worker> {
    let is_called = Arc::new(AtomicBool::new(false));
    let own = Arc::clone(&is_called);
    let worker = thread::Builder::new().name("microscale-spin".into()).spawn(move || serve(&own));
    Some((worker.ok()?.thread().clone(), is_called))
}

fn serve(is_called: &AtomicBool) {
    loop {
        let idle_since = Instant::now();
        while !is_called.swap(false, Ordering::Acquire) {
            if idle_since.elapsed() < SPIN_TIME { thread::yield_now() } else { thread::park() }
        }
        if let Ok(slot) = JOB.try_read()
            && let Some(job) = *slot
            && panic::catch_unwind(AssertUnwindSafe(job)).is_err()
        {
            HAS_PANICKED.store(true, Ordering::Relaxed);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::AtomicUsize;

    use super::*;

    #[test]
    fn every_task_is_done_on_return_whoever_else_calls_or_panics() {
        let caller = |round: usize| {
            let (next, done) = (AtomicUsize::new(0), AtomicUsize::new(0));
            let fails = round.is_multiple_of(100);
            let job = || {
                while let task @ ..16 = next.fetch_add(1, Ordering::Relaxed) {
                    thread::yield_now();
                    assert!(!(fails && task == 9));
                    done.fetch_add(1, Ordering::Relaxed);
                }
            };
            let outcome = panic::catch_unwind(|| run(1 + round % 3 * 2, &job));
            assert_eq!((outcome.is_err(), done.into_inner() < 16), (fails, fails));
        };
        thread::scope(|scope| {
            for _ in 0..3 {
                scope.spawn(|| (0..500).for_each(caller));
            }
        });
    }
}

//! Choosing rows, and timing them.

use std::sync::Mutex;
use std::time::Instant;

use rayon::{ThreadPool, ThreadPoolBuilder};

const ROUNDS: usize = 9;

pub fn has_flag(flag: &str) -> bool {
    std::env::args().any(|word| word == flag)
}

pub fn wanted(name: &str) -> bool {
    std::env::args().skip(1).filter(|word| !word.starts_with("--")).all(|word| name.contains(&word))
}

/// Prints the best time of `work` over the best time of `baseline`.
pub fn row(name: &str, against: &str, mut baseline: impl FnMut(), mut work: impl FnMut()) {
    if !wanted(name) {
        return;
    }
    let time = |run: &mut dyn FnMut()| {
        let start = Instant::now();
        run();
        start.elapsed().as_secs_f64() * 1e3
    };
    let mut base = f64::MAX;
    let mut entry = f64::MAX;
    for _ in 0..ROUNDS {
        base = base.min(time(&mut baseline));
        entry = entry.min(time(&mut work));
        // A second is long enough to measure once.
        if entry > 1e3 {
            break;
        }
    }
    println!("{name:<44} {:>5.2} x {against:<12} {entry:>7.2} ms", entry / base);
}

pub struct Pools {
    pub one: ThreadPool,
    two: ThreadPool,
}

impl Pools {
    pub fn new() -> Self {
        let pool = |threads| ThreadPoolBuilder::new().num_threads(threads).build().unwrap();
        Self { one: pool(1), two: pool(2) }
    }

    /// Prints how many times as fast two threads are.
    pub fn speedup(&self, name: &str, work: impl FnMut() + Send) {
        let work = Mutex::new(work);
        let on = |pool: &ThreadPool| pool.install(|| work.lock().unwrap()());
        row(&format!("threads: {name}"), "two threads", || on(&self.two), || on(&self.one));
    }
}

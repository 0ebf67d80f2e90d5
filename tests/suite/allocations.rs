//! An engine's inner loop allocates nothing.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use microscale::half::bf16;
use microscale::ndarray::{Array2, Ix2};
use microscale::{Batch, Format, Quantizer};

use crate::support::{on_threads, random};

thread_local!(static ALLOCATIONS: Cell<usize> = const { Cell::new(0) });

struct Counting;

#[expect(unsafe_code, reason = "only an allocator sees allocations")]
// SAFETY: all calls go to the system's allocator as they are.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller keeps the same contract.
        unsafe { System.alloc(layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller keeps the same contract.
        unsafe { System.alloc_zeroed(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the caller keeps the same contract.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

#[test]
fn gathering_preparing_and_multiplying_allocate_nothing_after_the_first_time() {
    for &format in Format::ALL {
        let weights = random(&[1100, 1000], 1).into_dimensionality::<Ix2>().unwrap();
        let weights = Quantizer::new(format).quantize(&weights).unwrap();
        let mut x = Array2::<bf16>::default((3, 1000));
        let mut y = Array2::zeros((3, 1100));
        let mut batch = Batch::new();
        let mut count = || {
            let before = ALLOCATIONS.get();
            weights.gather_into(&[7, 0, 1099], &mut x).unwrap();
            batch.assign(&x);
            weights.linear_into(&batch, &mut y).unwrap();
            batch.assign_mxint8(&x);
            weights.linear_into(&batch, &mut y).unwrap();
            ALLOCATIONS.get() - before
        };
        for threads in [2, 1] {
            let [first, second] = on_threads(threads, || [count(), count()]);
            assert_eq!(second, 0, "{format} on {threads} threads, after {first}");
        }
    }
}

//! The extension's allocator, which asks for huge pages for large results, as numpy does. In small
//! pages, page faults take as long as the kernels that fill them.
#![cfg(target_os = "linux")]
#![expect(unsafe_code, reason = "an allocator is an unsafe trait")]

use std::alloc::{GlobalAlloc, Layout, System};

const LARGE_BYTES: usize = 4 << 20;
/// A multiple of every size of page.
const HUGE_PAGE_BYTES: usize = 2 << 20;

#[global_allocator]
static ALLOCATOR: Advising = Advising;

struct Advising;

// SAFETY: every call goes to the system's allocator as it is.
unsafe impl GlobalAlloc for Advising {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promises are those that it needs.
        advised(unsafe { System.alloc(layout) }, layout.size())
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the same.
        advised(unsafe { System.alloc_zeroed(layout) }, layout.size())
    }

    unsafe fn realloc(&self, start: *mut u8, layout: Layout, bytes: usize) -> *mut u8 {
        // SAFETY: the same.
        unsafe { System.realloc(start, layout, bytes) }
    }

    unsafe fn dealloc(&self, start: *mut u8, layout: Layout) {
        // SAFETY: the same.
        unsafe { System.dealloc(start, layout) }
    }
}

fn advised(start: *mut u8, bytes: usize) -> *mut u8 {
    if bytes >= LARGE_BYTES && !start.is_null() {
        let skipped = start.addr().next_multiple_of(HUGE_PAGE_BYTES) - start.addr();
        let first = start.wrapping_add(skipped);
        let len = bytes - skipped;
        // SAFETY: the range is within the allocation, and this advice changes none of its bytes.
        unsafe { libc::madvise(first.cast(), len, libc::MADV_HUGEPAGE) };
    }
    start
}

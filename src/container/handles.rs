//! A small FIFO cache of things that can be reopened. It bounds the file descriptors of a
//! checkpoint with many shards, and the unpacked tensors of a pickle.

use std::collections::VecDeque;
use std::fs::File;
use std::sync::{Arc, Mutex, RwLock, Weak};

use crate::error::Result;

/// The files that one pool keeps open. Two checkpoints and an output together stay well within
/// macOS's limit of 256.
const OPEN_FILES: usize = 32;
const POISONED: &str = "a thread panicked while it opened a file";

/// A pool that keeps the `KEPT` most recently opened items alive.
#[derive(Debug)]
pub(crate) struct HandleCache<T = File, const KEPT: usize = OPEN_FILES>(Mutex<VecDeque<Arc<T>>>);

/// A weak reference to an item, which stays open while [`HandleCache`] or a caller holds it.
#[derive(Debug)]
pub(crate) struct Handle<T = File>(RwLock<Weak<T>>);

impl<T, const KEPT: usize> HandleCache<T, KEPT> {
    /// The item behind a handle. If it is closed, one thread calls `open` and the others wait.
    pub fn get(&self, handle: &Handle<T>, open: impl FnOnce() -> Result<T>) -> Result<Arc<T>> {
        if let Some(found) = handle.0.read().expect(POISONED).upgrade() {
            return Ok(found);
        }
        let mut place = handle.0.write().expect(POISONED);
        if let Some(found) = place.upgrade() {
            return Ok(found);
        }
        let opened = Arc::new(open()?);
        *place = Arc::downgrade(&opened);
        let mut kept = self.0.lock().expect(POISONED);
        kept.truncate(KEPT - 1);
        kept.push_front(opened.clone());
        Ok(opened)
    }
}

impl<T, const KEPT: usize> Default for HandleCache<T, KEPT> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<T> Default for Handle<T> {
    fn default() -> Self {
        Self(RwLock::default())
    }
}

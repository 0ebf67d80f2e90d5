//! Keeping the last few of many things that can be opened again, such as the files of shards.

use std::collections::VecDeque;
use std::fs::File;
use std::sync::{Arc, Mutex, RwLock, Weak};

use crate::error::Result;

/// Two checkpoints and an output together stay well within macOS's limit of 256.
const OPEN_FILES: usize = 32;
const POISONED: &str = "nothing panics under these locks";

/// What was opened last.
#[derive(Debug)]
pub(crate) struct Handles<T = File, const KEPT: usize = OPEN_FILES>(Mutex<VecDeque<Arc<T>>>);

/// What is open for as long as [`Handles`] or a user keeps it.
#[derive(Debug)]
pub(crate) struct Handle<T = File>(RwLock<Weak<T>>);

impl<T, const KEPT: usize> Handles<T, KEPT> {
    /// What a handle stands for. If that is closed, one thread calls `open` and the others wait.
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

impl<T, const KEPT: usize> Default for Handles<T, KEPT> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<T> Default for Handle<T> {
    fn default() -> Self {
        Self(RwLock::default())
    }
}

//! Keeping some of many files open, so that any number of shards fits a process's limit.

use std::collections::VecDeque;
use std::fs::File;
use std::sync::{Arc, Mutex, RwLock, Weak};

use crate::error::Result;

/// Two checkpoints and an output together stay well within macOS's limit of 256.
const KEPT_OPEN: usize = 32;
const POISONED: &str = "nothing panics under these locks";

/// The files that were opened last.
#[derive(Debug, Default)]
pub(crate) struct Handles(Mutex<VecDeque<Arc<File>>>);

/// A file that is open for as long as [`Handles`] or a user keeps it.
#[derive(Debug, Default)]
pub(crate) struct Handle(RwLock<Weak<File>>);

impl Handles {
    /// The file of a handle, which `open` provides if it is closed.
    pub fn get(&self, handle: &Handle, open: impl FnOnce() -> Result<File>) -> Result<Arc<File>> {
        if let Some(file) = handle.0.read().expect(POISONED).upgrade() {
            return Ok(file);
        }
        let file = Arc::new(open()?);
        *handle.0.write().expect(POISONED) = Arc::downgrade(&file);
        let mut kept = self.0.lock().expect(POISONED);
        kept.truncate(KEPT_OPEN - 1);
        kept.push_front(file.clone());
        Ok(file)
    }
}

//! Side files: the configs, tokenizer files and others that are copied or generated into an output
//! folder beside the weights.

use std::fs::File;
use std::io::Read;
use std::path::PathBuf;

use crate::error::{Locate, Result};

/// A file that goes into the output beside the weights.
#[derive(Clone, Debug)]
pub(crate) struct SideFile {
    pub source: PathBuf,
    /// The file's path within the output.
    pub relative: PathBuf,
    /// The text to write in place of the source's bytes. If set, the source need not exist.
    pub text: Option<String>,
}

impl SideFile {
    pub fn len(&self) -> Result<u64> {
        match &self.text {
            Some(text) => Ok(text.len() as u64),
            None => Ok(self.source.metadata().in_file(&self.source)?.len()),
        }
    }

    /// Opens the contents to write.
    pub fn open(&self) -> Result<Box<dyn Read + '_>> {
        match &self.text {
            Some(text) => Ok(Box::new(text.as_bytes())),
            None => Ok(Box::new(File::open(&self.source).in_file(&self.source)?)),
        }
    }
}

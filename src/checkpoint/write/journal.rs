//! The journal of a resumable run, in JSON Lines: the run's identity (a hash of its plan), then
//! records of finished work. `Transaction` appends to it, and replays it to resume.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Write};
use std::path::Path;

use serde::Serialize;
use serde::de::{DeserializeOwned, IgnoredAny};

pub(super) struct Journal(File);

impl Journal {
    pub fn create(path: &Path, identity: u64) -> io::Result<Self> {
        let journal = Self(File::options().create_new(true).append(true).open(path)?);
        journal.append(&identity).map(|()| journal)
    }

    /// The identity of the run that wrote a journal, if the journal records any work.
    pub fn owner(path: &Path) -> Option<u64> {
        let mut lines = Lines { reader: BufReader::new(File::open(path).ok()?), valid_bytes: 0 };
        let identity = lines.next().ok()??;
        lines.next::<IgnoredAny>().ok()?.map(|_| identity)
    }

    /// Passes each record to `replay`, and reopens for appending. `None` for another run's journal.
    pub fn reopen<R: DeserializeOwned>(
        path: &Path,
        identity: u64,
        mut replay: impl FnMut(R),
    ) -> io::Result<Option<Self>> {
        let file = File::options().read(true).append(true).open(path)?;
        let mut lines = Lines { reader: BufReader::new(&file), valid_bytes: 0 };
        if lines.next()? != Some(identity) {
            return Ok(None);
        }
        while let Some(record) = lines.next()? {
            replay(record);
        }
        // Drop the partial line that a killed run may have left.
        file.set_len(lines.valid_bytes)?;
        Ok(Some(Self(file)))
    }

    /// Appends a record, and flushes it: a calibration soon overwrites the state of the one before.
    pub fn append(&self, record: &impl Serialize) -> io::Result<()> {
        let mut line = serde_json::to_vec(record)?;
        line.push(b'\n');
        (&self.0).write_all(&line).and_then(|()| self.0.sync_data())
    }
}

struct Lines<R> {
    reader: R,
    /// The length of the complete records read so far.
    valid_bytes: u64,
}

impl<R: BufRead> Lines<R> {
    fn next<T: DeserializeOwned>(&mut self) -> io::Result<Option<T>> {
        let mut line = Vec::new();
        self.reader.read_until(b'\n', &mut line)?;
        let record = line.strip_suffix(b"\n").and_then(|text| serde_json::from_slice(text).ok());
        Ok(record.inspect(|_| self.valid_bytes += line.len() as u64))
    }
}

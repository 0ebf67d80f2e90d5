//! What an unfinished output is known to hold: a line that says whose it is, then lines of JSON.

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

    /// The identity of the run that a journal is of, if that has recorded any work.
    pub fn owner(path: &Path) -> Option<u64> {
        let mut lines = Lines { reader: BufReader::new(File::open(path).ok()?), whole_bytes: 0 };
        let identity = lines.next().ok()??;
        lines.next::<IgnoredAny>().ok()?.map(|_| identity)
    }

    /// Hands each record to `replay`, unless the journal is another run's.
    pub fn reopen<R: DeserializeOwned>(
        path: &Path,
        identity: u64,
        mut replay: impl FnMut(R),
    ) -> io::Result<Option<Self>> {
        let file = File::options().read(true).append(true).open(path)?;
        let mut lines = Lines { reader: BufReader::new(&file), whole_bytes: 0 };
        if lines.next()? != Some(identity) {
            return Ok(None);
        }
        while let Some(record) = lines.next()? {
            replay(record);
        }
        // A run may have been killed within a line.
        file.set_len(lines.whole_bytes)?;
        Ok(Some(Self(file)))
    }

    /// It is not flushed: a record that is lost only has its work done again.
    pub fn append(&self, record: &impl Serialize) -> io::Result<()> {
        let mut line = serde_json::to_vec(record)?;
        line.push(b'\n');
        (&self.0).write_all(&line)
    }
}

struct Lines<R> {
    reader: R,
    whole_bytes: u64,
}

impl<R: BufRead> Lines<R> {
    fn next<T: DeserializeOwned>(&mut self) -> io::Result<Option<T>> {
        let mut line = Vec::new();
        self.reader.read_until(b'\n', &mut line)?;
        let record = line.strip_suffix(b"\n").and_then(|text| serde_json::from_slice(text).ok());
        Ok(record.inspect(|_| self.whole_bytes += line.len() as u64))
    }
}

//! Writing the index a shard at a time, as the largest ones take hundreds of megabytes.

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::path::Path;

use crate::checkpoint::layout::Placement;

pub(super) struct IndexWriter {
    file: BufWriter<File>,
    separator: &'static str,
}

impl IndexWriter {
    pub fn new(path: &Path, total_size: u64) -> io::Result<Self> {
        let mut file = BufWriter::new(File::create(path)?);
        write!(file, "{{\n  \"metadata\": {{\n    \"total_size\": {total_size}\n  }},\n")?;
        write!(file, "  \"weight_map\": {{")?;
        Ok(Self { file, separator: "" })
    }

    pub fn add(&mut self, shard: &str, placements: &[Placement]) -> io::Result<()> {
        let parts = placements.iter().flat_map(Placement::parts);
        let mut names: Vec<_> = parts.map(|part| &*part.name).collect();
        names.sort_unstable();
        for name in names {
            write!(self.file, "{}\n    ", std::mem::replace(&mut self.separator, ","))?;
            serde_json::to_writer(&mut self.file, name)?;
            write!(self.file, ": \"{shard}\"")?;
        }
        Ok(())
    }

    pub fn finish(mut self) -> io::Result<()> {
        self.file.write_all(b"\n  }\n}\n")?;
        self.file.into_inner()?.sync_all()
    }
}

//! Filling a planned output, from any thread and in any order.

use std::fs::{self, File};
use std::io::BufWriter;
use std::io::{self, Read, Write};
use std::path::Path;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::files::{FLUSH_BYTES, ShardFiles};
use super::journal::Journal;
use super::output::Output;
#[cfg(unix)]
use super::privacy::Privacy;
use super::replacement::SideFile;
use super::slots::{BlockRows, Slot, Slots};
use super::staging::Staging;
use crate::block::TensorFactor;
use crate::checkpoint::layout::TextFile;
use crate::checkpoint::layout::gguf::packing as ggml;
use crate::checkpoint::read::blocks::check_scales;
use crate::checkpoint::read::decode::transpose;
use crate::checkpoint::read::plain::{convert, scalar_of, with_float};
use crate::element::Float;
use crate::error::{Error, Locate, Result, ensure};
use crate::progress::Monitor;
use crate::tensor::MxTensor;
use crate::tensor::window::{Geometry, Window, times};

/// Dropping it before [`commit`](Self::commit) leaves no trace, unless it is resumable.
pub(crate) struct Writer<'a> {
    output: &'a Output,
    files: ShardFiles<'a>,
    journal: Option<Journal>,
    /// Whether an earlier run had left work that was of no use.
    pub started_over: bool,
    /// It is dropped last, once no file in it is open.
    staging: Staging<'a>,
}

impl<'a> Writer<'a> {
    pub fn new(output: &'a Output) -> Result<Self> {
        let start = || Self::staged(output).and_then(|writer| writer.clear().map(|()| writer));
        start().in_file(output.destination.path())
    }

    /// Goes on from an earlier run of this `identity`, and hands `replay` what that has
    /// [recorded](Self::record).
    pub fn resuming<R: DeserializeOwned>(
        output: &'a Output,
        identity: u64,
        replay: impl FnMut(R),
    ) -> Result<Self> {
        let start = || {
            let mut writer = Self::staged(output)?;
            let path = writer.staging.journal();
            let has_earlier = path.exists() && writer.staging.new_folder().exists();
            if has_earlier && writer.files.adopt()? {
                writer.journal = Journal::reopen(&path, identity, replay)?;
            }
            if writer.journal.is_none() {
                writer.clear()?;
                writer.journal = Some(Journal::create(&path, identity)?);
                writer.started_over = has_earlier;
            }
            Ok::<_, Error>(writer)
        };
        start().in_file(output.destination.path())
    }

    fn staged(output: &'a Output) -> Result<Self> {
        let staging = Staging::new(&output.destination)?;
        output.destination.replaced_by(&output.incoming)?;
        let files = ShardFiles::new(staging.new_folder(), &output.shards);
        Ok(Self { output, files, journal: None, started_over: false, staging })
    }

    fn clear(&self) -> Result<()> {
        self.staging.clear().and_then(|()| self.files.create())
    }

    /// Makes all that is written outlast this process, and then notes what that is.
    pub fn record(&self, record: &impl Serialize) -> Result<()> {
        let Some(journal) = &self.journal else { return Ok(()) };
        let flushed = (0..self.output.shards.len()).try_for_each(|shard| self.files.flush(shard));
        flushed.and_then(|()| Ok(journal.append(record)?)).in_file(self.output.destination.path())
    }

    /// Writes bytes that are already of the stored type.
    pub fn write_bytes(&self, slots: &Slots, start: usize, bytes: &[u8]) -> Result<()> {
        self.write(slots, slots.elements, start, bytes)
    }

    /// Writes a window of a tensor whose stored type is a wide float.
    pub fn write_values<T: Float>(
        &self,
        slots: &Slots,
        geometry: Geometry,
        window: &Window,
        values: &[T],
    ) -> Result<()> {
        if slots.dtype() != scalar_of::<T>() {
            return with_float!(slots.dtype(), Stored => {
                let mut converted = vec![Stored::default(); values.len()];
                convert(values, &mut converted)?;
                self.write_values(slots, geometry, window, &converted)
            });
        }
        let write = |column, run: &[T]| {
            let start = geometry.position(window.rows.start, column) * size_of::<T>();
            self.write_bytes(slots, start, bytemuck::cast_slice(run))
        };
        if geometry.inner == 1 {
            return write(window.columns.start, values);
        }
        let mut runs = vec![T::default(); values.len()];
        transpose(values, window.columns.len(), &mut runs);
        window
            .columns
            .clone()
            .zip(runs.chunks(window.rows.len()))
            .try_for_each(|(column, run)| write(column, run))
    }

    /// Writes a window of a tensor's blocks.
    pub fn write_blocks(
        &self,
        slots: &Slots,
        window: &Window,
        elements: &[u8],
        scales: &[u8],
    ) -> Result<()> {
        let BlockRows { format, row_len } = slots.blocks.expect("it was planned as blocks");
        let Some(scale_slot) = slots.scales else {
            let start = slots.dtype().bytes(window.units(row_len, 1).start);
            return self.write_bytes(slots, start, &ggml::pack(format, elements, scales)?);
        };
        let blocks = window.units(row_len, format.block_len());
        self.write(slots, scale_slot, blocks.start, scales)?;
        self.write(slots, slots.elements, times(blocks, format.0.element_bytes()).start, elements)
    }

    /// Writes a factor for each place, or the same one in all.
    pub fn write_factors(&self, slots: &Slots, factors: &[TensorFactor]) -> Result<()> {
        let Some((slot, role)) = slots.factors else { return Ok(()) };
        let each = factors.iter().cycle().take(slots.factor_count());
        let stored: Vec<_> = each.map(|&factor| role.store(factor)).collect();
        ensure!(
            stored.iter().all(|&factor| role.can_load(factor)),
            NonFinite,
            "factors {factors:?}, stored as {stored:?}, would be NaN or infinite or divide by zero"
        );
        self.write(slots, slot, 0, bytemuck::cast_slice(&stored))
    }

    /// Writes all of a tensor.
    pub fn write_tensor(&self, slots: &Slots, tensor: &MxTensor) -> Result<()> {
        check_scales(tensor.format(), tensor.scale_bytes())?;
        let geometry = Geometry::new(tensor.shape(), tensor.block_axis().index());
        let window = geometry.window_of(0..geometry.rows());
        self.write_blocks(slots, &window, tensor.element_bytes(), tensor.scale_bytes())?;
        self.write_factors(slots, tensor.factors())
    }

    fn write(&self, slots: &Slots, slot: Slot, start: usize, bytes: &[u8]) -> Result<()> {
        let start = start as u64;
        assert!(start + bytes.len() as u64 <= slot.bytes, "a tensor would overwrite its neighbour");
        let written = self.files.write(slots.file as usize, slot.offset + start, bytes);
        written.in_file(self.output.destination.path())
    }

    /// Adds the side files and the headers.
    pub fn complete(&self, monitor: &Monitor<'_>) -> Result<()> {
        let path = self.output.destination.path();
        for SideFile { source: from, relative: to } in &self.output.incoming.copied {
            let source = File::open(from).in_file(from)?;
            copy(source, &self.staging.new_folder().join(to), monitor).in_file(&path.join(to))?;
        }
        self.write_own_files(monitor).in_file(path)?;
        monitor.advance(0)
    }

    /// Headers come last, so that not even a hidden file looks whole before it is.
    fn write_own_files(&self, monitor: &Monitor<'_>) -> Result<()> {
        let Output { manifest, slots, shards, texts, index, .. } = self.output;
        let folder = self.staging.new_folder();
        for TextFile { name, text } in texts {
            let mut file = File::create(folder.join(name))?;
            file.write_all(text.as_bytes()).and_then(|()| file.sync_all())?;
        }
        for (slots, (_, values)) in
            slots[manifest.items.len()..].iter().zip(&manifest.labels.derived)
        {
            self.write_bytes(slots, 0, bytemuck::cast_slice(values))?;
        }

        for (number, shard) in shards.iter().enumerate() {
            monitor.advance(0)?;
            let placements = shard.members.iter().map(|&member| manifest.place(member));
            let placements = placements.collect::<Result<Vec<_>>>()?;
            self.files.write(number, 0, &manifest.blueprint(&placements)?.header)?;
            self.files.flush(number)?;
        }
        let Some(index) = index else { return Ok(()) };
        let mut file = BufWriter::new(File::create(folder.join(index))?);
        self.output.spell_index(|text| Ok(file.write_all(text.as_bytes())?))?;
        file.flush()?;
        Ok(file.get_ref().sync_all()?)
    }

    /// Makes the output appear.
    pub fn commit(self) -> Result<()> {
        let Output { destination, incoming, shards, .. } = self.output;
        let commit = || {
            let replaced = destination.replaced_by(incoming)?;
            #[cfg(unix)]
            self.restrict()?;
            // Windows renames no folder in which a file is open.
            drop((self.files, self.journal));
            match destination.target.is_file() {
                true => self.staging.commit_file(&shards[0].name),
                false => self.staging.commit_folder(replaced),
            }
        };
        commit().in_file(destination.path())
    }

    /// Makes the output as private as its source, and as what it replaces.
    #[cfg(unix)]
    fn restrict(&self) -> io::Result<()> {
        let Output { destination, incoming, guarded, .. } = self.output;
        let folder = self.staging.new_folder();
        let guarded = guarded.iter().chain([&destination.place]);
        let privacy = guarded.fold(Privacy::within(&folder)?, |own, path| own.and_that_of(path));
        for SideFile { source, relative } in &incoming.copied {
            let way = source.ancestors().take(relative.components().count());
            way.fold(privacy, Privacy::and_that_of).apply(&folder.join(relative))?;
        }
        privacy.apply(&folder)
    }
}

/// Copies contents only, so that a read-only source gives an ordinary file.
fn copy(source: File, to: &Path, monitor: &Monitor<'_>) -> Result<()> {
    to.parent().map(fs::create_dir_all).transpose()?;
    let mut file = File::create_new(to)?;
    while io::copy(&mut (&source).take(FLUSH_BYTES), &mut file)? > 0 {
        file.sync_data()?;
        monitor.advance(0)?;
    }
    Ok(())
}

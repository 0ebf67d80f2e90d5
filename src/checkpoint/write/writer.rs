//! Writing tensor data (dense values, or codes, scales and global scales) into the shards of a
//! planned `Output`, one region at a time, from any thread and in any order.

use super::admission::Admission;
use super::bands::Bands;
use super::files::ShardFiles;
use super::output::Output;
use super::slots::{BlockRows, Slot, Slots};
use crate::block::TensorFactor;
use crate::checkpoint::decode::blocks::check_scales;
use crate::checkpoint::decode::scalars::{cast_floats, scalar_of, with_float};
use crate::checkpoint::decode::values::transpose;
use crate::checkpoint::layout::ScaleOrder;
use crate::element::Float;
use crate::encoding::fp8::Fp8Rows;
use crate::error::{Locate, Result, ensure};
use crate::region::{Geometry, Region};
use crate::tensor::{MxTensor, times};

pub(crate) struct Writer<'a> {
    pub(super) output: &'a Output,
    pub(super) files: ShardFiles<'a>,
    bands: Bands,
}

impl<'a> Writer<'a> {
    pub(super) fn new(output: &'a Output, admission: Option<Admission>) -> Self {
        let files = ShardFiles::new(output.destination.new_folder(), &output.shards, admission);
        Self { output, files, bands: Bands::default() }
    }

    /// A writer into the files of another process, which has
    /// [admitted](super::transaction::Transaction::allow_workers) this `identity`.
    pub fn joining(output: &'a Output, identity: u64) -> Self {
        Self::new(output, Some(output.destination.admission(identity)))
    }

    /// Syncs everything written so far to disk.
    pub fn flush(&self) -> Result<()> {
        let flushed = (0..self.output.shards.len()).try_for_each(|shard| self.files.flush(shard));
        flushed.in_file(self.output.destination.path())
    }

    /// Writes bytes that already have the stored dtype.
    pub fn write_bytes(&self, slots: &Slots, start: usize, bytes: &[u8]) -> Result<()> {
        self.write(slots, slots.elements, start, bytes)
    }

    /// Writes a region of a dense tensor, cast to its stored dtype (F16, BF16, F32 or F64).
    pub fn write_values<T: Float>(
        &self,
        slots: &Slots,
        geometry: Geometry,
        region: &Region,
        values: &[T],
    ) -> Result<()> {
        if slots.dtype() != scalar_of::<T>() {
            return with_float!(slots.dtype(), Stored => {
                let mut converted = vec![Stored::default(); values.len()];
                cast_floats(values, &mut converted)?;
                self.write_values(slots, geometry, region, &converted)
            });
        }
        let write = |column, run: &[T]| {
            let start = geometry.position(region.rows.start, column) * size_of::<T>();
            self.write_bytes(slots, start, bytemuck::cast_slice(run))
        };
        if geometry.inner == 1 {
            return write(region.columns.start, values);
        }
        let mut runs = vec![T::default(); values.len()];
        transpose(values, region.columns.len(), &mut runs);
        region
            .columns
            .clone()
            .zip(runs.chunks(region.rows.len()))
            .try_for_each(|(column, run)| write(column, run))
    }

    /// Writes the codes and scales of a region of a quantized tensor.
    pub fn write_blocks(
        &self,
        slots: &Slots,
        region: &Region,
        elements: &[u8],
        scales: &[u8],
    ) -> Result<()> {
        let BlockRows { format, row_len, packing, scale_order, .. } = slots.block_rows();
        let stored = packing.store(format, elements, scales)?;
        let Some(scale_slot) = slots.scales else {
            let start = slots.dtype().bytes(region.units(row_len, 1).start);
            return self.write_bytes(slots, start, &stored);
        };
        let blocks = region.units(row_len, format.block_len());
        match scale_order {
            ScaleOrder::Rows => self.write(slots, scale_slot, blocks.start, scales)?,
            ScaleOrder::Swizzled => {
                for band in self.bands.add(slots, scale_slot, region, scales)? {
                    self.write(slots, scale_slot, band.start, &band.bytes)?;
                }
            }
        }
        let start = times(blocks, format.0.element_bytes()).start;
        self.write_bytes(slots, start, &stored)
    }

    /// Writes a region of a tensor in one of ggml's own types.
    pub fn write_ggml_blocks(
        &self,
        slots: &Slots,
        geometry: Geometry,
        region: &Region,
        bytes: &[u8],
    ) -> Result<()> {
        self.write_bytes(slots, slots.dtype().bytes(region.units(geometry.row_len, 1).start), bytes)
    }

    /// Writes whole tiles of an FP8 matrix, from its row `first` on.
    pub fn write_fp8(&self, slots: &Slots, first: usize, rows: &Fp8Rows) -> Result<()> {
        let (height, len) = (rows.format.tile().0, rows.scales_per_row());
        let scales: Vec<_> = rows.scales.chunks(len).step_by(height).flatten().copied().collect();
        let (slot, start) = (slots.scales.expect("it was planned as FP8"), first / height * len);
        self.write(slots, slot, start * size_of::<f32>(), bytemuck::cast_slice(&scales))?;
        self.write_bytes(slots, first * rows.row_len, &rows.codes)
    }

    /// Writes a tensor's global scales. A single one is repeated if the layout stores several.
    pub fn write_global_scales(&self, slots: &Slots, global_scales: &[TensorFactor]) -> Result<()> {
        let Some((slot, form)) = slots.global_scales else { return Ok(()) };
        let each = global_scales.iter().cycle().take(slots.global_scale_count());
        let stored: Vec<_> = each.map(|&global_scale| form.store(global_scale)).collect();
        ensure!(
            stored.iter().all(|&global_scale| form.can_load(global_scale)),
            NonFinite,
            "global scale factors {global_scales:?}, stored as {stored:?}, would be NaN or infinite or divide by zero"
        );
        self.write(slots, slot, 0, bytemuck::cast_slice(&stored))
    }

    /// Writes a whole quantized tensor.
    pub fn write_tensor(&self, slots: &Slots, tensor: &MxTensor) -> Result<()> {
        check_scales(tensor.format(), tensor.scale_bytes())?;
        let geometry = Geometry::new(tensor.shape(), tensor.block_axis().index());
        let region = geometry.region_of(0..geometry.rows());
        self.write_blocks(slots, &region, tensor.element_bytes(), tensor.scale_bytes())?;
        self.write_global_scales(slots, tensor.factors())
    }

    fn write(&self, slots: &Slots, slot: Slot, start: usize, bytes: &[u8]) -> Result<()> {
        let start = start as u64;
        assert!(start + bytes.len() as u64 <= slot.bytes, "a tensor would overwrite its neighbour");
        let written = self.files.write(slots.file as usize, slot.offset + start, bytes);
        written.in_file(self.output.destination.path())
    }
}

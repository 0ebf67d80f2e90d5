//! The inner loop of a conversion: reads one region of one task, quantizes, dequantizes, repacks or
//! copies it, writes it, and measures the quantization error.

use crate::block::{Encoder, TensorFactor};
use crate::checkpoint::Checkpoint;
use crate::checkpoint::decode::scalars::{cast_floats, first_non_finite, with_float};
use crate::checkpoint::write::slots::Slots;
use crate::checkpoint::write::writer::Writer;
use crate::container::Dtype;
use crate::convert::ImportanceMatrix;
use crate::convert::plan::Plan;
use crate::convert::planning::prequantized::Prequantized;
use crate::convert::scratch::{Buffered, Scratch};
use crate::convert::task::{Action, Task};
use crate::element::Float;
use crate::encoding::fp8::Fp8Format;
use crate::encoding::method::{BlockEncoder, Rounded};
use crate::error::{Error, Result, ensure, error};
use crate::ggml::BlockType;
use crate::kernel::Backend;
use crate::region::{Geometry, Region};
use crate::tensor::{ErrorStats, Format};

/// The quantization error of some rows of a source tensor.
pub(in crate::convert) struct Loss {
    pub tensor: usize,
    pub error: ErrorStats,
}

/// One region of one task: the job that a thread takes.
pub(in crate::convert) struct Step<'a> {
    source: &'a Checkpoint,
    given: &'a Prequantized,
    importance_matrix: Option<&'a ImportanceMatrix>,
    task: &'a Task,
    slots: &'a Slots,
    fp8_format: Option<Fp8Format>,
    region: Region,
}

impl<'a> Step<'a> {
    pub fn all(plan: &'a Plan<'_>, task: &'a Task) -> impl Iterator<Item = Self> + Send {
        let source = &*plan.source;
        let slots = plan.slots(task);
        let fp8_format = plan.fp8_format(task);
        let regions: Box<dyn Iterator<Item = Region> + Send> = match (&task.action, fp8_format) {
            (_, Some(format)) => Box::new(format.regions(task.view.geometry())),
            (Action::Copy, _) => Box::new(Geometry::flat(Self::total_size(plan, task)).regions(1)),
            _ => Box::new(
                task.view.regions(source.equal_parts(&task.view).max(slots.global_scale_count())),
            ),
        };
        let importance_matrix = plan.importance_matrix();
        regions.map(move |region| Self {
            source,
            given: &plan.given,
            importance_matrix,
            task,
            slots,
            fp8_format,
            region,
        })
    }

    /// The sum of the [sizes](Self::size) of a task's steps.
    pub fn total_size(plan: &Plan<'_>, task: &Task) -> usize {
        match task.action {
            Action::Copy => plan.slots(task).bytes() as usize,
            _ => task.view.len(),
        }
    }

    /// The step's share of the progress.
    pub fn size(&self) -> usize {
        self.region.len()
    }

    /// The index of the task's global scale that applies to this region.
    pub fn global_scale_index(&self) -> usize {
        self.region.rows.start * self.slots.global_scale_count() / self.task.view.geometry().rows()
    }

    /// The region's largest magnitude, or 0 if that is not finite, which quantizing reports later.
    pub fn amax(&self, scratch: &mut Scratch) -> Result<f32> {
        let amax = with_float!(self.source_type(), T => {
            let [values, _] = T::buffers(&mut scratch.floats);
            self.source.read_values(&self.task.view, &self.region, values)?;
            largest_magnitude(values)
        });
        Ok(if amax.is_finite() { amax } else { 0.0 })
    }

    /// Writes the region. `encoders` has one entry per global scale of a task that quantizes.
    pub fn run(
        &self,
        writer: &Writer<'_>,
        encoders: &[BlockEncoder],
        scratch: &mut Scratch,
    ) -> Result<Vec<Loss>> {
        let done = match self.task.action {
            Action::Quantize(_) => {
                let importances = self
                    .importance_matrix
                    .and_then(|matrix| matrix.of(&self.task.view, &self.region));
                match (&encoders[self.global_scale_index()], importances.as_deref()) {
                    (BlockEncoder::Mx(encoder), None) => {
                        with_float!(self.source_type(), T => self.quantize::<T>(writer, encoder, scratch))
                    }
                    (BlockEncoder::Mx(encoder), Some(importances)) => {
                        self.quantize_weighted(writer, encoder, importances, scratch)
                    }
                    (&BlockEncoder::Fp8(format), _) => self.quantize_fp8(writer, format, scratch),
                    (BlockEncoder::Ggml(ty), importances) => {
                        self.quantize_ggml(writer, ty, importances, scratch)
                    }
                }
            }
            Action::Copy => self.copy(writer, &mut scratch.elements).map(|()| Vec::new()),
            Action::Repack(_) => self.repack(writer).map(|()| Vec::new()),
            Action::Substitute(_) => self.substitute(writer, scratch),
            Action::Decode | Action::DecodeExactly => {
                with_float!(self.slots.dtype(), T => self.decode::<T>(writer, scratch))
                    .map(|()| Vec::new())
            }
        };
        self.source.tensor_of(&self.task.view).locate_error(done)
    }

    fn source_type(&self) -> Dtype {
        self.source.value_type_of(&self.task.view)
    }

    fn copy(&self, writer: &Writer<'_>, bytes: &mut Vec<u8>) -> Result<()> {
        let stored = self
            .source
            .tensor_of(&self.task.view)
            .stored_alone()
            .expect("it was planned as a copy");
        bytes.resize(self.region.len(), 0);
        stored.read_into(self.region.columns.start, bytes)?;
        writer.write_bytes(self.slots, self.region.columns.start, bytes)
    }

    fn repack(&self, writer: &Writer<'_>) -> Result<()> {
        if let Some(format) = self.fp8_format {
            let rows = self.source.read_fp8(&self.task.view, format, self.region.rows.clone())?;
            let is_finite = first_non_finite(&rows.decode()).is_none();
            ensure!(is_finite, NonFinite, "has codes or scales that are NaN or infinite");
            return writer.write_fp8(self.slots, self.region.rows.start, &rows);
        }
        let read = self.source.read_codes(&self.task.view, &self.region)?;
        writer.write_blocks(self.slots, &self.region, read.element_bytes(), read.scale_bytes())
    }

    fn substitute(&self, writer: &Writer<'_>, scratch: &mut Scratch) -> Result<Vec<Loss>> {
        let given = self.given.read(&self.task.view, &self.region)?;
        let (decoded, _) = given.dequantize::<f32>().into_raw_vec_and_offset();
        ensure!(
            first_non_finite(&decoded).is_none(),
            NonFinite,
            "was given with values that are NaN or infinite"
        );
        writer.write_blocks(
            self.slots,
            &self.region,
            given.element_bytes(),
            given.scale_bytes(),
        )?;
        let [values, _] = f32::buffers(&mut scratch.floats);
        self.source.read_values(&self.task.view, &self.region, values)?;
        Ok(self.losses(values, &decoded))
    }

    fn decode<T: Buffered>(&self, writer: &Writer<'_>, scratch: &mut Scratch) -> Result<()> {
        let Task { view, action, .. } = self.task;
        let [values, _] = T::buffers(&mut scratch.floats);
        self.source.read_values(view, &self.region, values)?;
        if matches!(action, Action::DecodeExactly) {
            let mut exact = Vec::<f32>::new();
            self.source.read_values(view, &self.region, &mut exact)?;
            let mut rounded = vec![0.0; values.len()];
            cast_floats(values, &mut rounded)?;
            ensure!(
                exact == rounded,
                Unsupported,
                "this layout stores it dense, and {} would round it",
                T::NAME
            );
        }
        writer.write_values(self.slots, view.geometry(), &self.region, values)
    }

    fn quantize<T: Buffered>(
        &self,
        writer: &Writer<'_>,
        encoder: &Encoder,
        scratch: &mut Scratch,
    ) -> Result<Vec<Loss>> {
        let Scratch { floats, elements, scales } = scratch;
        let [values, decoded] = T::buffers(floats);
        self.source.read_values(&self.task.view, &self.region, values)?;
        decoded.resize(values.len(), T::default());

        // Rows of whole blocks are one run; a ragged row is a run of its own.
        let format = Format(encoder.format);
        let row_len = self.region.columns.len();
        let run_len =
            if row_len.is_multiple_of(format.block_len()) { values.len() } else { row_len };
        let (run_bytes, run_blocks) = format.plane_sizes(run_len);
        elements.resize(values.len() / run_len * run_bytes, 0);
        scales.resize(values.len() / run_len * run_blocks, 0);
        let backend = Backend::current();
        let global_scale = TensorFactor::Multiply(encoder.global_scale);
        let planes = elements.chunks_mut(run_bytes).zip(scales.chunks_mut(run_blocks));
        for ((elements, scales), (values, decoded)) in
            planes.zip(values.chunks(run_len).zip(decoded.chunks_mut(run_len)))
        {
            backend.quantize(encoder, T::erase(values), 0, elements, scales);
            self.slots.round_to_fit(elements, scales);
            backend.dequantize(format.0, elements, scales, global_scale, T::erase_mut(decoded));
        }

        // One scan finds both a bad weight and one that rounds past its own type.
        if let Some(index) = first_non_finite(decoded) {
            return Err(self.non_finite(values, index));
        }
        writer.write_blocks(self.slots, &self.region, elements, scales)?;
        Ok(self.losses(values, decoded))
    }

    fn quantize_weighted(
        &self,
        writer: &Writer<'_>,
        encoder: &Encoder,
        importances: &[f32],
        scratch: &mut Scratch,
    ) -> Result<Vec<Loss>> {
        let [values, _] = f32::buffers(&mut scratch.floats);
        self.source.read_values(&self.task.view, &self.region, values)?;
        let Rounded { mut elements, mut scales, decoded } =
            Rounded::best(encoder, values, importances);
        if let Some(index) = first_non_finite(&decoded) {
            return Err(self.non_finite(values, index));
        }
        self.slots.round_to_fit(&mut elements, &mut scales);
        writer.write_blocks(self.slots, &self.region, &elements, &scales)?;
        Ok(self.losses(values, &decoded))
    }

    fn quantize_ggml(
        &self,
        writer: &Writer<'_>,
        ty: &BlockType,
        importances: Option<&[f32]>,
        scratch: &mut Scratch,
    ) -> Result<Vec<Loss>> {
        let [values, decoded] = f32::buffers(&mut scratch.floats);
        self.source.read_values(&self.task.view, &self.region, values)?;
        if let Some(index) = first_non_finite(values) {
            return Err(self.non_finite(values, index));
        }
        let bytes = ty.pack(values, &ty.search(values, importances));
        decoded.resize(values.len(), 0.0);
        ty.decode(&bytes, decoded);
        ensure!(
            first_non_finite(decoded).is_none(),
            NonFinite,
            "has values too large for the f16 scales of {}; `Recipe::keep` leaves it dense",
            self.slots.dtype()
        );
        writer.write_ggml_blocks(self.slots, self.task.view.geometry(), &self.region, &bytes)?;
        Ok(self.losses(values, decoded))
    }

    fn quantize_fp8(
        &self,
        writer: &Writer<'_>,
        format: Fp8Format,
        scratch: &mut Scratch,
    ) -> Result<Vec<Loss>> {
        let [values, _] = f32::buffers(&mut scratch.floats);
        self.source.read_values(&self.task.view, &self.region, values)?;
        let rows = format.encode(values, self.region.columns.len());
        let decoded = rows.decode();
        if let Some(index) = first_non_finite(values).or_else(|| first_non_finite(&decoded)) {
            return Err(self.non_finite(values, index));
        }
        writer.write_fp8(self.slots, self.region.rows.start, &rows)?;
        Ok(self.losses(values, &decoded))
    }

    fn non_finite<T: Float>(&self, values: &[T], decoded_index: usize) -> Error {
        let at = |index: usize, cause: &str| {
            let (tensor, place) = self.source.locate(&self.task.view, &self.region, index);
            let error = error!(NonFinite, "{:?} at {place:?} {cause}", values[index]);
            error.in_tensor(tensor.name()).in_file(tensor.path())
        };
        if let Some(index) = first_non_finite(values) {
            return at(
                index,
                "cannot be quantized until it is repaired; `Recipe::keep` leaves it dense",
            );
        }
        let cause = format!(
            "would decode past the range of {}; `ScaleRule::Floor` never rounds a scale up",
            T::NAME
        );
        at(decoded_index, &cause)
    }

    fn losses<T: Float>(&self, values: &[T], decoded: &[T]) -> Vec<Loss> {
        let runs = self.task.view.runs(self.region.rows.clone());
        let mut start = 0;
        let by_tensor = runs.chunk_by(|a, b| a.source.tensor == b.source.tensor).map(|runs| {
            let rows: usize = runs.iter().map(|run| run.rows.len()).sum();
            let range = start..start + rows * self.region.columns.len();
            start = range.end;
            let error = ErrorStats::of_slices(&values[range.clone()], &decoded[range]);
            Loss { tensor: runs[0].source.tensor, error }
        });
        by_tensor.collect()
    }
}

fn largest_magnitude<T: Float>(values: &[T]) -> f32 {
    Backend::current().amax(T::erase(values)) as f32
}

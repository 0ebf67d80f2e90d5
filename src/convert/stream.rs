//! Running a plan: read a window, transform it, write it.

use std::collections::HashMap;
use std::ops::ControlFlow;

use half::{bf16, f16};

use super::jobs::in_order;
use super::plan::{Plan, Purpose};
use super::{Recipe, Report};
use crate::block::{Encoder, NVFP4_RANGE, TensorFactor};
use crate::checkpoint::{Content, TensorInfo, Writer, convert, first_non_finite, with_float};
use crate::container::Scalar;
use crate::element::Float;
use crate::error::{Result, ensure, error};
use crate::family::fused_name;
use crate::kernel::Backend;
use crate::progress::{Monitor, Progress};
use crate::tensor::window::{Geometry, Window};
use crate::tensor::{ErrorStats, Format};

/// What happens to one tensor.
enum Step {
    /// Its bytes are copied.
    Copy,
    /// Its values are written in a wide float type.
    Decode,
    /// Its codes and scales are carried over.
    Repack,
    Quantize(Encoder, usize),
    /// Calibration has written it.
    Done,
}

impl Plan<'_> {
    /// Writes the output.
    ///
    /// # Errors
    ///
    /// If reading or writing fails, if a weight to be quantized is NaN or infinite, or if a value
    /// would overflow its type. No output is left behind.
    pub fn run(self) -> Result<Report> {
        run(self, &Monitor::silent())
    }

    /// Like [`run`](Self::run), with an observer that is told the [`Progress`] and can cancel.
    ///
    /// # Errors
    ///
    /// As [`run`](Self::run), or if it is cancelled.
    pub fn run_with(
        self,
        observer: impl FnMut(Progress) -> ControlFlow<()> + Send,
    ) -> Result<Report> {
        run(self, &Monitor::new(observer))
    }
}

fn run(plan: Plan<'_>, monitor: &Monitor<'_>) -> Result<Report> {
    let writer = Writer::new(&plan.output)?;
    let tensors = plan.source.tensors();
    #[cfg(feature = "model")]
    let calibrated = plan.calibrate(&writer, monitor)?;
    #[cfg(not(feature = "model"))]
    let calibrated = HashMap::new();

    let steps = steps(&plan, &calibrated, monitor)?;
    let mut errors: Vec<Option<ErrorStats>> =
        (0..tensors.len()).map(|index| calibrated.get(&index).copied().flatten()).collect();
    let pending = || steps.iter().enumerate().filter(|(_, step)| !matches!(step, Step::Done));
    let size = |index: usize, step: &Step| match step {
        Step::Copy => tensors[index].stored_bytes() as usize,
        _ => tensors[index].len(),
    };
    monitor.start("writing", pending().map(|(index, step)| size(index, step)).sum())?;
    for (index, step) in pending() {
        let (tensor, geometry) = (&tensors[index], tensors[index].geometry());
        let factors = match (step, tensor.blocks()) {
            (Step::Quantize(encoder, _), _) => vec![TensorFactor::Multiply(encoder.factor)],
            (Step::Repack, Some(blocks)) => {
                tensor.blame(blocks.factors(geometry, 0..geometry.rows()))?
            }
            _ => continue,
        };
        tensor.blame(writer.write_factors(index, &factors))?;
    }
    let jobs = pending().flat_map(|(index, step)| {
        let windows: Box<dyn Iterator<Item = Window> + Send> = match step {
            Step::Copy => Box::new(Geometry::flat(size(index, step)).windows(1)),
            Step::Quantize(_, axis) => Box::new(tensors[index].windows(*axis)),
            _ => Box::new(tensors[index].windows(tensors[index].row_axis())),
        };
        windows.map(move |window| (index, window))
    });
    let work = |scratch: &mut Scratch, (index, window): (usize, Window)| {
        monitor.advance(window.len())?;
        let job =
            Job { plan: &plan, writer: &writer, index, tensor: &tensors[index], window: &window };
        Ok((index, job.tensor.blame(job.run(&steps[index], scratch))?))
    };
    in_order(jobs, work, |(index, error)| {
        errors[index] = error.map(|error| errors[index].unwrap_or_default() + error);
    })?;
    writer.finish(monitor)?;
    Ok(plan.report.with_errors(errors))
}

fn steps(
    plan: &Plan<'_>,
    done: &HashMap<usize, Option<ErrorStats>>,
    monitor: &Monitor<'_>,
) -> Result<Vec<Step>> {
    let tensors = plan.source.tensors();
    let group = |index: usize| {
        fused_name(&tensors[index].name).unwrap_or_else(|| tensors[index].name.clone())
    };
    let mut amax = HashMap::<_, f32>::new();
    if matches!(plan.purpose, Purpose::Quantize(_))
        && plan.report.layout.writable()?.holds_factors()
    {
        let is_nvfp4 = |index: &usize| plan.output.items[*index].format() == Some(Format::NVFP4);
        let measured: Vec<_> = (0..tensors.len())
            .filter(|index| is_nvfp4(index) && !done.contains_key(index))
            .collect();
        measure(tensors, &measured, monitor, |index, found| {
            let largest = amax.entry(group(index)).or_default();
            *largest = largest.max(found);
        })?;
    }
    let quantize = |recipe: &Recipe, index, format| {
        recipe.quantizer(format).encoder(|| amax.get(&group(index)).copied().unwrap_or(NVFP4_RANGE))
    };
    let step = |index: usize| {
        Ok(match (plan.output.items[index].content, &plan.purpose) {
            _ if done.contains_key(&index) => Step::Done,
            (Content::Blocks { format, axis, .. }, Purpose::Quantize(recipe)) => {
                Step::Quantize(quantize(recipe, index, format)?, axis)
            }
            (Content::Blocks { .. }, _) => Step::Repack,
            _ if tensors[index].dtype() == Some(plan.output.dtype(index)) => Step::Copy,
            _ => Step::Decode,
        })
    };
    (0..tensors.len()).map(step).collect()
}

/// Reports the largest magnitude of each window. What is not finite is found when it is quantized.
fn measure(
    tensors: &[TensorInfo],
    indices: &[usize],
    monitor: &Monitor<'_>,
    mut found: impl FnMut(usize, f32) + Send,
) -> Result<()> {
    if indices.is_empty() {
        return Ok(());
    }
    monitor.start("measuring", indices.iter().map(|&index| tensors[index].len()).sum())?;
    let windows = |&index: &usize| {
        tensors[index].windows(tensors[index].row_axis()).map(move |window| (index, window))
    };
    let work = |scratch: &mut Scratch, (index, window): (usize, Window)| {
        monitor.advance(window.len())?;
        let tensor = &tensors[index];
        let amax = with_float!(tensor.dtype().unwrap_or(Scalar::F32.into()), T => {
            let [values, _] = T::buffers(&mut scratch.floats);
            tensor.read(tensor.row_axis(), &window, values)?;
            amax(values)
        });
        Ok((index, if amax.is_finite() { amax } else { 0.0 }))
    };
    in_order(indices.iter().flat_map(windows), work, |(index, amax)| found(index, amax))
}

fn amax<T: Float>(values: &[T]) -> f32 {
    Backend::current().amax(T::erase(values)) as f32
}

/// A thread's buffers, which stay in its cache from one window to the next.
#[derive(Default)]
struct Scratch {
    floats: Floats,
    elements: Vec<u8>,
    scales: Vec<u8>,
}

type Floats = ([Vec<bf16>; 2], [Vec<f16>; 2], [Vec<f32>; 2], [Vec<f64>; 2]);

trait Buffered: Float {
    fn buffers(floats: &mut Floats) -> &mut [Vec<Self>; 2];
}

macro_rules! impl_buffered {
    ($($float:ty => $field:tt),+) => {$(
        impl Buffered for $float {
            fn buffers(floats: &mut Floats) -> &mut [Vec<Self>; 2] {
                &mut floats.$field
            }
        }
    )+};
}

impl_buffered!(bf16 => 0, f16 => 1, f32 => 2, f64 => 3);

/// One window of one tensor.
struct Job<'a> {
    plan: &'a Plan<'a>,
    writer: &'a Writer<'a>,
    index: usize,
    tensor: &'a TensorInfo,
    window: &'a Window,
}

impl Job<'_> {
    fn run(&self, step: &Step, scratch: &mut Scratch) -> Result<Option<ErrorStats>> {
        let Self { writer, index, tensor, window, .. } = *self;
        match (step, tensor.plain(), tensor.blocks()) {
            (Step::Quantize(encoder, axis), ..) => {
                let dtype = tensor.dtype().unwrap_or(Scalar::F32.into());
                return with_float!(dtype, T => self.quantize::<T>(encoder, *axis, scratch))
                    .map(Some);
            }
            (Step::Copy, Some(stored), _) => {
                scratch.elements.resize(window.len(), 0);
                stored.read_into(window.columns.start, &mut scratch.elements)?;
                writer.write_bytes(index, window.columns.start, &scratch.elements)?;
            }
            (Step::Repack, _, Some(blocks)) => {
                let read = blocks.read(tensor.geometry(), window)?;
                writer.write_blocks(index, window, read.element_bytes(), read.scale_bytes())?;
            }
            _ => with_float!(self.plan.output.dtype(index), T => self.decode::<T>(scratch))?,
        }
        Ok(None)
    }

    fn decode<T: Buffered>(&self, scratch: &mut Scratch) -> Result<()> {
        let Self { writer, index, tensor, window, .. } = *self;
        let [values, _] = T::buffers(&mut scratch.floats);
        tensor.read(tensor.row_axis(), window, values)?;
        if matches!(self.plan.purpose, Purpose::Relayout) {
            let (mut exact, mut rounded) = (Vec::<f32>::new(), vec![0.0_f32; values.len()]);
            tensor.read(tensor.row_axis(), window, &mut exact)?;
            convert(values, &mut rounded)?;
            let is_exact = tensor.plain().is_some() || exact == rounded;
            ensure!(
                is_exact,
                Unsupported,
                "this layout holds it dense, and {} would round it",
                T::NAME
            );
        }
        writer.write_values(index, tensor.geometry(), window, values)
    }

    fn quantize<T: Buffered>(
        &self,
        encoder: &Encoder,
        axis: usize,
        scratch: &mut Scratch,
    ) -> Result<ErrorStats> {
        let Self { writer, index, tensor, window, .. } = *self;
        let Scratch { floats, elements, scales } = scratch;
        let [values, decoded] = T::buffers(floats);
        tensor.read(axis, window, values)?;
        decoded.resize(values.len(), T::default());

        // Rows of whole blocks are one run; a ragged row is a run of its own.
        let (format, backend, row_len) =
            (Format(encoder.format), Backend::current(), window.columns.len());
        let run_len =
            if row_len.is_multiple_of(format.block_len()) { values.len() } else { row_len };
        let ((run_bytes, run_blocks), runs) = (format.plane_sizes(run_len), values.len() / run_len);
        elements.resize(runs * run_bytes, 0);
        scales.resize(runs * run_blocks, 0);
        let planes = elements.chunks_mut(run_bytes).zip(scales.chunks_mut(run_blocks));
        for ((elements, scales), (values, decoded)) in
            planes.zip(values.chunks(run_len).zip(decoded.chunks_mut(run_len)))
        {
            backend.quantize(encoder, T::erase(values), 0, elements, scales);
            backend.dequantize(
                format.0,
                elements,
                scales,
                TensorFactor::Multiply(encoder.factor),
                T::erase_mut(decoded),
            );
        }

        // One scan finds both a bad weight and one that rounds past its own type.
        if let Some(decoded_at) = first_non_finite(decoded) {
            let (at, cause) = match first_non_finite(values) {
                Some(at) => (
                    at,
                    "cannot be quantized; repair it, or leave the tensor dense with --keep".into(),
                ),
                None => (
                    decoded_at,
                    format!("would decode past the range of {}; try --scale-rule floor", T::NAME),
                ),
            };
            return Err(error!(
                NonFinite,
                "{:?} at {:?} {cause}",
                values[at],
                tensor.place(axis, window, at)
            ));
        }
        writer.write_blocks(index, window, elements, scales)?;
        Ok(ErrorStats::of_slices(values, decoded))
    }
}

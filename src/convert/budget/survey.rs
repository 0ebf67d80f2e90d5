//! Estimates each weight's quantization error in each candidate format, for the target size, from
//! one read of the tensor and a sample of its rows.

use super::groups::Group;
use crate::checkpoint::Checkpoint;
use crate::checkpoint::decode::scalars::with_float;
use crate::convert::ImportanceMatrix;
use crate::convert::jobs::in_order;
use crate::convert::scratch::{Buffered, Floats};
use crate::encoding::Encoding;
use crate::encoding::method::Method;
use crate::error::Result;
use crate::family::View;
use crate::kernel::Backend;
use crate::progress::Monitor;
use crate::region::Region;

/// About how many of a tensor's values are sampled.
const SAMPLE_LEN: usize = 1 << 15;
/// Of a larger stack of experts only the sample is read, or planning would take as long as writing.
const LARGEST_STACK: usize = 1 << 27;
const BLOCK_LEN: usize = 32;
/// A penalty on MX formats: power-of-two scales cost more than their error shows. Calibrated or
/// not, the KL divergences of MXFP4 and NVFP4 differ by about this much more than their errors do.
const COARSE_SCALES: f64 = 1.25;
/// A penalty on FP8, whose inputs are always rounded, and as coarsely as its weights.
const ROUNDED_INPUTS: f64 = 2.0;

pub(super) struct Survey {
    /// The squared error relative to the squared weights, for each candidate of the tensor's group.
    pub errors: Vec<f64>,
    /// The largest magnitude over the root mean square.
    pub peak: f64,
}

/// Surveys each output tensor of each group.
pub(super) fn take(
    source: &Checkpoint,
    groups: &[Group],
    matrix: Option<&ImportanceMatrix>,
    monitor: &Monitor<'_>,
) -> Result<Vec<Vec<Survey>>> {
    let outputs =
        groups.iter().flat_map(|group| group.outputs.iter().map(move |view| (group, view)));
    monitor.start("surveying", outputs.clone().map(|(_, view)| view.len() as u64).sum())?;
    let work = |floats: &mut Floats, (group, view): (&Group, &View)| {
        let dtype = source.value_type_of(view);
        let sample =
            with_float!(dtype, T => Sample::read::<T>(source, view, matrix, floats, monitor))?;
        // The source's own FP8 passes through.
        let stored = source.fp8_format_of(view).map(Encoding::Fp8);
        let lossy = group
            .candidates
            .iter()
            .map(|candidate| candidate.method.filter(|method| Some(method.encoding) != stored));
        let errors = lossy.map(|method| method.map_or(Ok(0.0), |method| sample.error(method)));
        let peak = finite_or_zero(f64::from(sample.amax) / sample.mean_square().sqrt());
        Ok(Survey { errors: errors.collect::<Result<_>>()?, peak })
    };
    let mut all = Vec::new();
    in_order(outputs, work, |survey| all.push(survey))?;
    let mut all = all.into_iter();
    Ok(groups.iter().map(|group| all.by_ref().take(group.outputs.len()).collect()).collect())
}

pub(super) struct Sample {
    /// Evenly spaced rows, one after another.
    pub values: Vec<f32>,
    /// The importance of each value, if there is a matrix of them.
    pub importances: Option<Vec<f32>>,
    /// The largest magnitude that was read.
    pub amax: f32,
}

impl Sample {
    fn read<T: Buffered>(
        source: &Checkpoint,
        view: &View,
        matrix: Option<&ImportanceMatrix>,
        floats: &mut Floats,
        monitor: &Monitor<'_>,
    ) -> Result<Self> {
        let mut sample = Self { values: Vec::new(), importances: None, amax: 0.0 };
        let [values, _] = T::buffers(floats);
        // An odd step takes in both of two interleaved projections.
        let step = (view.len() / SAMPLE_LEN) | 1;
        let is_skimmed = view.matrices() > 1 && view.len() > LARGEST_STACK;
        for mut region in view.regions(source.equal_parts(view)) {
            monitor.advance(region.len() as u64)?;
            if is_skimmed {
                let row = region.rows.start.next_multiple_of(step);
                if !region.rows.contains(&row) {
                    continue;
                }
                region.rows = row..row + 1;
            }
            source.read_values(view, &region, values)?;
            // NaN and infinity are reported later, by quantizing.
            let amax = finite_or_zero(Backend::current().amax(T::erase(values)));
            sample.amax = sample.amax.max(amax as f32);
            let rows = region.rows.clone().zip(values.chunks(region.columns.len()));
            for (row, values) in rows.filter(|(row, _)| row % step == 0) {
                sample
                    .values
                    .extend(values.iter().map(|value| finite_or_zero(value.widen()) as f32));
                // Blocks must not run on into the next row.
                sample.values.resize(sample.values.len().next_multiple_of(BLOCK_LEN), 0.0);
                let row = Region { rows: row..row + 1, columns: region.columns.clone() };
                if let Some(importances) = matrix.and_then(|matrix| matrix.of(view, &row)) {
                    sample.importances.get_or_insert_default().extend(importances);
                }
            }
        }
        Ok(sample)
    }

    fn mean_square(&self) -> f64 {
        self.values.iter().map(|&value| f64::from(value).powi(2)).sum::<f64>()
            / self.values.len() as f64
    }

    pub fn error(&self, method: Method) -> Result<f64> {
        let mut rounded = self.values.clone();
        method.encoder(|| self.amax)?.fake_quantize(&mut rounded, self.importances.as_deref());
        let importances = self.importances.iter().flatten().copied().chain(std::iter::repeat(1.0));
        let (mut signal, mut noise) = (0.0, 0.0);
        for ((&value, rounded), importance) in self.values.iter().zip(rounded).zip(importances) {
            signal += f64::from(importance) * f64::from(value).powi(2);
            noise += f64::from(importance) * f64::from(value - rounded).powi(2);
        }
        let penalty = match method.encoding {
            Encoding::Fp8(_) => ROUNDED_INPUTS,
            encoding if encoding.is_mx() => COARSE_SCALES,
            _ => 1.0,
        };
        // A format that overflows loses everything.
        Ok(if noise.is_finite() { penalty * finite_or_zero(noise / signal) } else { 1.0 })
    }
}

fn finite_or_zero(value: f64) -> f64 {
    if value.is_finite() { value } else { 0.0 }
}

//! Estimates each weight's quantization error in each candidate format, for the target size, from
//! one read of the tensor and a sample of its rows.

use super::groups::Group;
use crate::checkpoint::Checkpoint;
use crate::checkpoint::decode::scalars::with_float;
use crate::convert::jobs::in_order;
use crate::convert::recipe::method::Method;
use crate::convert::scratch::{Buffered, Floats};
use crate::error::Result;
use crate::family::View;
use crate::kernel::Backend;
use crate::progress::Monitor;
use crate::tensor::ErrorStats;

/// About how many of a tensor's values are sampled.
const SAMPLE_LEN: usize = 1 << 16;
/// A penalty on MX formats: power-of-two scales cost more than their error shows. Calibrated or
/// not, the KL divergences of MXFP4 and NVFP4 differ by about this much more than their errors do.
const COARSE_SCALES: f64 = 1.25;

pub(super) struct Survey {
    /// The squared error relative to the squared weights, for each candidate of the tensor's group.
    pub errors: Vec<f64>,
    /// The largest magnitude over the root mean square.
    pub peak: f64,
}

/// Surveys each member of each group.
pub(super) fn take(
    source: &Checkpoint,
    groups: &[Group],
    monitor: &Monitor<'_>,
) -> Result<Vec<Vec<Survey>>> {
    let members =
        groups.iter().flat_map(|group| group.members.iter().map(move |view| (group, view)));
    monitor.start("surveying", members.clone().map(|(_, view)| view.len() as u64).sum())?;
    let work = |floats: &mut Floats, (group, view): (&Group, &View)| {
        let dtype = source.value_type_of(view);
        let sample = with_float!(dtype, T => Sample::read::<T>(source, view, floats, monitor))?;
        let errors = group
            .candidates
            .iter()
            .map(|candidate| candidate.method.map_or(Ok(0.0), |method| sample.error(method)));
        let peak = finite_or_zero(f64::from(sample.amax) / sample.mean_square().sqrt());
        Ok(Survey { errors: errors.collect::<Result<_>>()?, peak })
    };
    let mut all = Vec::new();
    in_order(members, work, |survey| all.push(survey))?;
    let mut all = all.into_iter();
    Ok(groups.iter().map(|group| all.by_ref().take(group.members.len()).collect()).collect())
}

struct Sample {
    /// Evenly spaced rows.
    rows: Vec<Vec<f32>>,
    /// The largest magnitude of the whole tensor.
    amax: f32,
}

impl Sample {
    fn read<T: Buffered>(
        source: &Checkpoint,
        view: &View,
        floats: &mut Floats,
        monitor: &Monitor<'_>,
    ) -> Result<Self> {
        let mut sample = Self { rows: Vec::new(), amax: 0.0 };
        let [values, _] = T::buffers(floats);
        // An odd step takes in both of two interleaved projections.
        let step = (view.len() / SAMPLE_LEN) | 1;
        for region in view.regions(source.equal_parts(view)) {
            monitor.advance(region.len() as u64)?;
            source.read_values(view, &region, values)?;
            // NaN and infinity are reported later, by quantizing.
            let amax = finite_or_zero(Backend::current().amax(T::erase(values)));
            sample.amax = sample.amax.max(amax as f32);
            let rows = region.rows.clone().zip(values.chunks(region.columns.len()));
            let taken = rows.filter(|(row, _)| row % step == 0);
            sample.rows.extend(
                taken.map(|(_, row)| row.iter().map(|value| value.widen() as f32).collect()),
            );
        }
        Ok(sample)
    }

    fn mean_square(&self) -> f64 {
        let values = || self.rows.iter().flatten();
        values().map(|&value| f64::from(value).powi(2)).sum::<f64>() / values().count() as f64
    }

    fn error(&self, method: Method) -> Result<f64> {
        let encoder = method.quantizer().encoder(|| self.amax)?;
        let of_row = |row: &Vec<f32>| {
            let mut rounded = row.clone();
            Backend::current().round(&encoder, &mut rounded);
            ErrorStats::of_slices(row, &rounded)
        };
        let snr_db = self.rows.iter().map(of_row).sum::<ErrorStats>().snr_db();
        let penalty = if method.format.is_mx() { COARSE_SCALES } else { 1.0 };
        Ok(penalty * finite_or_zero(10_f64.powf(-snr_db / 10.0)))
    }
}

fn finite_or_zero(value: f64) -> f64 {
    if value.is_finite() { value } else { 0.0 }
}

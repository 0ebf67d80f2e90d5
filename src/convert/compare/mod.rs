//! `microscale compare`: the error (SNR, RMSE, clipping) of a candidate checkpoint against a
//! reference, tensor by tensor.

mod html;
pub(super) mod pairing;
mod text;
pub(super) mod usage;

use std::collections::BTreeMap;
use std::ops::ControlFlow;

use serde::Serialize;

use super::CodeUsage;
use super::jobs::in_order;
use super::listing::Filter;
use crate::checkpoint::Checkpoint;
use crate::error::Result;
use crate::progress::{Monitor, Progress};
use crate::region::Region;
use crate::tensor::{ErrorStats, Format};
use pairing::{Pair, Pairing};

/// What [`compare`] found.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Comparison {
    /// The error over all tensors that differ or are quantized.
    pub error: ErrorStats,
    /// The tensors that both have, in order of their names.
    pub tensors: Vec<TensorComparison>,
    /// The names that the candidate lacks.
    pub only_in_reference: Vec<String>,
    /// The names that the reference lacks.
    pub only_in_candidate: Vec<String>,
    /// How the candidate uses each format, by the format's name.
    pub usage: BTreeMap<String, CodeUsage>,
}

/// One tensor of a [`Comparison`].
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct TensorComparison {
    /// The tensor's name.
    pub name: String,
    /// The logical shape.
    pub shape: Vec<usize>,
    /// The format in the candidate, if it has one.
    pub format: Option<Format>,
    /// How the candidate stores it, as [`TensorInfo::encoding`](crate::TensorInfo::encoding) says.
    pub encoding: String,
    /// The size in the candidate.
    pub bytes: u64,
    /// The candidate's error.
    pub error: ErrorStats,
    /// The share of the reference's values that exceed what their block can hold.
    pub clipped_share: f64,
}

/// Compares the decoded values of every tensor that two checkpoints both have, in bounded memory.
///
/// MoE experts are compared in the reference's form, fused or split. If only one of the two is a
/// GGUF or an mlx-lm checkpoint, it is read under transformers' names.
///
/// ```
/// use microscale::{Checkpoint, compare};
///
/// let reference = Checkpoint::open("fixtures/models/llama")?;
/// let comparison = compare(&reference, &Checkpoint::open("fixtures/layouts/ct-mxfp4/model")?)?;
/// assert!((17.0..20.0).contains(&comparison.error.snr_db()));
/// # Ok::<(), microscale::Error>(())
/// ```
///
/// # Errors
///
/// If they have no name in common, if shapes differ, if a tensor cannot be decoded, or if a file
/// has changed since it was opened.
pub fn compare(reference: &Checkpoint, candidate: &Checkpoint) -> Result<Comparison> {
    compare_with(reference, candidate, |_| ControlFlow::Continue(()))
}

/// Like [`compare`], with an observer that is told the [`Progress`] and can cancel.
///
/// # Errors
///
/// As [`compare`], or if it is cancelled.
pub fn compare_with(
    reference: &Checkpoint,
    candidate: &Checkpoint,
    observer: impl FnMut(Progress) -> ControlFlow<()> + Send,
) -> Result<Comparison> {
    compare_filtered(reference, candidate, &Filter::default(), observer)
}

/// Like [`compare_with`], for the tensors that a filter takes. No others are read.
///
/// # Errors
///
/// As [`compare_with`], or if the filter matches no tensor.
pub fn compare_filtered(
    reference: &Checkpoint,
    candidate: &Checkpoint,
    filter: &Filter,
    observer: impl FnMut(Progress) -> ControlFlow<()> + Send,
) -> Result<Comparison> {
    let comparison =
        Pairing::new(reference, candidate, &|name| filter.takes(name)).and_then(|pairing| {
            let Pairing { pairs, only_in_reference, only_in_candidate } = &pairing;
            filter.check_taken(pairs.len() + only_in_reference.len() + only_in_candidate.len())?;
            measure(reference, candidate, pairing, &Monitor::new(observer))
        });
    reference.stamps().check().and(candidate.stamps().check()).and(comparison)
}

fn measure(
    reference: &Checkpoint,
    candidate: &Checkpoint,
    pairing: Pairing,
    monitor: &Monitor<'_>,
) -> Result<Comparison> {
    let Pairing { pairs, only_in_reference, only_in_candidate } = pairing;
    let blank = |pair: &Pair| TensorComparison {
        name: pair.reference.name.to_string(),
        shape: pair.reference.shape.to_vec(),
        format: candidate.format_of(&pair.candidate),
        encoding: candidate.tensor_of(&pair.candidate).encoding(),
        bytes: candidate.stored_bytes_of(&pair.candidate),
        error: ErrorStats::default(),
        clipped_share: 0.0,
    };
    let mut tensors: Vec<_> = pairs.iter().map(blank).collect();

    monitor.start("comparing", pairs.iter().map(|pair| pair.reference.len() as u64).sum())?;
    let regions = pairs.iter().enumerate().flat_map(|(index, pair)| {
        pair.regions(reference, candidate).map(move |region| (index, region))
    });
    let work = |buffers: &mut [Vec<f32>; 2], (index, region): (usize, Region)| {
        monitor.advance(region.len() as u64)?;
        Ok((index, Measured::of([reference, candidate], &pairs[index], &region, buffers)?))
    };
    let mut clipped = vec![0; pairs.len()];
    let mut usage = BTreeMap::<_, CodeUsage>::new();
    in_order(regions, work, |(index, measured)| {
        let tensor = &mut tensors[index];
        tensor.error = tensor.error + measured.error;
        if let Some((format, used)) = tensor.format.zip(measured.usage) {
            clipped[index] += used.clipped;
            tensor.clipped_share = clipped[index] as f64 / pairs[index].reference.len() as f64;
            *usage.entry(format.to_string()).or_default() += &used;
        }
    })?;

    let counted =
        tensors.iter().filter(|tensor| tensor.format.is_some() || tensor.error.max_error() != 0.0);
    let error = counted.map(|tensor| tensor.error).sum();
    Ok(Comparison { error, tensors, only_in_reference, only_in_candidate, usage })
}

/// What one region adds to a comparison.
struct Measured {
    error: ErrorStats,
    /// `None` unless the candidate has codes.
    usage: Option<CodeUsage>,
}

impl Measured {
    fn of(
        [reference, candidate]: [&Checkpoint; 2],
        pair: &Pair,
        region: &Region,
        [expected, found]: &mut [Vec<f32>; 2],
    ) -> Result<Self> {
        reference.read_values(&pair.reference, region, expected)?;
        candidate.read_values(&pair.candidate, region, found)?;
        let error = ErrorStats::of_slices(expected, found);
        if candidate.format_of(&pair.candidate).is_none() {
            return Ok(Self { error, usage: None });
        }
        let codes = candidate.read_codes(&pair.candidate, region)?;
        Ok(Self { error, usage: Some(CodeUsage::of(&codes, expected)) })
    }
}

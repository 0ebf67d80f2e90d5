//! The error of one checkpoint against another, tensor by tensor.

use std::collections::BTreeMap;

use serde::Serialize;

use super::CodeUsage;
use super::jobs::in_order;
use crate::checkpoint::{Checkpoint, TensorInfo};
use crate::error::{Result, ensure, error};
use crate::tensor::window::{Geometry, Window};
use crate::tensor::{ErrorStats, Format};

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
    /// Its name.
    pub name: String,
    /// Its logical shape.
    pub shape: Vec<usize>,
    /// Its format in the candidate, if it has one.
    pub format: Option<Format>,
    /// The candidate's error.
    pub error: ErrorStats,
    /// The share of the reference's values that exceed what their block can hold.
    pub clipped_share: f64,
}

/// Compares the decoded values of every tensor that two checkpoints both have, in bounded memory.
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
/// If they have no name in common, if shapes differ, or if a tensor cannot be decoded.
pub fn compare(reference: &Checkpoint, candidate: &Checkpoint) -> Result<Comparison> {
    let pairs: Vec<_> = reference
        .tensors()
        .iter()
        .filter_map(|own| Some((own, candidate.find(&own.name)?)))
        .collect();
    let (first, second) = (reference.path().display(), candidate.path().display());
    ensure!(
        !pairs.is_empty(),
        InvalidArgument,
        "{first} and {second} have no tensor name in common"
    );
    let mut tensors = Vec::new();
    for (own, other) in &pairs {
        if own.shape != other.shape {
            own.check_decodable().and(other.check_decodable())?;
            return other.blame(Err(error!(
                Shape,
                "has shape {:?}, but {:?} in the reference", other.shape, own.shape
            )));
        }
        if own.plain().is_none() && other.plain().is_none() && own.row_axis() != other.row_axis() {
            return other.blame(Err(error!(
                Unsupported,
                "has blocks along another axis than in the reference; dequantize one"
            )));
        }
        let (name, shape, format) = (own.name.clone(), own.shape.clone(), other.format());
        tensors.push(TensorComparison {
            name,
            shape,
            format,
            error: ErrorStats::default(),
            clipped_share: 0.0,
        });
    }

    let jobs = pairs.iter().enumerate().flat_map(|(index, &(own, other))| {
        let axis = if other.plain().is_some() { own.row_axis() } else { other.row_axis() };
        let parts = own.factor_count().max(other.factor_count());
        Geometry::new(&own.shape, axis).windows(parts).map(move |window| (index, axis, window))
    });
    let work = |buffers: &mut [Vec<f32>; 2], (index, axis, window): (usize, usize, Window)| {
        let (pair, [expected, found]) = (pairs[index], buffers);
        let geometry = Geometry::new(&pair.0.shape, axis);
        pair.0.read(geometry, &window, expected)?;
        pair.1.read(geometry, &window, found)?;
        Ok((index, ErrorStats::of_slices(expected, found), usage_of(pair.1, &window, expected)?))
    };
    let mut usage = BTreeMap::<_, CodeUsage>::new();
    in_order(jobs, work, |(index, error, used)| {
        let tensor = &mut tensors[index];
        tensor.error = tensor.error + error;
        if let Some((format, used)) = tensor.format.zip(used) {
            tensor.clipped_share +=
                used.clipped as f64 / pairs[index].0.shape.iter().product::<usize>() as f64;
            *usage.entry(format.to_string()).or_default() += &used;
        }
    })?;

    let lacking = |own: &Checkpoint, other: &Checkpoint| {
        own.tensors()
            .iter()
            .filter(|tensor| other.find(&tensor.name).is_none())
            .map(|t| t.name.clone())
            .collect()
    };
    let counted =
        tensors.iter().filter(|tensor| tensor.format.is_some() || tensor.error.max_error() != 0.0);
    Ok(Comparison {
        error: counted.map(|tensor| tensor.error).sum(),
        only_in_reference: lacking(reference, candidate),
        only_in_candidate: lacking(candidate, reference),
        tensors,
        usage,
    })
}

fn usage_of(tensor: &TensorInfo, window: &Window, reference: &[f32]) -> Result<Option<CodeUsage>> {
    let matrix = tensor.blocks().map(|blocks| blocks.read(tensor.geometry(), window)).transpose();
    Ok(tensor.blame(matrix)?.map(|matrix| CodeUsage::of(&matrix, reference)))
}

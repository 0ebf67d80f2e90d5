//! Which format each parameter of a torch model gets, by a recipe and within a size.

use microscale::cli::options::{self, RecipeOptions};
use microscale::model::external::{MeasuredWeight, mix_formats};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::commands::Flags;
use crate::errors::{guarded, parse};

#[derive(IntoPyObject)]
pub struct Assignment {
    format: String,
    scale_rule: Option<String>,
    axis: usize,
    group: usize,
    is_set: bool,
}

#[pyfunction]
pub fn assign(
    flags: Flags,
    shapes: Vec<(String, Vec<usize>)>,
) -> PyResult<Vec<Option<Assignment>>> {
    let convert = |assigned: microscale::Assignment| Assignment {
        format: assigned.format.to_string(),
        scale_rule: assigned.scale_rule.map(|rule| rule.to_string()),
        axis: assigned.block_axis.index(),
        group: assigned.group,
        is_set: assigned.is_set,
    };
    guarded(|| {
        let tensors = shapes.iter().map(|(name, shape)| (&**name, &**shape));
        let assigned =
            microscale::assign(&options::parse::<RecipeOptions>(flags)?.build()?, tensors)?;
        Ok(assigned.into_iter().map(|entry| entry.map(convert)).collect())
    })
}

#[pyfunction]
pub fn parse_size(text: &str) -> PyResult<u64> {
    options::parse_size(text).map_err(PyValueError::new_err)
}

/// A weight's number of values, a sample of its rows, its largest magnitude and its sensitivity.
type Measured = (usize, Vec<f32>, f32, f64);

#[pyfunction]
pub fn mix(
    narrowest: &str,
    groups: Vec<Vec<Measured>>,
    fixed_bytes: u64,
    bytes: u64,
) -> PyResult<Vec<String>> {
    let narrowest = parse(narrowest)?;
    let weight =
        |(len, sample, amax, sensitivity)| MeasuredWeight { len, sample, amax, sensitivity };
    let groups: Vec<_> =
        groups.into_iter().map(|group| group.into_iter().map(weight).collect()).collect();
    guarded(|| {
        Ok(mix_formats(narrowest, &groups, fixed_bytes, bytes)?
            .iter()
            .map(ToString::to_string)
            .collect())
    })
}

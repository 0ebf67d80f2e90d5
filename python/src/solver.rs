//! Bindings for `microscale.torch`: which format each parameter gets, and the GPTQ-style solver,
//! which quantizes one weight from its Hessian.

use microscale::Quantizer;
use microscale::cli::options::{self, RecipeOptions};
use microscale::ndarray::{ArrayView2, Ix2};
use pyo3::prelude::*;

use crate::array::BorrowedArray;
use crate::callbacks::Callbacks;
use crate::commands::Flags;
use crate::errors::{guarded, parse};
use crate::tensor::Tensor;
use crate::threads::compute;

#[derive(IntoPyObject)]
pub struct Assignment {
    format: String,
    scale_rule: Option<String>,
    axis: usize,
    group: usize,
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
    };
    guarded(|| {
        let tensors = shapes.iter().map(|(name, shape)| (&**name, &**shape));
        let assigned =
            microscale::assign(&options::parse::<RecipeOptions>(flags)?.build()?, tensors)?;
        Ok(assigned.into_iter().map(|entry| entry.map(convert)).collect())
    })
}

#[pyclass(module = "microscale._native")]
#[derive(Debug)]
pub struct Solver(microscale::model::Solver);

#[pymethods]
impl Solver {
    #[new]
    fn new(py: Python<'_>, hessian: BorrowedArray<'_>) -> PyResult<Self> {
        let hessian = matrix(&hessian)?;
        compute(py, hessian.len(), || Ok(Self(microscale::model::Solver::new(&hessian)?)))
    }

    fn quantize(
        &mut self,
        py: Python<'_>,
        weight: BorrowedArray<'_>,
        residual_correlation: Option<BorrowedArray<'_>>,
        format: &str,
        tensor_amax: f32,
    ) -> PyResult<Tensor> {
        let quantizer = Quantizer::new(parse(format)?).tensor_amax(tensor_amax);
        let weight = matrix(&weight)?;
        let residual_correlation = residual_correlation.as_ref().map(matrix).transpose()?;
        Callbacks::default().run(py, |observer| {
            Ok(Tensor(self.0.quantize_with(
                quantizer,
                &weight,
                residual_correlation.as_deref(),
                observer,
            )?))
        })
    }
}

fn matrix<'a>(values: &'a BorrowedArray<'_>) -> PyResult<ArrayView2<'a, f32>> {
    guarded(|| Ok(values.floats()?.into_dimensionality::<Ix2>()?))
}

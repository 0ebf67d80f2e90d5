//! Bindings of `quantize` and of the quantized tensor, which Python's `MxTensor` wraps.

use microscale::element::{Float, Overflow, Rounding};
use microscale::ndarray::{Array2, ArrayD, ArrayView1, ArrayViewD, Axis};
use microscale::{Batch, MxTensor, Quantizer, TensorFactor};
use numpy::{PyArray1, PyArrayMethods};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::array::{BorrowedArray, Kind, to_numpy, with_kind};
use crate::errors::{check_room, guarded, parse};
use crate::team::Team;
use crate::threads::{FEW_VALUES, compute};

#[pyclass(frozen, eq, from_py_object, module = "microscale._native")]
#[derive(Clone, Debug, PartialEq)]
pub struct Tensor(pub MxTensor);

/// The options of `quantize` that few calls set.
#[derive(FromPyObject)]
pub struct RareOptions<'py> {
    overflow: String,
    position: u64,
    /// Given scales, in place of a rule. `factor` is their global scale.
    scales: Option<BorrowedArray<'py>>,
    factor: f32,
}

#[pyfunction]
#[expect(clippy::too_many_arguments, reason = "an object of options would slow a small call")]
pub fn quantize(
    py: Python<'_>,
    values: BorrowedArray<'_>,
    format: &str,
    axis: isize,
    scale_rule: Option<&str>,
    rounding: &str,
    seed: u64,
    tensor_amax: Option<f32>,
    rare: Option<RareOptions<'_>>,
) -> PyResult<Tensor> {
    let format = parse(format)?;
    let mut quantizer = Quantizer::new(format).rounding(rounding_of(rounding, seed)?);
    if let Some(rule) = scale_rule {
        quantizer = quantizer.scale_rule(parse(rule)?);
    }
    if let Some(amax) = tensor_amax {
        quantizer = quantizer.tensor_amax(amax);
    }
    let mut given = None;
    if let Some(RareOptions { overflow, position, scales, factor }) = rare {
        quantizer = quantizer.overflow(overflow_of(&overflow)?).position(position);
        given = scales.as_ref().map(copy_of).transpose()?.zip(Some(TensorFactor::Multiply(factor)));
    }
    with_kind!(values.kind()?, T => {
        let values = values.floats::<T>()?;
        let axis = axis_of(axis, values.shape())?;
        let quantizer = quantizer.block_axis(axis);
        let row_len = values.len_of(axis);
        let (elements, scales) = format.plane_sizes(row_len);
        check_room(values.len() / row_len.max(1), elements + scales)?;
        compute(py, values.len(), || {
            Ok(Tensor(match &given {
                Some((scales, factor)) => quantizer.quantize_under(&values, scales, *factor)?,
                None => quantizer.quantize(&values)?,
            }))
        })
    })
}

#[pymethods]
impl Tensor {
    /// `shape` is in stored order, and `axis` is where its last one stands.
    #[new]
    fn new(
        format: &str,
        shape: Vec<usize>,
        axis: usize,
        planes: [BorrowedArray<'_>; 2],
        factors: Vec<f32>,
        divides: Vec<bool>,
    ) -> PyResult<Self> {
        let factor = |(factor, divides)| match divides {
            true => TensorFactor::Divide(factor),
            false => TensorFactor::Multiply(factor),
        };
        let factors: Vec<_> = factors.into_iter().zip(divides).map(factor).collect();
        guarded(|| {
            let [elements, scales] = &planes;
            let tensor = MxTensor::from_planes(
                parse(format)?,
                &shape,
                copy_of(elements)?,
                copy_of(scales)?,
            )?;
            Ok(Self(tensor.with_factors(factors)?.move_block_axis(Axis(axis))?))
        })
    }

    #[getter]
    fn format(&self) -> String {
        self.0.format().to_string()
    }

    #[getter]
    fn shape(&self) -> &[usize] {
        self.0.shape()
    }

    #[getter]
    fn axis(&self) -> usize {
        self.0.block_axis().index()
    }

    /// The bytes of elements, and of scales, in a row.
    #[getter]
    fn row_sizes(&self) -> (usize, usize) {
        self.0.format().plane_sizes(self.shape()[self.axis()])
    }

    fn elements<'py>(this: &Bound<'py, Self>) -> Bound<'py, PyArray1<u8>> {
        borrow(this, MxTensor::element_bytes)
    }

    fn scales<'py>(this: &Bound<'py, Self>) -> Bound<'py, PyArray1<u8>> {
        borrow(this, MxTensor::scale_bytes)
    }

    /// Each global scale, and whether it divides.
    fn factors(&self) -> (Vec<f32>, Vec<bool>) {
        let split = |factor: &TensorFactor| match *factor {
            TensorFactor::Divide(divisor) => (divisor, true),
            other => (other.apply(1.0), false),
        };
        self.0.factors().iter().map(split).unzip()
    }

    fn dequantize<'py>(&self, py: Python<'py>, kind: Kind) -> PyResult<Bound<'py, PyAny>> {
        with_kind!(kind, T => {
            check_room(self.len(), size_of::<T>())?;
            to_numpy(py, compute(py, self.len(), || Ok(self.0.dequantize::<T>()))?)
        })
    }

    fn gather<'py>(
        &self,
        py: Python<'py>,
        rows: Vec<usize>,
        kind: Kind,
    ) -> PyResult<Bound<'py, PyAny>> {
        let shape = [rows.len(), self.shape()[self.axis()]];
        let len = shape[0].saturating_mul(shape[1]);
        with_kind!(kind, T => {
            check_room(len, size_of::<T>())?;
            let mut values = Array2::<T>::default(shape);
            compute(py, len, || Ok(self.0.gather_into(&rows, &mut values)?))?;
            to_numpy(py, values.into_dyn())
        })
    }

    /// `x` has any axes before its last, and so has the result. `team` counts torch's threads.
    fn linear<'py>(
        &self,
        py: Python<'py>,
        x: BorrowedArray<'py>,
        team: Option<u16>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let team = team.and_then(Team::of);
        with_kind!(x.kind()?, T => to_numpy(py, self.times(py, x.floats::<T>()?, team)?))
    }

    fn linear_mx<'py>(&self, py: Python<'py>, x: &Self) -> PyResult<Bound<'py, PyAny>> {
        check_room(x.rows().saturating_mul(self.rows()).saturating_add(x.len()), size_of::<f32>())?;
        let y = compute(py, x.rows().saturating_mul(self.len()).max(x.len()), || {
            match x.shape().len() {
                1 => Ok(self.0.matvec_mx(&x.0)?.into_dyn()),
                _ => Ok(self.0.linear_mx(&x.0)?.into_dyn()),
            }
        });
        to_numpy(py, y?)
    }

    fn dot(&self, py: Python<'_>, other: &Self) -> PyResult<f32> {
        compute(py, self.len(), || Ok(self.0.dot(&other.0)?))
    }

    fn transposed(&self) -> PyResult<Self> {
        guarded(|| Ok(Self(self.0.transposed()?)))
    }

    fn slice_outer(&self, start: usize, stop: usize) -> PyResult<Self> {
        guarded(|| Ok(Self(self.0.slice_outer(start..stop)?)))
    }

    fn index_outer(&self, index: usize) -> PyResult<Self> {
        guarded(|| Ok(Self(self.0.index_outer(index)?)))
    }
}

impl Tensor {
    fn times<T: Float>(
        &self,
        py: Python<'_>,
        x: ArrayViewD<'_, T>,
        team: Option<Team>,
    ) -> PyResult<ArrayD<f32>> {
        let Some((&inputs, leading)) = x.shape().split_last() else {
            return Err(PyValueError::new_err("cannot multiply by a scalar"));
        };
        let count = leading.iter().product::<usize>();
        let outputs = self.rows();
        check_room(count.saturating_mul(inputs.next_multiple_of(32) + outputs), size_of::<f32>())?;
        // An error is to tell the shape of the whole matrix, and not of a band.
        let team = team.filter(|_| self.shape().len() == 2 && inputs == self.shape()[self.axis()]);
        let len = count.saturating_mul(self.len());
        let team = team.filter(|_| len > FEW_VALUES);
        let work = || {
            let mut batch = Batch::new();
            let mut y = Array2::zeros((count, outputs));
            batch.assign(&x.to_shape((count, inputs))?);
            match team {
                Some(team) => team.linear_into(&self.0, &batch, &mut y)?,
                None => self.0.linear_into(&batch, &mut y)?,
            }
            Ok(y.into_shape_with_order([leading, &[outputs]].concat())?)
        };
        match team {
            Some(_) => guarded(|| py.detach(work)),
            None => compute(py, len, work),
        }
    }

    fn len(&self) -> usize {
        self.shape().iter().product()
    }

    fn rows(&self) -> usize {
        let others = self.shape().iter().enumerate().filter(|&(axis, _)| axis != self.axis());
        others.map(|(_, len)| len).product()
    }
}

/// A plane as a read-only array, which keeps the tensor alive.
#[expect(unsafe_code, reason = "numpy can only be told that the bytes will stay")]
fn borrow<'py>(
    tensor: &Bound<'py, Tensor>,
    plane: fn(&MxTensor) -> &[u8],
) -> Bound<'py, PyArray1<u8>> {
    let bytes = ArrayView1::from(plane(&tensor.get().0));
    // SAFETY: the class is frozen, so its planes neither move nor change while it lives.
    let array = unsafe { PyArray1::borrow_from_array(&bytes, tensor.clone().into_any()) };
    array.readwrite().make_nonwriteable();
    array
}

fn copy_of(plane: &BorrowedArray<'_>) -> PyResult<Vec<u8>> {
    let bytes = plane.bytes()?;
    check_room(bytes.len(), 1)?;
    Ok(bytes.as_slice().map_or_else(|| bytes.iter().copied().collect(), Vec::from))
}

/// A negative axis counts from the last.
fn axis_of(axis: isize, shape: &[usize]) -> PyResult<Axis> {
    let from_first = if axis < 0 { axis + shape.len() as isize } else { axis };
    let found = usize::try_from(from_first).ok().filter(|&axis| axis < shape.len());
    found
        .map(Axis)
        .ok_or_else(|| PyValueError::new_err(format!("shape {shape:?} has no axis {axis}")))
}

fn rounding_of(name: &str, seed: u64) -> PyResult<Rounding> {
    let all = [
        ("ties-to-even", Rounding::TiesToEven),
        ("ties-away", Rounding::TiesAway),
        ("ties-toward-zero", Rounding::TiesTowardZero),
        ("toward-zero", Rounding::TowardZero),
        ("up", Rounding::Up),
        ("down", Rounding::Down),
        ("stochastic", Rounding::Stochastic { seed }),
    ];
    let found = all.iter().find(|(known, _)| *known == name).map(|&(_, rounding)| rounding);
    found.ok_or_else(|| {
        let names = all.map(|(known, _)| known).join(", ");
        PyValueError::new_err(format!("unknown rounding `{name}`; expected one of {names}"))
    })
}

fn overflow_of(name: &str) -> PyResult<Overflow> {
    match name {
        "saturate" => Ok(Overflow::Saturate),
        "non-finite" => Ok(Overflow::NonFinite),
        _ => Err(PyValueError::new_err(format!(
            "unknown overflow `{name}`; expected saturate or non-finite"
        ))),
    }
}

//! Bindings of `encode` and `decode`: casting arrays between number types, with no block scale.

use anyhow::Result;
use microscale::cast::{decode_as, encode_as};
use microscale::ndarray::{ArrayD, ArrayViewD, Axis};
use numpy::PyArray;
use pyo3::prelude::*;

use crate::array::{BorrowedArray, Kind, to_numpy, with_kind};
use crate::errors::{check_room, parse};
use crate::threads::compute;

/// Scattered values are gathered in pieces that stay in cache.
const PIECE_LEN: usize = 1 << 16;

#[pyfunction]
pub fn encode<'py>(
    py: Python<'py>,
    values: BorrowedArray<'py>,
    ty: &str,
) -> PyResult<Bound<'py, PyAny>> {
    let ty = parse(ty)?;
    let codes = with_kind!(values.kind()?, T => {
        map(py, values.floats::<T>()?, |values, codes| Ok(encode_as(ty, values, codes)?))
    });
    Ok(PyArray::from_owned_array(py, codes?).into_any())
}

#[pyfunction]
pub fn decode<'py>(
    py: Python<'py>,
    codes: BorrowedArray<'py>,
    ty: &str,
    kind: Kind,
) -> PyResult<Bound<'py, PyAny>> {
    let ty = parse(ty)?;
    let codes = codes.bytes()?;
    with_kind!(kind, T => {
        to_numpy::<T>(py, map(py, codes, |codes, values| Ok(decode_as(ty, codes, values)?))?)
    })
}

fn map<A: Copy + Sync, B: bytemuck::Pod + Send>(
    py: Python<'_>,
    from: ArrayViewD<'_, A>,
    cast: impl Fn(&[A], &mut [B]) -> Result<()> + Sync,
) -> PyResult<ArrayD<B>> {
    check_room(from.len(), size_of::<B>())?;
    compute(py, from.len(), || {
        let mut to = bytemuck::zeroed_vec(from.len());
        fill(from.view(), &mut to, &cast)?;
        Ok(ArrayD::from_shape_vec(from.raw_dim(), to)?)
    })
}

fn fill<A: Copy + Sync, B: Send>(
    from: ArrayViewD<'_, A>,
    to: &mut [B],
    cast: &(impl Fn(&[A], &mut [B]) -> Result<()> + Sync),
) -> Result<()> {
    let outermost = from.shape().iter().position(|&len| len > 1);
    let Some(axis) = outermost.filter(|_| from.len() > PIECE_LEN) else {
        return cast(from.as_standard_layout().as_slice().expect("in standard layout"), to);
    };
    let middle = from.shape()[axis] / 2;
    let (first, second) = from.split_at(Axis(axis), middle);
    let (to_first, to_second) = to.split_at_mut(first.len());
    let halves = rayon::join(|| fill(first, to_first, cast), || fill(second, to_second, cast));
    halves.0.and(halves.1)
}

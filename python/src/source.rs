//! A checkpoint as the transformers runner reads it: some rows at a time, decoded to `f32`.

use std::sync::Arc;

use microscale::model::external::{self, InputRounding, Matrices, Matrix, Reader, failure};
use microscale::{ErrorKind, Result};
use numpy::{PyArray1, PyArray2, PyArrayMethods, PyReadonlyArray2, PyUntypedArrayMethods};
use pyo3::prelude::*;
use rayon::{ThreadPool, ThreadPoolBuilder};

use crate::checkpoint::{Checkpoint, TransformersModel};
use crate::link::{attached, carried};
use crate::threads::STACK_BYTES;

/// What all slices of one checkpoint share.
pub struct Context {
    pub reader: Reader,
    /// A pool of its own, since a thread of the caller's waits for Python.
    pub workers: Arc<ThreadPool>,
}

impl Context {
    pub fn run<T: Send>(
        &self,
        py: Python<'_>,
        work: impl FnOnce(&Reader) -> Result<T> + Send,
    ) -> PyResult<T> {
        py.detach(|| self.workers.install(|| work(&self.reader))).map_err(carried)
    }
}

#[pyclass(frozen, module = "microscale._native")]
pub struct Source {
    pub context: Arc<Context>,
    #[pyo3(get)]
    model: Py<TransformersModel>,
}

impl Source {
    pub fn new(reader: Reader) -> Result<Self> {
        let model =
            TransformersModel(microscale::TransformersModel::new(reader.checkpoint.clone())?);
        let workers = ThreadPoolBuilder::new()
            .num_threads(rayon::current_num_threads())
            .stack_size(STACK_BYTES)
            .build();
        let workers =
            Arc::new(workers.map_err(|cause| failure(ErrorKind::Io, &cause.to_string()))?);
        let model = attached(|py| Py::new(py, model))?;
        Ok(Self { context: Arc::new(Context { reader, workers }), model })
    }

    fn slice(&self, inner: external::Slice) -> Slice {
        Slice { inner, context: self.context.clone() }
    }
}

#[pymethods]
impl Source {
    #[getter]
    fn threads(&self) -> usize {
        self.context.workers.current_num_threads()
    }

    #[getter]
    fn checkpoint(&self) -> Checkpoint {
        self.context.reader.checkpoint.clone().into()
    }

    /// The input axis and the slices of each matrix, if the tensor is made of matrices.
    fn matrices(&self, name: &str) -> PyResult<Option<(usize, Vec<Vec<Slice>>)>> {
        let found = Matrices::of(&self.model.get().0, name).map_err(carried)?;
        let of_matrix =
            |slices: Vec<_>| slices.into_iter().map(|slice| self.slice(slice)).collect();
        Ok(found
            .map(|Matrices { axis, slices }| (axis, slices.into_iter().map(of_matrix).collect())))
    }

    fn whole(&self, name: &str) -> PyResult<Slice> {
        Ok(self.slice(external::Slice::whole(&self.model.get().0, name).map_err(carried)?))
    }
}

/// Some rows of one stored tensor.
#[pyclass(frozen, module = "microscale._native")]
pub struct Slice {
    pub inner: external::Slice,
    pub context: Arc<Context>,
}

#[pymethods]
impl Slice {
    #[getter]
    fn shape(&self) -> (usize, usize) {
        (self.inner.rows.len(), self.inner.row_len())
    }

    #[getter]
    fn tensor(&self) -> usize {
        self.inner.tensor()
    }

    #[getter]
    fn stored_rows(&self) -> usize {
        self.inner.stored_rows()
    }

    #[getter]
    fn is_gate(&self) -> bool {
        self.inner.is_gate()
    }

    #[getter]
    fn projects_keys(&self) -> bool {
        self.context.reader.projects_keys(&self.inner)
    }

    /// How engines round the keys and the values that its attention caches, if they do.
    fn cache_rounding(&self) -> Option<[Rounder; 2]> {
        let roundings = self.context.reader.cache_rounding(&self.inner)?;
        Some(roundings.map(|rounding| Rounder(rounding, self.context.workers.clone())))
    }

    fn cut(&self, start: usize, stop: usize) -> Self {
        Self { inner: self.inner.part(start..stop), context: self.context.clone() }
    }

    fn read<'py>(&self, py: Python<'py>) -> PyResult<Floats<'py>> {
        to_numpy(py, self.context.run(py, |reader| reader.read(&self.inner))?)
    }

    fn gather<'py>(&self, py: Python<'py>, rows: Vec<u32>) -> PyResult<Floats<'py>> {
        to_numpy(py, self.context.run(py, |reader| reader.gather(&self.inner, &rows))?)
    }

    /// How engines round the inputs of its layer, if they do.
    fn input_rounding(&self) -> PyResult<Option<Rounder>> {
        let rounding = self.context.reader.input_rounding(&self.inner).map_err(carried)?;
        Ok(rounding.map(|rounding| Rounder(rounding, self.context.workers.clone())))
    }
}

/// A function that rounds a layer's inputs.
#[pyclass(frozen, eq, module = "microscale._native")]
pub struct Rounder(pub InputRounding, pub Arc<ThreadPool>);

impl PartialEq for Rounder {
    fn eq(&self, other: &Self) -> bool {
        self.0 == other.0
    }
}

#[pymethods]
impl Rounder {
    fn round<'py>(
        &self,
        py: Python<'py>,
        inputs: PyReadonlyArray2<'_, f32>,
    ) -> PyResult<Floats<'py>> {
        let mut inputs = to_matrix(&inputs)?;
        py.detach(|| self.1.install(|| self.0.apply(&mut inputs)));
        to_numpy(py, inputs)
    }
}

pub type Floats<'py> = Bound<'py, PyArray2<f32>>;

/// The library's columns are numpy's rows.
fn to_numpy(py: Python<'_>, matrix: Matrix) -> PyResult<Floats<'_>> {
    let shape = [matrix.columns(), matrix.rows()];
    PyArray1::from_vec(py, matrix.values).reshape(shape)
}

pub fn to_matrix(values: &PyReadonlyArray2<'_, f32>) -> PyResult<Matrix> {
    Ok(Matrix::from_values(values.shape()[1], values.to_vec()?))
}

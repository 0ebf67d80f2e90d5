//! Bindings for opening a checkpoint, reading its tensors, and saving tensors as safetensors.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::{Path, PathBuf};

use microscale::cli::options::{self, Output};
use microscale::model::external::Matrices;
use microscale::{TensorRef, hub};
use numpy::{PyArray1, PyReadonlyArray1};
use pyo3::prelude::*;

use crate::array::{Kind, to_numpy, with_kind};
use crate::callbacks::abandonable;
use crate::commands::Flags;
use crate::errors::{guarded, missing_tensor};
use crate::tensor::Tensor;
use crate::threads::compute;

/// Reading may wait for a disk, however little it is.
const ANY_LEN: usize = usize::MAX;

#[pyclass(frozen, module = "microscale._native")]
#[derive(Clone, Debug)]
pub struct Checkpoint {
    pub inner: microscale::Checkpoint,
    /// The path or Hugging Face id, as the caller gave it.
    pub source: PathBuf,
    #[pyo3(get)]
    warning: Option<String>,
}

impl From<microscale::Checkpoint> for Checkpoint {
    fn from(inner: microscale::Checkpoint) -> Self {
        Self { source: inner.path().into(), inner, warning: None }
    }
}

#[derive(IntoPyObject)]
struct Description<'a> {
    name: &'a str,
    shape: &'a [usize],
    format: Option<String>,
    axis: Option<usize>,
    stored_type: Option<String>,
    encoding: String,
    bytes: u64,
}

#[pymethods]
impl Checkpoint {
    #[new]
    fn new(py: Python<'_>, source: PathBuf) -> PyResult<Self> {
        abandonable(py, move || {
            let path = hub::resolve(&source)?;
            let warning = hub::partial_cache_warning(&source, &path);
            Ok(Self { inner: microscale::Checkpoint::open(path)?, source, warning })
        })
    }

    #[pyo3(signature = (adapter=None))]
    fn whole_model(&self, py: Python<'_>, adapter: Option<PathBuf>) -> PyResult<Self> {
        let this = self.clone();
        abandonable(py, move || {
            let merge =
                |model: microscale::Checkpoint, adapter| model.with_adapter(hub::resolve(adapter)?);
            Ok(Self {
                inner: adapter.into_iter().try_fold(hub::with_base(this.inner)?, merge)?,
                ..this
            })
        })
    }

    #[getter]
    fn is_adapter(&self) -> bool {
        self.inner.is_adapter()
    }

    #[getter]
    fn adapters(&self) -> Vec<&Path> {
        self.inner.adapter_folders().collect()
    }

    #[getter]
    fn path(&self) -> &Path {
        self.inner.path()
    }

    #[getter]
    fn layout(&self) -> String {
        self.inner.layout().to_string()
    }

    fn config_json(&self) -> Option<String> {
        self.inner.config_json()
    }

    fn metadata(&self) -> &BTreeMap<String, String> {
        self.inner.metadata()
    }

    fn names(&self) -> Vec<&str> {
        self.inner.tensors().iter().map(|info| info.name()).collect()
    }

    fn info(&self, py: Python<'_>, name: &str) -> PyResult<Description<'_>> {
        let info = self.inner.info(name).map_err(|error| missing_tensor(py, &error, name))?;
        Ok(Description {
            name: info.name(),
            shape: info.shape(),
            format: info.format().map(|format| format.to_string()),
            axis: info.block_axis().map(|axis| axis.index()),
            stored_type: info.stored_type(),
            encoding: info.encoding(),
            bytes: info.stored_bytes(),
        })
    }

    fn tensor(&self, py: Python<'_>, name: &str, part: Option<Ends>) -> PyResult<Tensor> {
        compute(py, ANY_LEN, || match part {
            Some(ends) => Ok(Tensor(self.inner.tensor_slice(name, ends.range())?)),
            None => Ok(Tensor(self.inner.tensor(name)?)),
        })
    }

    fn array<'py>(
        &self,
        py: Python<'py>,
        name: &str,
        part: Option<Ends>,
        kind: Kind,
    ) -> PyResult<Bound<'py, PyAny>> {
        with_kind!(kind, T => {
            let values = compute(py, ANY_LEN, || match part {
                Some(ends) => Ok(self.inner.array_slice::<T>(name, ends.range())?),
                None => Ok(self.inner.array_as(name)?),
            });
            to_numpy(py, values?)
        })
    }

    fn bytes<'py>(&self, py: Python<'py>, name: &str) -> PyResult<Bound<'py, PyArray1<u8>>> {
        Ok(PyArray1::from_vec(py, compute(py, ANY_LEN, || Ok(self.inner.bytes(name)?))?))
    }
}

#[derive(Clone, Copy, FromPyObject)]
struct Ends(usize, usize);

impl Ends {
    fn range(self) -> Range<usize> {
        self.0..self.1
    }
}

/// The fields of `microscale.torch`'s `Inputs`.
type Inputs = (String, Option<String>, Option<f32>, Option<usize>);

#[pyclass(frozen, module = "microscale._native")]
#[derive(Debug)]
pub struct TransformersModel(pub microscale::TransformersModel);

#[pymethods]
impl TransformersModel {
    #[new]
    fn new(py: Python<'_>, checkpoint: &Checkpoint) -> PyResult<Self> {
        compute(py, ANY_LEN, || {
            Ok(Self(microscale::TransformersModel::new(checkpoint.inner.clone())?))
        })
    }

    fn config_json(&self) -> String {
        self.0.config_json()
    }

    fn shapes(&self) -> BTreeMap<&str, &[usize]> {
        self.0.tensors().collect()
    }

    fn matrices(&self, py: Python<'_>, name: &str) -> PyResult<Vec<Tensor>> {
        compute(py, ANY_LEN, || Ok(self.0.matrices(name)?.into_iter().map(Tensor).collect()))
    }

    /// The input axis, and how the inputs of each matrix are rounded, if the tensor is made of matrices.
    fn input_roundings(
        &self,
        checkpoint: &Checkpoint,
        name: &str,
    ) -> PyResult<Option<(usize, Vec<Option<Inputs>>)>> {
        guarded(|| {
            let Some(matrices) = Matrices::of(&self.0, name)? else { return Ok(None) };
            let each = matrices.input_roundings(&checkpoint.inner)?.into_iter();
            Ok(Some((matrices.axis, each.map(|rounding| Some(rounding?.describe())).collect())))
        })
    }

    fn array<'py>(&self, py: Python<'py>, name: &str, kind: Kind) -> PyResult<Bound<'py, PyAny>> {
        with_kind!(kind, T => to_numpy(py, compute(py, ANY_LEN, || Ok(self.0.array_as::<T>(name)?))?))
    }
}

#[derive(FromPyObject)]
pub enum Saved<'py> {
    Packed(Tensor),
    /// A type as safetensors names it, a shape, and the bytes of the values.
    Plain(String, Vec<usize>, PyReadonlyArray1<'py, u8>),
}

#[pyfunction]
pub fn save(py: Python<'_>, flags: Flags, tensors: Vec<(String, Saved<'_>)>) -> PyResult<()> {
    let mut borrowed = Vec::new();
    for (name, saved) in &tensors {
        let tensor = guarded(|| match saved {
            Saved::Packed(tensor) => Ok(TensorRef::from(&tensor.0)),
            Saved::Plain(ty, shape, bytes) => {
                Ok(TensorRef::from_bytes(ty, shape, bytes.as_slice()?)?)
            }
        });
        borrowed.push((name, tensor?));
    }
    compute(py, ANY_LEN, || {
        Ok(microscale::save(options::parse::<Output>(flags)?.target(None), borrowed)?)
    })
}

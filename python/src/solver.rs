//! The library's half of calibrating in torch: smoothing's scales, the order and the damping of a
//! Hessian, rounding to a grid, and the results of a layer.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use microscale::model::external::{self, Fisher, LayerResult, TiledRounding};
use numpy::{PyArray1, PyReadonlyArray1, PyReadonlyArray2, PyReadwriteArray1, PyReadwriteArray2};
use pyo3::prelude::*;
use rayon::ThreadPool;

use crate::errors::{guarded, parse};
use crate::source::{Rounder, Slice, to_matrix};
use crate::tensor::Tensor;
use crate::threads::pool;

type Vector<'py> = Bound<'py, PyArray1<f32>>;

#[pyfunction]
pub fn channel_scales<'py>(
    activity: PyReadonlyArray1<'py, f32>,
    squares: PyReadonlyArray1<'py, f32>,
    gradients: Option<PyReadonlyArray1<'py, f32>>,
) -> PyResult<Vector<'py>> {
    let gradients = gradients.as_ref().map(PyReadonlyArray1::as_slice).transpose()?;
    let scales = external::channel_scales(activity.as_slice()?, squares.as_slice()?, gradients);
    Ok(PyArray1::from_vec(activity.py(), scales))
}

#[pyfunction]
pub fn act_order(activity: PyReadonlyArray1<'_, f32>, group_len: usize) -> PyResult<Vec<usize>> {
    Ok(external::act_order(activity.as_slice()?, group_len))
}

#[pyfunction]
pub fn dampings<'py>(
    activity: PyReadonlyArray1<'py, f32>,
    tokens: usize,
) -> PyResult<[Vector<'py>; 3]> {
    Ok(external::dampings(activity.as_slice()?, tokens)
        .map(|damping| PyArray1::from_vec(activity.py(), damping)))
}

#[pyfunction]
pub fn fisher_windows(windows: usize) -> Vec<usize> {
    external::fisher_windows(windows).collect()
}

#[pyfunction]
pub fn weigh_tokens(mut squares: PyReadwriteArray1<'_, f32>) -> PyResult<()> {
    external::weigh_tokens(squares.as_slice_mut()?);
    Ok(())
}

#[pyfunction]
pub fn memory_limit() -> Option<u64> {
    external::memory_limit()
}

/// What becomes of a tensor. `amax` is always the largest magnitude under a global scale.
#[pyclass(frozen, module = "microscale._native")]
pub struct Treatment {
    pub inner: external::Treatment,
    pub workers: Arc<ThreadPool>,
}

#[pymethods]
impl Treatment {
    #[new]
    fn new(
        py: Python<'_>,
        format: &str,
        quantizes_activations: bool,
        group: usize,
    ) -> PyResult<Self> {
        let inner = external::Treatment::in_memory(parse(format)?, quantizes_activations, group);
        Ok(Self { inner, workers: pool(py, None)? })
    }

    #[getter]
    fn quantizes(&self) -> bool {
        self.inner.quantizes()
    }

    #[getter]
    fn can_rescale(&self) -> bool {
        self.inner.can_rescale()
    }

    #[getter]
    fn group(&self) -> Option<usize> {
        self.inner.group()
    }

    #[getter]
    fn group_len(&self) -> PyResult<usize> {
        guarded(|| Ok(self.inner.group_len()?))
    }

    fn input_order(&self, slice: &Slice) -> Option<Vec<usize>> {
        self.inner.input_order(&slice.inner)
    }

    fn fit_share(&self, tokens: usize, input_channels: usize) -> f32 {
        self.inner.fit_share(tokens, input_channels)
    }

    fn input_rounding(&self, amax: f32) -> Option<Rounder> {
        Some(Rounder(self.inner.input_rounding(amax)?, self.workers.clone()))
    }

    fn round_by_importance(
        &self,
        weight: PyReadonlyArray2<'_, f32>,
        activity: PyReadonlyArray1<'_, f32>,
        amax: f32,
    ) -> PyResult<Quantized> {
        let (py, weight, activity) = (weight.py(), weight.as_slice()?, activity.as_slice()?);
        let round = || Ok(external::Quantized::by_importance(self.inner, amax, weight, activity)?);
        guarded(|| py.detach(|| self.workers.install(round))).map(Quantized)
    }

    fn begin(
        &self,
        ideal: PyReadonlyArray2<'_, f32>,
        amax: f32,
        fisher: Vec<PyReadonlyArray2<'_, f32>>,
    ) -> PyResult<Rounding> {
        let fisher = Fisher(fisher.iter().map(to_matrix).collect::<PyResult<_>>()?);
        let (py, ideal) = (ideal.py(), to_matrix(&ideal)?);
        let begin = || Ok(TiledRounding::new(self.inner, amax, ideal, fisher)?);
        let inner = guarded(|| py.detach(|| self.workers.install(begin)))?;
        Ok(Rounding { inner, workers: self.workers.clone() })
    }
}

/// A matrix that is being rounded, a tile of one wave at a time. Tiles are changed in place.
#[pyclass(module = "microscale._native")]
pub struct Rounding {
    inner: TiledRounding,
    workers: Arc<ThreadPool>,
}

#[pymethods]
impl Rounding {
    fn next_wave<'py>(&mut self, py: Python<'py>) -> PyResult<Option<(Vec<usize>, Vector<'py>)>> {
        let wave = guarded(|| Ok(py.detach(|| self.workers.install(|| self.inner.next_wave()))?))?;
        Ok(wave.map(|(outputs, ideal)| (outputs, PyArray1::from_vec(py, ideal.values))))
    }

    fn round(
        &mut self,
        order: Vec<usize>,
        upper: PyReadonlyArray2<'_, f32>,
        mut tile: PyReadwriteArray2<'_, f32>,
    ) -> PyResult<()> {
        let (py, lower, tile) = (upper.py(), to_matrix(&upper)?, tile.as_slice_mut()?);
        py.detach(|| self.workers.install(|| self.inner.round(&order, &lower, tile)));
        Ok(())
    }

    fn refine(
        &mut self,
        first: usize,
        hessian: PyReadonlyArray2<'_, f32>,
        mut tile: PyReadwriteArray2<'_, f32>,
    ) -> PyResult<()> {
        let (py, hessian, tile) = (hessian.py(), to_matrix(&hessian)?, tile.as_slice_mut()?);
        py.detach(|| self.workers.install(|| self.inner.refine(first, &hessian, tile)));
        Ok(())
    }

    fn finish(&self, py: Python<'_>) -> PyResult<Quantized> {
        guarded(|| Ok(Quantized(py.detach(|| self.workers.install(|| self.inner.finish()))?)))
    }
}

#[pyclass(frozen, module = "microscale._native")]
pub struct Quantized(external::Quantized);

#[pymethods]
impl Quantized {
    fn tensor(&self) -> Tensor {
        let external::Quantized::Mx(tensor) = &self.0 else {
            unreachable!("the companions of MX exist only in a checkpoint")
        };
        Tensor(tensor.clone())
    }
}

/// The results of a layer so far.
#[pyclass(frozen, module = "microscale._native")]
#[derive(Default)]
pub struct Layer(Mutex<LayerResult>);

#[pymethods]
impl Layer {
    #[new]
    fn new() -> Self {
        Self::default()
    }

    fn add_quantized(
        &self,
        slice: &Slice,
        weight: PyReadonlyArray2<'_, f32>,
        quantized: &Quantized,
        inputs: Option<&Rounder>,
    ) -> PyResult<()> {
        let (py, weight, inputs) = (weight.py(), weight.as_slice()?, inputs.map(|inputs| inputs.0));
        let result = slice.context.run(py, |reader| {
            let mut result = LayerResult::default();
            result
                .add_quantized(reader, &slice.inner, weight, quantized.0.clone(), inputs)
                .map(|_| result)
        })?;
        self.lock().append(result);
        Ok(())
    }

    /// Adds new values for a dense tensor, and rounds them to what will be stored.
    fn add_rescaled(
        &self,
        slice: &Slice,
        treatment: &Treatment,
        mut values: PyReadwriteArray1<'_, f32>,
    ) -> PyResult<()> {
        let added = self.lock().add_rescaled(
            &slice.context.reader,
            &slice.inner,
            treatment.inner,
            values.as_slice_mut()?,
        );
        added.map_err(crate::link::carried)
    }

    fn add_cache_ranges(&self, keys: &Slice, amaxes: [f32; 2]) {
        self.lock().add_cache_ranges(&keys.context.reader, &keys.inner, amaxes);
    }

    fn add_undersampled(&self, experts: usize) {
        self.lock().undersampled += experts;
    }
}

impl Layer {
    pub fn take(&self) -> LayerResult {
        std::mem::take(&mut self.lock())
    }

    fn lock(&self) -> MutexGuard<'_, LayerResult> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

//! transformers as the library's second runner. `microscale.torch._runner` does the work.

use std::collections::{BTreeSet, HashMap};
use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::Duration;

use microscale::model::Effort;
use microscale::model::external::{
    INSTALL, Job, LayerResult, Monitor, Outline, Passage, Precision, Reader, Runner, RunnerOptions,
    Sensitivity, Tile, Tiles, Workload, failure,
};
use microscale::{ErrorKind, Result};
use numpy::{PyReadwriteArray2, PyUntypedArrayMethods};
use pyo3::prelude::*;
use rayon::prelude::*;

use crate::link::{Link, attached, converse};
use crate::solver::Treatment;
use crate::source::{Context, Source, to_matrix};

struct Transformers {
    /// A panic leaves it as an exception does.
    runner: AssertUnwindSafe<Py<PyAny>>,
    context: AssertUnwindSafe<Arc<Context>>,
    description: Description,
}

/// What Python tells of a model that it has loaded.
#[derive(FromPyObject)]
struct Description {
    device: String,
    layers: usize,
    experts: usize,
    vocabulary_len: usize,
    bos_token: Option<u32>,
    has_head: bool,
    tensors: BTreeSet<usize>,
}

pub fn load(mut reader: Reader, options: &RunnerOptions) -> Result<Box<dyn Runner>> {
    let module =
        attached(|py| Ok(py.import("microscale.torch._runner")?.unbind())).map_err(|cause| {
            failure(
                ErrorKind::Unsupported,
                &format!("running this model needs torch and transformers ({cause}); {INSTALL}"),
            )
        })?;
    let RunnerOptions { device, trust_remote_code } = options;
    let path = reader.checkpoint.path();
    let folder = (if path.is_dir() { path } else { path.parent().unwrap_or(path) }).to_owned();
    let tokenizer =
        attached(|py| module.call_method1(py, "Tokenizer", (&folder, trust_remote_code)))?;
    let tokenizer = AssertUnwindSafe(tokenizer);
    reader.encode = Some(Arc::new(move |text, has_special_tokens| {
        let tokenizer = &tokenizer;
        attached(|py| tokenizer.call_method1(py, "encode", (text, has_special_tokens))?.extract(py))
    }));

    let source = Source::new(reader)?;
    let context = AssertUnwindSafe(source.context.clone());
    attached(|py| {
        let runner =
            module.call_method1(py, "Runner", (source, &folder, device, trust_remote_code))?;
        let description = runner.getattr(py, "description")?.extract(py)?;
        Ok(Box::new(Transformers { runner: AssertUnwindSafe(runner), context, description }) as _)
    })
}

impl Transformers {
    /// Calls Python for work that finishes no layer.
    fn call<T: Send>(
        &self,
        monitor: &Monitor<'_>,
        call: impl FnOnce(&Bound<'_, PyAny>, Link) -> PyResult<T> + Send,
    ) -> Result<T> {
        let done = converse(monitor, &mut |_| Ok(()), |py, link| call(self.runner.bind(py), link));
        done.map_err(|error| self.context.reader.locate(error))
    }
}

impl Runner for Transformers {
    fn reader(&self) -> &Reader {
        &self.context.reader
    }

    fn outline(&self) -> Outline {
        let Description {
            ref device, layers, experts, vocabulary_len, bos_token, ref tensors, ..
        } = self.description;
        let projections = Arc::new(tensors.clone());
        Outline {
            device: Some(device.clone()),
            layers,
            experts,
            vocabulary_len,
            bos_token,
            projections,
        }
    }

    fn check_head(&self) -> Result<()> {
        let lacks = || {
            failure(
                ErrorKind::Unsupported,
                "has no output head (`lm_head`) that predicts the next token",
            )
        };
        self.description.has_head.then_some(()).ok_or_else(|| self.reader().locate(lacks()))
    }

    fn estimate(&self, workload: &Workload) -> Result<(u64, Duration)> {
        let Workload { tokens, sampled, weighs_tokens, effort } = *workload;
        let arguments = (tokens, sampled, weighs_tokens, effort == Effort::Low);
        let (bytes, seconds) =
            attached(|py| self.runner.call_method1(py, "estimate", arguments)?.extract(py))?;
        Ok((bytes, Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX)))
    }

    fn sample(&self, passages: &mut [Passage], _: Precision, monitor: &Monitor<'_>) -> Result<()> {
        self.call(monitor, |runner, link| {
            let lent = Bound::new(runner.py(), Passages(passages.to_vec(), self.context.clone()))?;
            runner.call_method1("sample", (&lent, link))?;
            passages.clone_from_slice(&lent.borrow().0);
            Ok(())
        })
    }

    fn predict<'a, 'm: 'a>(
        &'a self,
        tokens: &[u32],
        window_len: usize,
        monitor: &'a Monitor<'m>,
    ) -> Result<Tiles<'a>> {
        let prediction = self.call(monitor, |runner, link| {
            Ok(runner.call_method1("predict", (tokens, window_len, link))?.unbind())
        })?;
        let (mut next_token, len) = (0, tokens.len());
        let next_tile = move |first_token| {
            let logits = self.call(monitor, |runner, link| {
                let logits = runner.call_method1("logits", (&prediction, first_token, link))?;
                to_matrix(&logits.extract()?)
            })?;
            Ok(Tile { first_token, first_id: 0, logits })
        };
        Ok(Box::new(std::iter::from_fn(move || {
            let tile: Result<Tile> = (next_token < len).then(|| next_tile(next_token))?;
            next_token += tile.as_ref().map_or(len, |tile| tile.logits.columns());
            Some(tile)
        })))
    }

    fn sensitivity(&self, tokens: &[u32], monitor: &Monitor<'_>) -> Result<Sensitivity> {
        let found: HashMap<usize, f64> = self.call(monitor, |runner, link| {
            runner.call_method1("sensitivities", (tokens, link))?.extract()
        })?;
        let tensors = 0..self.reader().checkpoint.tensors().len();
        let sensitivities =
            tensors.map(|tensor| found.get(&tensor).copied().unwrap_or_default()).collect();
        Ok(Sensitivity::of_tensors(sensitivities))
    }

    fn calibrate(
        &self,
        job: &Job<'_>,
        finish_layer: &mut dyn FnMut(LayerResult) -> Result<()>,
        monitor: &Monitor<'_>,
    ) -> Result<()> {
        let treatment = |&inner| Treatment { inner, workers: self.context.workers.clone() };
        let treatments: Vec<_> = job.treatments.iter().map(treatment).collect();
        let state_files = [0, 1].map(|layers| job.state_file(job.finished + layers));
        converse(monitor, finish_layer, |py, link| {
            let arguments = (
                job.tokens,
                treatments,
                job.effort == Effort::Low,
                job.weighs_tokens,
                job.measures_cache,
                job.finished > 0,
                state_files,
                link,
            );
            self.runner.call_method1(py, "calibrate", arguments).map(drop)
        })
    }
}

/// The passages that are being sampled. Their prompts and their random numbers are the library's.
#[pyclass(module = "microscale._native")]
pub struct Passages(Vec<Passage>, Arc<Context>);

#[pymethods]
impl Passages {
    fn first_tokens(&self) -> Vec<u32> {
        self.0.iter().map(|passage| passage.token(0)).collect()
    }

    #[getter]
    fn most_tokens(&self) -> usize {
        self.0.first().map_or(1, Passage::most_tokens)
    }

    fn are_complete(&self, first: usize, count: usize) -> bool {
        self.0[first..].iter().take(count).all(Passage::is_complete)
    }

    /// The token after `position` in each passage from `first` on. `logits` are overwritten.
    fn draw(
        &mut self,
        first: usize,
        position: usize,
        mut logits: PyReadwriteArray2<'_, f32>,
    ) -> PyResult<Vec<u32>> {
        let len = logits.shape()[1];
        let each = self.0[first..].par_iter_mut().zip(logits.as_slice_mut()?.par_chunks_mut(len));
        let draw = |(passage, logits): (&mut Passage, _)| {
            passage.draw(position, logits);
            passage.token(position + 1)
        };
        Ok(self.1.workers.install(|| each.map(draw).collect()))
    }
}

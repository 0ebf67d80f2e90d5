//! Bindings of `Plan`, which quantizes, dequantizes or converts a checkpoint, whole or in parts.

use anyhow::{Context, Result};
use microscale::cli::options::{self, Convert, Dequantize, Quantize};
use microscale::model::Text;
use microscale::{FinishedPart, PlanPart};
use pyo3::prelude::*;
use pyo3::types::PyIterator;

use crate::callbacks::Callbacks;
use crate::checkpoint::Checkpoint;
use crate::commands::{CommandOutput, Flags};
use crate::errors::guarded;
use crate::tensor::Tensor;

const SPENT: &str = "the plan has been run";

#[pyclass(module = "microscale._native")]
#[derive(Debug)]
pub struct Plan(Option<microscale::Plan<'static>>);

#[pymethods]
impl Plan {
    #[staticmethod]
    fn quantize(
        py: Python<'_>,
        source: &Checkpoint,
        flags: Flags,
        tensors: Vec<(String, Tensor, Option<f32>)>,
        documents: Option<Vec<String>>,
        callbacks: Callbacks,
    ) -> PyResult<Vec<Self>> {
        callbacks.run(py, |observer| {
            let mut options: Quantize = options::parse(flags)?;
            options.recipe.documents = documents.map(Text::of_documents);
            let recipe = tensors.into_iter().fold(
                options.recipe.build()?,
                |recipe, (name, Tensor(tensor), input_amax)| {
                    let recipe = input_amax
                        .into_iter()
                        .fold(recipe, |recipe, amax| recipe.input_amax(&name, amax));
                    recipe.tensor(name, tensor)
                },
            );
            Ok(options
                .plans(&source.inner, recipe, observer)?
                .into_iter()
                .map(Self::from)
                .collect())
        })
    }

    #[staticmethod]
    fn dequantize(py: Python<'_>, source: &Checkpoint, flags: Flags) -> PyResult<Self> {
        Callbacks::default()
            .run(py, |_| Ok(options::parse::<Dequantize>(flags)?.plan(&source.inner)?.into()))
    }

    #[staticmethod]
    fn convert(py: Python<'_>, source: &Checkpoint, flags: Flags) -> PyResult<Self> {
        Callbacks::default()
            .run(py, |_| Ok(options::parse::<Convert>(flags)?.plan(&source.inner)?.into()))
    }

    fn report(&self) -> PyResult<CommandOutput> {
        guarded(|| CommandOutput::of(self.0.as_ref().context(SPENT)?.report()))
    }

    fn recipe_json(&self) -> PyResult<String> {
        guarded(|| Ok(self.0.as_ref().and_then(|plan| plan.recipe()).context(SPENT)?.to_json()))
    }

    fn run(&mut self, py: Python<'_>, callbacks: Callbacks) -> PyResult<CommandOutput> {
        callbacks.run(py, |observer| {
            CommandOutput::of(&self.0.take().context(SPENT)?.run_with(observer)?)
        })
    }

    /// `hand_out` takes a list of parts, and yields what `run_part` makes of each.
    fn run_shared(&mut self, py: Python<'_>, hand_out: Py<PyAny>) -> PyResult<CommandOutput> {
        guarded(|| {
            let plan = self.0.take().context(SPENT)?;
            CommandOutput::of(
                &py.detach(|| plan.run_shared(|parts| finished_parts(&hand_out, parts)))?,
            )
        })
    }

    fn run_part(&self, py: Python<'_>, part: &str, callbacks: Callbacks) -> PyResult<String> {
        callbacks.run(py, |_| {
            let finished =
                self.0.as_ref().context(SPENT)?.run_part(&serde_json::from_str(part)?)?;
            Ok(serde_json::to_string(&finished)?)
        })
    }
}

impl From<microscale::Plan<'_>> for Plan {
    fn from(plan: microscale::Plan<'_>) -> Self {
        Self(Some(plan.into_owned()))
    }
}

fn finished_parts(
    hand_out: &Py<PyAny>,
    parts: Vec<PlanPart>,
) -> impl Iterator<Item = Result<FinishedPart>> {
    let mut started = None::<Py<PyIterator>>;
    let mut next = move |py: Python<'_>| {
        let finished = match &started {
            Some(finished) => finished,
            None => {
                let texts =
                    parts.iter().map(serde_json::to_string).collect::<Result<Vec<_>, _>>()?;
                started.insert(hand_out.bind(py).call1((texts,))?.try_iter()?.unbind())
            }
        };
        let Some(text) = finished.bind(py).clone().next() else { return Ok(None) };
        Ok(Some(serde_json::from_str(text?.extract()?)?))
    };
    std::iter::from_fn(move || Python::attach(&mut next).transpose())
}

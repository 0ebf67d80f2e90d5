//! Bindings of `inspect`, `check`, `compare`, `eval` and `formats`, and of the command line itself.

use std::ffi::OsString;
use std::fmt::Display;

use anyhow::Result;
use microscale::cli;
use microscale::cli::options::{self, Compare, Eval, Listing, listed};
use microscale::model::{Evaluation, FormatScores, Text};
use pyo3::prelude::*;
use serde::Serialize;

use crate::callbacks::Callbacks;
use crate::checkpoint::Checkpoint;
use crate::errors::{guarded, parse};

/// Python's keywords, written as the command's flags.
pub type Flags = Vec<OsString>;

/// What the command prints with `--json`, and without.
#[derive(IntoPyObject)]
pub struct CommandOutput {
    json: String,
    text: String,
}

impl CommandOutput {
    pub fn of(value: &(impl Serialize + Display)) -> Result<Self> {
        Self::listing(value, false)
    }

    fn listing(value: &(impl Serialize + Display), all: bool) -> Result<Self> {
        Ok(Self { json: serde_json::to_string(value)?, text: listed(value, all).to_string() })
    }
}

#[pyfunction]
pub fn main(py: Python<'_>, words: Vec<OsString>) -> u8 {
    py.detach(|| cli::main(words))
}

#[pyfunction]
pub fn inspect(py: Python<'_>, source: &Checkpoint, flags: Flags) -> PyResult<CommandOutput> {
    Callbacks::default().run(py, |_| {
        let listing: Listing = options::parse(flags)?;
        CommandOutput::listing(
            &microscale::inspect(&source.inner, &listing.filter()?)?,
            listing.all,
        )
    })
}

#[pyfunction]
pub fn check(
    py: Python<'_>,
    source: &Checkpoint,
    all: bool,
    callbacks: Callbacks,
) -> PyResult<CommandOutput> {
    callbacks.run(py, |observer| {
        CommandOutput::listing(&microscale::check_with(&source.inner, observer)?, all)
    })
}

#[pyfunction]
pub fn compare(
    py: Python<'_>,
    reference: &Checkpoint,
    candidate: &Checkpoint,
    flags: Flags,
    callbacks: Callbacks,
) -> PyResult<CommandOutput> {
    callbacks.run(py, |observer| {
        let options: Compare = options::parse(flags)?;
        let names = [&*reference.source, &candidate.source];
        let comparison = options.run([&reference.inner, &candidate.inner], names, observer)?;
        CommandOutput::listing(&comparison, options.listing.all)
    })
}

#[pyfunction]
pub fn evaluate(
    py: Python<'_>,
    reference: &Checkpoint,
    candidate: &Checkpoint,
    flags: Flags,
    documents: Option<Vec<String>>,
    callbacks: Callbacks,
) -> PyResult<CommandOutput> {
    callbacks.run(py, |observer| {
        CommandOutput::of(&evaluation(flags, documents)?.run_with(
            &reference.inner,
            &candidate.inner,
            observer,
        )?)
    })
}

#[pyfunction]
pub fn evaluate_candidates(
    py: Python<'_>,
    reference: &Checkpoint,
    candidates: Vec<PyRef<'_, Checkpoint>>,
    flags: Flags,
    documents: Option<Vec<String>>,
    callbacks: Callbacks,
) -> PyResult<CommandOutput> {
    let (names, opened): (Vec<_>, Vec<_>) =
        candidates.iter().map(|candidate| (&candidate.source, &candidate.inner)).unzip();
    callbacks.run(py, |observer| {
        let mut scores =
            evaluation(flags, documents)?.run_candidates(&reference.inner, &opened, observer)?;
        for (row, name) in scores.candidates.iter_mut().zip(names) {
            row.candidate = name.display().to_string();
        }
        CommandOutput::of(&scores)
    })
}

#[pyfunction]
pub fn evaluate_formats(
    py: Python<'_>,
    source: &Checkpoint,
    formats: Vec<String>,
    dynamic_activations: bool,
    flags: Flags,
    documents: Option<Vec<String>>,
    callbacks: Callbacks,
) -> PyResult<CommandOutput> {
    let formats =
        formats.iter().map(|name| parse(name)).collect::<PyResult<Vec<microscale::Encoding>>>()?;
    callbacks.run(py, |observer| {
        let evaluation =
            evaluation(flags, documents)?.activations(options::activations(dynamic_activations));
        let formats = evaluation.run_formats_with(&source.inner, &formats, observer)?;
        CommandOutput::of(&FormatScores { formats })
    })
}

fn evaluation(flags: Flags, documents: Option<Vec<String>>) -> Result<Evaluation> {
    let mut options: Eval = options::parse(flags)?;
    options.documents = documents.map(Text::of_documents);
    options.evaluation()
}

#[pyfunction]
pub fn formats(name: Option<&str>) -> PyResult<String> {
    guarded(|| Ok(cli::formats::describe(name.map(parse).transpose()?).to_string()))
}

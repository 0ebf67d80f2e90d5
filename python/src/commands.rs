//! The commands that write no checkpoint, and the command line itself.

use std::ffi::OsString;
use std::fmt::Display;
use std::path::PathBuf;

use anyhow::Result;
use microscale::cli::inspect::Inspection;
use microscale::cli::listing::Listing;
use microscale::cli::new_file::NewFile;
use microscale::cli::scores::FormatScores;
use microscale::cli::{self, comparison, health, html, scores};
use pyo3::prelude::*;
use serde::Serialize;

use crate::checkpoint::Checkpoint;
use crate::errors::{guarded, parse};
use crate::options::EvaluationOptions;
use crate::watch::Watch;

/// What the command prints with `--json`, and without.
#[derive(IntoPyObject)]
pub struct Shown {
    json: String,
    text: String,
}

impl Shown {
    pub fn of(value: &(impl Serialize + Display)) -> Result<Self> {
        Self::new(value, value.to_string())
    }

    fn new(value: &impl Serialize, text: String) -> Result<Self> {
        Ok(Self { json: serde_json::to_string(value)?, text })
    }
}

#[derive(FromPyObject)]
pub struct ListingOptions {
    all: bool,
    globs: Vec<String>,
}

#[pyfunction]
pub fn main(py: Python<'_>, words: Vec<OsString>) -> u8 {
    py.detach(|| cli::main(words))
}

#[pyfunction]
pub fn inspect(
    py: Python<'_>,
    source: &Checkpoint,
    nan_scales: bool,
    listing: ListingOptions,
) -> PyResult<Shown> {
    Watch::default().run(py, |_| {
        let listing = Listing::new(listing.all, &listing.globs)?;
        Shown::of(&Inspection::new(&source.inner, nan_scales, &listing)?)
    })
}

#[pyfunction]
pub fn check(py: Python<'_>, source: &Checkpoint, all: bool, watch: Watch) -> PyResult<Shown> {
    watch.run(py, |observer| {
        let found = microscale::check_with(&source.inner, observer)?;
        Shown::new(&found, health::text(&found, all))
    })
}

#[pyfunction]
pub fn compare(
    py: Python<'_>,
    reference: &Checkpoint,
    candidate: &Checkpoint,
    listing: ListingOptions,
    page: Option<PathBuf>,
    force: bool,
    watch: Watch,
) -> PyResult<Shown> {
    watch.run(py, |observer| {
        let listing = Listing::new(listing.all, &listing.globs)?;
        let page = page.as_ref().map(|path| NewFile::page(path, force)).transpose()?;
        let found = comparison::of_listed(&reference.inner, &candidate.inner, &listing, observer)?;
        if let Some(page) = page {
            page.write(&html::page(&reference.source, &candidate.source, &found))?;
        }
        Shown::new(&found, comparison::text(&found, &listing))
    })
}

#[pyfunction]
pub fn evaluate(
    py: Python<'_>,
    reference: &Checkpoint,
    candidate: &Checkpoint,
    options: EvaluationOptions,
    watch: Watch,
) -> PyResult<Shown> {
    watch.run(py, |observer| {
        let score = options.evaluation()?.run_with(&reference.inner, &candidate.inner, observer)?;
        Shown::new(&score, scores::text(&score))
    })
}

#[pyfunction]
pub fn evaluate_formats(
    py: Python<'_>,
    source: &Checkpoint,
    formats: Vec<String>,
    options: EvaluationOptions,
    watch: Watch,
) -> PyResult<Shown> {
    let formats = formats.iter().map(|name| parse(name)).collect::<PyResult<Vec<_>>>()?;
    watch.run(py, |observer| {
        let formats = options.evaluation()?.run_formats_with(&source.inner, &formats, observer)?;
        let scores = FormatScores { formats };
        Shown::new(&scores, scores.text())
    })
}

#[pyfunction]
pub fn formats(name: Option<&str>) -> PyResult<String> {
    guarded(|| Ok(cli::formats::describe(name.map(parse).transpose()?).to_string()))
}

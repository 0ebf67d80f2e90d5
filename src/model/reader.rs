//! Reading a language model from a checkpoint in any layout (GGUF, compressed-tensors, ...): rows of
//! its weights, dequantized to `f32`, and its tokenizer's files.

use std::collections::BTreeMap;
use std::ops::Range;
use std::panic::RefUnwindSafe;
use std::sync::Arc;

use rayon::prelude::*;

use super::inputs::InputRounding;
use super::matrix::Matrix;
use super::roundings::FakeQuantizers;
use crate::checkpoint::decode::scalars::first_non_finite;
use crate::checkpoint::discover::json::read_config;
use crate::checkpoint::discover::names::{GENERATION_FILE, TOKENIZER_SETTINGS_FILE};
use crate::checkpoint::layout::{Model, TextFile};
use crate::checkpoint::{Activations, Checkpoint, TensorInfo};
use crate::error::{Error, Locate, Result, ensure, error};
use crate::family::{CONFIG_FILE, Config, Run, View, attention_of, openai};
use crate::region::Region;

/// A checkpoint whose weights are read on demand.
#[derive(Clone)]
#[doc(hidden)]
pub struct Reader {
    pub checkpoint: Checkpoint,
    pub(super) config: Config,
    /// The tensors, under transformers' names.
    pub(super) views: Vec<View>,
    pub(super) is_gguf: bool,
    pub(super) roundings: FakeQuantizers,
    /// Whether inputs are rounded: like the weights in `roundings`, or else as the checkpoint declares.
    activations: Activations,
    /// The scales of the keys and values that are rounded, by attention module.
    cache_scales: BTreeMap<String, [f32; 2]>,
    /// The side files, such as `tokenizer.json`, that are rebuilt from GGUF metadata.
    files: Vec<TextFile>,
    /// The runner's tokenizer, for a model without a `tokenizer.json`.
    pub encode: Option<Arc<Encode>>,
}

/// Tokenizes a text, with special tokens if the flag is set.
pub(super) type Encode = dyn Fn(&str, bool) -> Result<Vec<u32>> + Send + Sync + RefUnwindSafe;

/// A range of a view's rows, which all lie in one stored tensor.
#[derive(Clone)]
#[doc(hidden)]
pub struct Slice {
    pub(super) view: View,
    pub rows: Range<usize>,
}

impl Reader {
    pub(super) fn new(checkpoint: &Checkpoint, activations: Activations) -> Result<Self> {
        Self::restore(checkpoint, activations).in_file(checkpoint.path())
    }

    fn restore(checkpoint: &Checkpoint, activations: Activations) -> Result<Self> {
        checkpoint.check_no_unmerged_adapter()?;
        checkpoint.check_settings_are_known()?;
        checkpoint.tensors().iter().try_for_each(TensorInfo::check_decodable)?;
        let stored = checkpoint.views();
        let mut model = Model::of(checkpoint, &stored)?;
        let is_gguf = model.gguf_keys.is_some();
        let mut views = model.restore(checkpoint, stored)?;
        crate::tokenizer::export(&mut model);
        let mut config = model.config.ok_or_else(|| {
            error!(
                Unsupported,
                "evaluating or calibrating needs a GGUF, or a model folder with a {CONFIG_FILE}"
            )
        })?;
        if openai::is_described_by(&config) {
            config = openai::restore_config(&config);
            views = openai::restore_names(&config, views)?;
        }
        let attentions =
            checkpoint.tensors().iter().filter_map(|tensor| attention_of(tensor.name()));
        Ok(Self {
            cache_scales: checkpoint.activations().cache_scales(attentions)?,
            checkpoint: checkpoint.clone(),
            config,
            views,
            is_gguf,
            roundings: FakeQuantizers::default(),
            activations,
            files: model.files,
            encode: None,
        })
    }

    /// The text of a side file that was rebuilt from GGUF metadata.
    pub(super) fn file(&self, name: &str) -> Option<&str> {
        self.files.iter().find(|file| file.name == name).map(|file| &*file.text)
    }

    pub(super) fn tokenizer_settings(&self) -> Result<Config> {
        self.settings(TOKENIZER_SETTINGS_FILE)
    }

    /// The tokens that the configs say an answer ends with.
    pub(super) fn stop_ids(&self) -> Result<Vec<usize>> {
        Ok(self.settings(GENERATION_FILE)?.stop_ids().chain(self.config.stop_ids()).collect())
    }

    fn settings(&self, name: &str) -> Result<Config> {
        Ok(match self.checkpoint.tokenizer_folder().filter(|_| !self.is_gguf) {
            Some(folder) => read_config(&folder.join(name))?.unwrap_or_default(),
            None => Config::default().with_defaults(self.file(name).unwrap_or("{}")),
        })
    }

    /// Reads a slice as `f32`. Each of its rows becomes a column of the matrix.
    pub fn read(&self, slice: &Slice) -> Result<Matrix> {
        let Slice { view, rows } = slice;
        let row_len = view.geometry().row_len;
        let cut_to_rows = |region: Region| {
            let rows = region.rows.start.max(rows.start)..region.rows.end.min(rows.end);
            (!rows.is_empty()).then_some(Region { rows, ..region })
        };
        let regions = view.regions(self.checkpoint.equal_parts(view));
        let regions: Vec<_> = regions.filter_map(cut_to_rows).collect();
        let mut matrix = Matrix::zeros(row_len, rows.len());
        let mut rest = &mut matrix.values[..];
        let mut take = |len| rest.split_off_mut(..len).expect("regions cover it once");
        let pieces: Vec<_> = regions.iter().map(|region| (region, take(region.len()))).collect();
        let results =
            pieces.into_par_iter().map(|(region, piece)| self.read_region(view, region, piece));
        results.collect::<Vec<_>>().into_iter().collect::<Result<()>>().map(|()| matrix)
    }

    /// Reads some rows of a slice, such as the embeddings of some tokens.
    pub fn gather(&self, slice: &Slice, rows: &[u32]) -> Result<Matrix> {
        let mut matrix = Matrix::zeros(slice.row_len(), rows.len());
        let len = slice.rows.len();
        for (&row, values) in rows.iter().zip(matrix.values.chunks_mut(slice.row_len())) {
            let row = row as usize;
            ensure!(
                row < len,
                InvalidFile,
                "the tokenizer gave token id {row}, but the model's vocabulary has only {len} tokens"
            );
            let region = slice.view.geometry().region_of(slice.part(row..row + 1).rows);
            self.read_region(&slice.view, &region, values)?;
        }
        Ok(matrix)
    }

    /// Reads a region into `values`, and fake-quantizes it if asked. NaN or infinity is an error.
    fn read_region(&self, view: &View, region: &Region, values: &mut [f32]) -> Result<()> {
        self.checkpoint.fill_values(view, region, values)?;
        let Some(index) = first_non_finite(values) else {
            self.roundings.apply(view, region, values);
            return Ok(());
        };
        let (tensor, place) = self.checkpoint.locate(view, region, index);
        tensor.locate_error(Err(error!(NonFinite, "has {} at {place:?}", values[index])))
    }

    /// How the inputs of a weight's layer are rounded, if they are.
    pub fn input_rounding(&self, weight: &Slice) -> Result<Option<InputRounding>> {
        match self.activations {
            _ if !self.roundings.is_empty() => {
                Ok(self.roundings.input_rounding(weight.tensor(), self.activations))
            }
            Activations::Dense => Ok(None),
            Activations::Dynamic => InputRounding::declared(&self.checkpoint, weight),
        }
    }

    /// Whether a weight projects keys that engines can hold in an FP8 cache.
    pub fn projects_keys(&self, weight: &Slice) -> bool {
        attention_of(self.stored_tensor(weight).name()).is_some()
    }

    /// How the attention that `keys` is of rounds the keys and the values that it caches, if it does.
    pub fn cache_rounding(&self, keys: &Slice) -> Option<[InputRounding; 2]> {
        let scales = self.cache_scales.get(attention_of(self.stored_tensor(keys).name())?)?;
        let is_as_declared = self.activations == Activations::Dynamic && self.roundings.is_empty();
        is_as_declared.then(|| scales.map(InputRounding::fp8))
    }

    /// Names the checkpoint in an error that names no file yet.
    pub fn locate(&self, error: Error) -> Error {
        error.in_file(self.checkpoint.path())
    }

    /// The stored tensor that holds a slice.
    pub fn stored_tensor(&self, slice: &Slice) -> &TensorInfo {
        &self.checkpoint.tensors()[slice.tensor()]
    }
}

impl Slice {
    pub(super) fn of(view: View) -> Self {
        Self { rows: 0..view.geometry().rows(), view }
    }

    /// The runs of stored rows that make up the slice, in order.
    pub(super) fn runs(&self) -> Vec<Run> {
        self.view.runs(self.rows.clone())
    }

    pub(super) fn first_run(&self) -> Run {
        self.view.runs(self.rows.start..self.rows.start + 1).remove(0)
    }

    pub fn row_len(&self) -> usize {
        self.view.geometry().row_len
    }

    /// A range of its rows.
    pub fn part(&self, rows: Range<usize>) -> Self {
        Self {
            view: self.view.clone(),
            rows: self.rows.start + rows.start..self.rows.start + rows.end,
        }
    }

    /// The index of the stored tensor.
    pub fn tensor(&self) -> usize {
        self.first_run().source.tensor
    }
}

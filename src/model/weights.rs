//! A checkpoint in any layout as the tensors of a decoder, which are read as they are needed.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use rayon::prelude::*;

use super::matrix::Matrix;
use super::roundings::Roundings;
use crate::checkpoint::decode::scalars::first_non_finite;
use crate::checkpoint::discover::json::read_config;
use crate::checkpoint::discover::names::TOKENIZER_SETTINGS_FILE;
use crate::checkpoint::layout::{Model, TextFile};
use crate::checkpoint::{Checkpoint, TensorInfo};
use crate::error::{Result, error};
use crate::family::decoder::{EMBEDDING, FINAL_NORM, HEAD, Module, bias_of};
use crate::family::modules::as_decoder;
use crate::family::{Architecture, CONFIG_FILE, Config, Run, View, openai};
use crate::region::Region;

pub(super) struct Weights<'a> {
    pub checkpoint: &'a Checkpoint,
    pub architecture: Architecture,
    pub is_gguf: bool,
    pub roundings: Roundings,
    /// What a GGUF has in place of the files beside the weights.
    files: Vec<TextFile>,
    views: HashMap<Arc<str>, View>,
}

/// Some rows of a tensor, all of which are stored in one.
#[derive(Clone)]
pub(super) struct Slice {
    pub view: View,
    pub rows: Range<usize>,
}

/// Where a linear map is stored. Its weight and its bias have a row for each output.
#[derive(Clone)]
pub(super) struct Projection {
    pub weight: Slice,
    pub bias: Option<Slice>,
}

impl<'a> Weights<'a> {
    /// Checks, from headers alone, that all is there but perhaps the output head.
    pub fn new(checkpoint: &'a Checkpoint) -> Result<Self> {
        checkpoint.check_no_unmerged_adapter()?;
        checkpoint.check_settings_are_known()?;
        let stored = checkpoint.views();
        let mut model = Model::of(checkpoint, &stored)?;
        let is_gguf = model.gguf_keys.is_some();
        let mut restored = model.restore(checkpoint, stored)?;
        crate::tokenizer::export(&mut model);
        let mut config = model.config.ok_or_else(|| {
            error!(Unsupported, "only a GGUF, or a model folder with a {CONFIG_FILE}, can be run")
        })?;
        if openai::is_described_by(&config) {
            config = openai::restore_config(&config);
            restored = openai::restore_names(&config, restored)?;
        }
        let architecture = Architecture::new(&config)?;
        architecture.check_layers()?;
        checkpoint.tensors().iter().try_for_each(TensorInfo::check_decodable)?;
        let views = as_decoder(&config, restored)?.into_iter();
        let views: HashMap<_, _> = views.map(|view| (view.name.clone(), view)).collect();
        architecture.check_body(|name| views.get(name).map(|view| &*view.shape))?;
        Ok(Self {
            checkpoint,
            architecture,
            is_gguf,
            roundings: Roundings::default(),
            files: model.files,
            views,
        })
    }

    /// The text of a file that a GGUF's keys stand for.
    pub fn file(&self, name: &str) -> Option<&str> {
        self.files.iter().find(|file| file.name == name).map(|file| &*file.text)
    }

    pub fn tokenizer_settings(&self) -> Result<Config> {
        Ok(match self.checkpoint.tokenizer_folder().filter(|_| !self.is_gguf) {
            Some(folder) => read_config(&folder.join(TOKENIZER_SETTINGS_FILE))?.unwrap_or_default(),
            None => {
                Config::default().with_defaults(self.file(TOKENIZER_SETTINGS_FILE).unwrap_or("{}"))
            }
        })
    }

    pub fn embedding(&self) -> Projection {
        self.projection(EMBEDDING.name)
    }

    pub fn final_norm(&self) -> Slice {
        self.vector(FINAL_NORM.name)
    }

    /// An embedding model may have none.
    pub fn head(&self) -> Result<Projection> {
        let own = self.views.get(HEAD.name);
        self.architecture.check_head(own.map(|view| &*view.shape))?;
        let head = self.projection(if own.is_some() { HEAD.name } else { EMBEDDING.name });
        let fits = |bias: &Slice| bias.rows == head.weight.rows;
        Ok(Projection { bias: head.bias.clone().filter(fits), ..head })
    }

    /// Whatever an engine may take for the head: a tied model may store it beside the embedding.
    pub fn heads(&self) -> Vec<Projection> {
        let embedding = self.architecture.is_tied.then(|| self.embedding());
        let mut heads: Vec<_> = self.head().into_iter().chain(embedding).collect();
        heads.dedup_by_key(|head| head.weight.tensor());
        heads
    }

    pub fn projection_in(&self, layer: usize, module: &Module) -> Projection {
        self.projection(&module.in_layer(layer))
    }

    pub fn vector_in(&self, layer: usize, module: &Module) -> Slice {
        self.vector(&module.in_layer(layer))
    }

    fn projection(&self, name: &str) -> Projection {
        // What is not whole has been put together along the axis that is asked for.
        let along = |view: &View, axis| Slice::of(view.clone().along(axis).unwrap_or(view.clone()));
        let weight = &self.views[name];
        let bias = self.views.get(&*bias_of(name));
        Projection {
            weight: along(weight, weight.shape.len() - 1),
            bias: bias.map(|bias| along(bias, bias.shape.len())),
        }
    }

    fn vector(&self, name: &str) -> Slice {
        Slice::of(self.views[name].clone())
    }

    /// With its rows as columns.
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
        let mut take = |len| rest.split_off_mut(..len).expect("windows cover it once");
        let pieces: Vec<_> = regions.iter().map(|region| (region, take(region.len()))).collect();
        let results =
            pieces.into_par_iter().map(|(region, piece)| self.read_region(view, region, piece));
        results.collect::<Vec<_>>().into_iter().collect::<Result<()>>().map(|()| matrix)
    }

    /// Fills `values` with those of a region, which must be finite.
    pub fn read_region(&self, view: &View, region: &Region, values: &mut [f32]) -> Result<()> {
        self.checkpoint.fill_values(view, region, values)?;
        let Some(index) = first_non_finite(values) else {
            self.roundings.apply(view, region, values);
            return Ok(());
        };
        let (tensor, place) = self.checkpoint.locate(view, region, index);
        tensor.blame(Err(error!(NonFinite, "has {} at {place:?}", values[index])))
    }

    /// The stored tensor that holds a slice.
    pub fn behind(&self, slice: &Slice) -> &'a TensorInfo {
        &self.checkpoint.tensors()[slice.tensor()]
    }
}

impl Slice {
    fn of(view: View) -> Self {
        Self { rows: 0..view.geometry().rows(), view }
    }

    /// Where its rows are stored, in order.
    pub fn runs(&self) -> Vec<Run> {
        self.view.runs(self.rows.clone())
    }

    pub fn first_run(&self) -> Run {
        self.view.runs(self.rows.start..self.rows.start + 1).remove(0)
    }

    /// The index of the stored tensor.
    pub fn tensor(&self) -> usize {
        self.first_run().source.tensor
    }
}

impl Projection {
    pub fn outputs(&self) -> usize {
        self.weight.rows.len()
    }

    pub fn inputs(&self) -> usize {
        self.weight.view.geometry().row_len
    }

    /// That of some of its outputs.
    pub fn part(&self, outputs: Range<usize>) -> Self {
        let part = |Slice { view, rows }: &Slice| Slice {
            view: view.clone(),
            rows: rows.start + outputs.start..rows.start + outputs.end,
        };
        Self { weight: part(&self.weight), bias: self.bias.as_ref().map(part) }
    }
}

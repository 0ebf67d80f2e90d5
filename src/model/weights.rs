//! A checkpoint in any layout (GGUF, compressed-tensors, ...) seen as a decoder's tensors under
//! their Hugging Face names. The forward pass reads them on demand, dequantized to `f32`.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use rayon::prelude::*;

use super::matrix::Matrix;
use super::roundings::FakeQuantizers;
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

/// A checkpoint's architecture, and a view of each of its decoder's tensors.
pub(super) struct Weights<'a> {
    pub checkpoint: &'a Checkpoint,
    pub architecture: Architecture,
    pub is_gguf: bool,
    pub roundings: FakeQuantizers,
    /// The side files, such as `tokenizer.json`, that are rebuilt from GGUF metadata.
    files: Vec<TextFile>,
    views: HashMap<Arc<str>, View>,
}

/// A range of a view's rows, which all lie in one stored tensor.
#[derive(Clone)]
pub(super) struct Slice {
    pub view: View,
    pub rows: Range<usize>,
}

/// The location of a linear layer's weight and bias, which have a row for each output channel.
#[derive(Clone)]
pub(super) struct Projection {
    pub weight: Slice,
    pub bias: Option<Slice>,
}

impl<'a> Weights<'a> {
    /// Checks, from headers alone, that every tensor is present, except perhaps the output head.
    pub fn new(checkpoint: &'a Checkpoint) -> Result<Self> {
        checkpoint.check_no_unmerged_adapter()?;
        checkpoint.check_settings_are_known()?;
        let stored = checkpoint.views();
        let mut model = Model::of(checkpoint, &stored)?;
        let is_gguf = model.gguf_keys.is_some();
        let mut restored = model.restore(checkpoint, stored)?;
        crate::tokenizer::export(&mut model);
        let mut config = model.config.ok_or_else(|| {
            error!(
                Unsupported,
                "evaluating or calibrating needs a GGUF, or a model folder with a {CONFIG_FILE}"
            )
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
            roundings: FakeQuantizers::default(),
            files: model.files,
            views,
        })
    }

    /// The text of a side file that was rebuilt from GGUF metadata.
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

    /// The output head (`lm_head`, or the tied embedding). An embedding model may have none.
    pub fn head(&self) -> Result<Projection> {
        let stored_head = self.views.get(HEAD.name);
        self.architecture.check_head(stored_head.map(|view| &*view.shape))?;
        let head = self.projection(if stored_head.is_some() { HEAD.name } else { EMBEDDING.name });
        let fits = |bias: &Slice| bias.rows == head.weight.rows;
        Ok(Projection { bias: head.bias.clone().filter(fits), ..head })
    }

    /// Every tensor that an engine may use as the head: a tied model may store it twice.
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
        // `along` fails only for an assembled view, which already has the axis that is asked for.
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

    /// Reads a region into `values`, and fake-quantizes it if asked. NaN or infinity is an error.
    pub fn read_region(&self, view: &View, region: &Region, values: &mut [f32]) -> Result<()> {
        self.checkpoint.fill_values(view, region, values)?;
        let Some(index) = first_non_finite(values) else {
            self.roundings.apply(view, region, values);
            return Ok(());
        };
        let (tensor, place) = self.checkpoint.locate(view, region, index);
        tensor.locate_error(Err(error!(NonFinite, "has {} at {place:?}", values[index])))
    }

    /// The stored tensor that holds a slice.
    pub fn stored_tensor(&self, slice: &Slice) -> &'a TensorInfo {
        &self.checkpoint.tensors()[slice.tensor()]
    }
}

impl Slice {
    fn of(view: View) -> Self {
        Self { rows: 0..view.geometry().rows(), view }
    }

    /// The runs of stored rows that make up the slice, in order.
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

    /// The projection onto a range of the output channels.
    pub fn part(&self, outputs: Range<usize>) -> Self {
        let part = |Slice { view, rows }: &Slice| Slice {
            view: view.clone(),
            rows: rows.start + outputs.start..rows.start + outputs.end,
        };
        Self { weight: part(&self.weight), bias: self.bias.as_ref().map(part) }
    }
}

//! A checkpoint seen as a decoder's tensors under their Hugging Face names, for the forward pass.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use super::reader::{Reader, Slice};

use crate::error::Result;
use crate::family::decoder::{EMBEDDING, FINAL_NORM, HEAD, Module, bias_of};
use crate::family::modules::as_decoder;
use crate::family::{Architecture, View};

/// A checkpoint's architecture, and a view of each of its decoder's tensors.
pub(super) struct Weights {
    pub reader: Reader,
    pub architecture: Architecture,
    views: HashMap<Arc<str>, View>,
}

/// The location of a linear layer's weight and bias, which have a row for each output channel.
#[derive(Clone)]
pub(super) struct Projection {
    pub weight: Slice,
    pub bias: Option<Slice>,
}

impl Weights {
    /// Checks, from headers alone, that every tensor is present, except perhaps the output head.
    pub fn new(reader: Reader) -> Result<Self> {
        let architecture = Architecture::new(&reader.config)?;
        architecture.check_layers()?;
        let views = as_decoder(&reader.config, reader.views.clone())?.into_iter();
        let views: HashMap<_, _> = views.map(|view| (view.name.clone(), view)).collect();
        architecture.check_body(|name| views.get(name).map(|view| &*view.shape))?;
        Ok(Self { reader, architecture, views })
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
}

impl Projection {
    pub fn outputs(&self) -> usize {
        self.weight.rows.len()
    }

    pub fn inputs(&self) -> usize {
        self.weight.row_len()
    }

    /// The projection onto a range of the output channels.
    pub fn part(&self, outputs: Range<usize>) -> Self {
        let part = |slice: &Slice| slice.part(outputs.clone());
        Self { weight: part(&self.weight), bias: self.bias.as_ref().map(part) }
    }
}

//! [`Experts`]: one projection of every expert of a mixture.

use candle_core::{Module, Result, Tensor, bail};
use microscale::MxTensor;
use microscale::ndarray::Axis;

use crate::embedding::indices;
use crate::linear::{Inputs, Linear};
use crate::wrap;

/// A bank of linear layers of one shape, whose weights stay packed. Clones share them.
#[derive(Clone, Debug)]
pub struct Experts {
    layers: Vec<Linear>,
}

impl Experts {
    /// From a stack with the experts on its first axis and blocks along their inputs, and a bias of
    /// `[experts, out]`.
    ///
    /// # Errors
    ///
    /// If either has another shape.
    pub fn new(stack: MxTensor, bias: Option<Tensor>) -> Result<Self> {
        if stack.shape().len() != 3 || stack.block_axis() == Axis(0) {
            bail!("experts must be a stack of matrices with blocks within each, not {stack:?}");
        }
        let count = stack.shape()[0];
        let layer = |(index, bias)| Linear::new(stack.index_outer(index).map_err(wrap)?, bias);
        let layers = split_bias(bias, count)?.into_iter().enumerate().map(layer);
        Self::from_layers(layers.collect::<Result<_>>()?)
    }

    /// From experts that are stored one by one.
    ///
    /// # Errors
    ///
    /// If there are none, or their shapes differ.
    pub fn from_layers(layers: Vec<Linear>) -> Result<Self> {
        let Some(first) = layers.first() else { bail!("a bank needs at least one expert") };
        if let Some(other) = layers.iter().find(|layer| layer.dims() != first.dims()) {
            bail!("experts cannot have both shape {:?} and {:?}", first.dims(), other.dims());
        }
        Ok(Self { layers })
    }

    /// Chooses how activations meet the weights.
    #[must_use]
    pub fn inputs(self, inputs: Inputs) -> Self {
        Self { layers: self.layers.into_iter().map(|layer| layer.inputs(inputs)).collect() }
    }

    /// Each expert alone.
    pub fn layers(&self) -> &[Linear] {
        &self.layers
    }

    /// Runs each token through the experts that `ids`, of `[tokens, k]`, name for it, and gives
    /// `[tokens, k, out]`. `x` is `[tokens, in]`, or `[tokens, k, in]` with a row for each choice.
    ///
    /// # Errors
    ///
    /// If the shapes do not fit, or an id names no expert.
    pub fn forward(&self, x: &Tensor, ids: &Tensor) -> Result<Tensor> {
        let (outputs, inputs) = (self.layers[0].dims()[0], self.layers[0].dims()[1]);
        let &[tokens, k] = ids.dims() else {
            bail!("expert ids must be [tokens, k], not {:?}", ids.dims())
        };
        let choices_per_row = match x.dims() {
            dims if dims == [tokens, inputs] || dims == [tokens, 1, inputs] => k,
            dims if dims == [tokens, k, inputs] => 1,
            dims => bail!(
                "inputs must be {:?} or {:?}, not {dims:?}",
                [tokens, inputs],
                [tokens, k, inputs]
            ),
        };
        let shape = (tokens, k, outputs);
        let experts = indices(ids, self.layers.len(), "expert")?;
        if experts.is_empty() {
            return Tensor::zeros(shape, x.dtype(), x.device());
        }

        // Each expert is read once, for all the choices that name it.
        let mut order: Vec<_> = (0..experts.len()).collect();
        order.sort_by_key(|&choice| experts[choice]);
        let x = x.flatten_to(x.rank() - 2)?.contiguous()?;
        let run = |choices: &[usize]| {
            let rows = choices.iter().map(|choice| (choice / choices_per_row) as u32);
            let rows = x.index_select(&Tensor::from_iter(rows, x.device())?, 0)?;
            self.layers[experts[choices[0]]].forward(&rows)
        };
        let outputs = order.chunk_by(|&a, &b| experts[a] == experts[b]).map(run);
        let sorted = Tensor::cat(&outputs.collect::<Result<Vec<_>>>()?, 0)?;

        let mut places = vec![0; order.len()];
        (0_u32..).zip(&order).for_each(|(place, &choice)| places[choice] = place);
        sorted.index_select(&Tensor::new(places, x.device())?, 0)?.reshape(shape)
    }
}

/// The bias of each of `count` experts.
pub(crate) fn split_bias(bias: Option<Tensor>, count: usize) -> Result<Vec<Option<Tensor>>> {
    if let Some(bias) = bias.as_ref().filter(|bias| bias.dims().first() != Some(&count)) {
        bail!("{count} experts cannot take a bias of shape {:?}", bias.dims());
    }
    (0..count).map(|index| bias.as_ref().map(|bias| bias.get(index)).transpose()).collect()
}

//! [`Weights`]: layers by name, from a checkpoint in any layout.

use std::path::Path;

use candle_core::{Context, DType, Device, Result, Tensor, bail};
use microscale::ndarray::Axis;
use microscale::{Checkpoint, TransformersModel};

use crate::experts::split_bias;
use crate::linear::Matrix;
use crate::{Embedding, Experts, Inputs, Linear, check_float, wrap};

/// A checkpoint in any layout that microscale reads, under the names that transformers saves.
///
/// MX and NVFP4 weights stay packed. Any others, such as dense ones and ggml's K-quants, are
/// decoded to `f32`, so that every layer can be asked for in the same way.
#[derive(Debug)]
pub struct Weights {
    model: TransformersModel,
    dtype: DType,
    inputs: Inputs,
}

impl Weights {
    /// Opens a model's folder or a GGUF, for activations in `dtype`. No tensor is read yet.
    ///
    /// # Errors
    ///
    /// If it is no checkpoint, or has no config, or if `dtype` is no float.
    pub fn open(path: impl AsRef<Path>, dtype: DType) -> Result<Self> {
        let model = Checkpoint::open(path).and_then(TransformersModel::new).map_err(wrap)?;
        Ok(Self { model, dtype: check_float(dtype, "activations")?, inputs: Inputs::Exact })
    }

    /// Chooses how activations meet the weights, for all layers that are read from now on.
    #[must_use]
    pub fn inputs(self, inputs: Inputs) -> Self {
        Self { inputs, ..self }
    }

    /// The model, for its config and the list of its tensors.
    pub fn model(&self) -> &TransformersModel {
        &self.model
    }

    /// Whether it has a tensor of this name.
    pub fn contains(&self, name: &str) -> bool {
        self.model.shape(name).is_some()
    }

    /// Any tensor, decoded to the type of the activations.
    ///
    /// # Errors
    ///
    /// If it is missing, or cannot be read. The same holds for the layers below.
    pub fn tensor(&self, name: &str) -> Result<Tensor> {
        self.decode(name)?.to_dtype(self.dtype)
    }

    /// The layer of `MODULE.weight`, with `MODULE.bias` if there is one.
    pub fn linear(&self, module: &str) -> Result<Linear> {
        let weight = self.matrix(&format!("{module}.weight"))?;
        let layer = Linear::of(weight, self.optional(&format!("{module}.bias"))?);
        Ok(layer.with_context(|| module.to_owned())?.inputs(self.inputs))
    }

    /// The embedding of `MODULE.weight`.
    pub fn embedding(&self, module: &str) -> Result<Embedding> {
        Ok(Embedding { table: self.matrix(&format!("{module}.weight"))?, dtype: self.dtype })
    }

    /// One projection of a mixture, with its biases. `name` is that of a stack, as in
    /// `model.layers.0.mlp.experts.down_proj`, or of each expert's module with `*` for its
    /// number, as in `model.layers.0.mlp.experts.*.down_proj`.
    pub fn experts(&self, name: &str) -> Result<Experts> {
        let layers: Result<_> = if let Some((before, after)) = name.split_once('*') {
            let after_number = format!("{after}.weight");
            let number = |(name, _): (&str, _)| -> Option<usize> {
                name.strip_prefix(before)?.strip_suffix(&after_number)?.parse().ok()
            };
            // Every number up to the highest is asked for, so that a gap is an error.
            let last = self.model.tensors().filter_map(number).max().unwrap_or(0);
            (0..=last).map(|index| self.linear(&format!("{before}{index}{after}"))).collect()
        } else {
            let weight = Some(format!("{name}.weight")).filter(|weight| self.contains(weight));
            let bias = format!("{name}{}bias", if weight.is_some() { '.' } else { '_' });
            let matrices = self.matrices(weight.as_deref().unwrap_or(name), 3)?;
            let biases = split_bias(self.optional(&bias)?, matrices.len())?;
            matrices
                .into_iter()
                .zip(biases)
                .map(|(weight, bias)| Linear::of(weight, bias))
                .collect()
        };
        Ok(Experts::from_layers(layers?).with_context(|| name.to_owned())?.inputs(self.inputs))
    }

    fn decode(&self, name: &str) -> Result<Tensor> {
        let values = self.model.array_as::<f32>(name).map_err(wrap)?;
        let shape = values.shape().to_vec();
        Tensor::from_vec(values.into_flat().into_raw_vec_and_offset().0, shape, &Device::Cpu)
    }

    fn optional(&self, name: &str) -> Result<Option<Tensor>> {
        self.contains(name).then(|| self.decode(name)).transpose()
    }

    fn matrix(&self, name: &str) -> Result<Matrix> {
        Ok(self.matrices(name, 2)?.remove(0))
    }

    /// Each matrix of a tensor that has `rank` axes, as `[out, in]`.
    fn matrices(&self, name: &str, rank: usize) -> Result<Vec<Matrix>> {
        let shape = self.model.shape(name).unwrap_or_default();
        let axis = self.model.input_axis(name).map_err(wrap)?;
        // A GGUF stores a layer with one output as a vector, whose role it then has.
        let axis = axis.or((rank == 2).then_some(Axis(1)));
        let Some(Axis(axis)) = axis.filter(|_| shape.len() == rank) else {
            let kind = if rank == 2 { "a layer's weight" } else { "a stack of experts" };
            bail!("`{name}`, of shape {shape:?}, is not {kind}");
        };
        let is_transposed = axis + 1 < rank;
        let packed = self.model.matrices(name).map_err(wrap)?;
        if packed.first().is_some_and(|first| (first.block_axis() == Axis(0)) == is_transposed) {
            return packed.iter().map(Matrix::packed).collect();
        }
        let stack = self.decode(name)?.reshape(((), shape[rank - 2], shape[rank - 1]))?;
        let stack = if is_transposed { stack.t()? } else { stack };
        (0..stack.dim(0)?).map(|index| Ok(Matrix::Dense(stack.get(index)?))).collect()
    }
}

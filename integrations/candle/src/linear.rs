//! [`Linear`]: a linear layer on packed weights.

use std::sync::Arc;

use candle_core::backend::BackendStorage;
use candle_core::{CpuStorage, CustomOp1, DType, Layout, Module, Result, Shape, Tensor, bail};
use microscale::element::Float;
use microscale::ndarray::{ArrayView2, ArrayViewMut2, Axis};
use microscale::{Batch, MxTensor};

use crate::{check_float, wrap};

/// How activations meet packed weights.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Inputs {
    /// As they are. The result is that of the decoded weights.
    #[default]
    Exact,
    /// Rounded to 8 bits in blocks of 32, as llama.cpp and candle's own quantized layers do. It is
    /// faster for MXFP4, NVFP4, MXFP6 E2M3 and MXINT8.
    Mxint8,
}

#[derive(Clone, Debug)]
pub(crate) enum Matrix {
    /// `[out, in]`, with blocks along the inputs.
    Packed(Arc<MxTensor>),
    /// `[out, in]` in `f32`, for what a checkpoint stores otherwise.
    Dense(Tensor),
}

impl Matrix {
    pub fn packed(weight: &MxTensor) -> Result<Self> {
        if weight.shape().len() != 2 {
            bail!("a layer's weight must be a matrix, but has shape {:?}", weight.shape());
        }
        Ok(Self::Packed(Arc::new(weight.move_block_axis(Axis(1)).map_err(wrap)?)))
    }

    pub fn dims(&self) -> &[usize] {
        match self {
            Self::Packed(weight) => weight.shape(),
            Self::Dense(weight) => weight.dims(),
        }
    }
}

/// A linear layer whose weight stays packed. Clones share it.
///
/// It takes `[.., in]` in `f32`, `f16` or `bf16` on the CPU, sums in `f32`, and gives `[.., out]`
/// in the type that it took. Gradients reach its input and its bias.
#[derive(Clone, Debug)]
pub struct Linear {
    weight: Matrix,
    bias: Option<Tensor>,
    inputs: Inputs,
}

impl Linear {
    /// The weight's block axis is that of the inputs, as in every checkpoint.
    ///
    /// # Errors
    ///
    /// Unless the weight is a matrix, and the bias has one float for each output.
    pub fn new(weight: MxTensor, bias: Option<Tensor>) -> Result<Self> {
        Self::of(Matrix::packed(&weight)?, bias)
    }

    pub(crate) fn of(weight: Matrix, bias: Option<Tensor>) -> Result<Self> {
        let outputs = weight.dims()[0];
        if let Some(bias) = bias.as_ref().filter(|bias| bias.dims() != [outputs]) {
            bail!("a layer with {outputs} outputs cannot take a bias of shape {:?}", bias.dims());
        }
        bias.as_ref().map(|bias| check_float(bias.dtype(), "a bias")).transpose()?;
        Ok(Self { weight, bias, inputs: Inputs::Exact })
    }

    /// Chooses how activations meet the weight, if that is packed.
    #[must_use]
    pub fn inputs(self, inputs: Inputs) -> Self {
        Self { inputs, ..self }
    }

    /// The weight as `[out, in]`, unless the checkpoint had it in no MX format.
    pub fn packed(&self) -> Option<&MxTensor> {
        match &self.weight {
            Matrix::Packed(weight) => Some(weight),
            Matrix::Dense(_) => None,
        }
    }

    pub(crate) fn dims(&self) -> &[usize] {
        self.weight.dims()
    }
}

impl Module for Linear {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let (outputs, inputs) = (self.dims()[0], self.dims()[1]);
        let Some((_, leading)) = x.dims().split_last().filter(|(last, _)| **last == inputs) else {
            bail!("a layer with {inputs} inputs cannot take shape {:?}", x.dims());
        };
        check_float(x.dtype(), "activations")?;
        let rows = x.reshape((leading.iter().product::<usize>(), inputs))?.contiguous()?;
        let mut y = match &self.weight {
            Matrix::Packed(weight) => {
                rows.apply_op1(Product { weight: Arc::clone(weight), inputs: self.inputs })?
            }
            Matrix::Dense(weight) => rows.to_dtype(DType::F32)?.matmul(&weight.t()?)?,
        };
        if let Some(bias) = &self.bias {
            y = y.broadcast_add(&bias.to_dtype(DType::F32)?)?;
        }
        y.to_dtype(x.dtype())?.reshape([leading, &[outputs]].concat())
    }
}

/// Contiguous rows times a packed weight, in `f32`.
struct Product {
    weight: Arc<MxTensor>,
    inputs: Inputs,
}

impl Product {
    fn prepare<T: Float>(&self, values: &[T], layout: &Layout) -> Result<Batch> {
        let shape = layout.shape().dims2()?;
        let x = ArrayView2::from_shape(shape, &values[layout.start_offset()..]);
        let (x, mut batch) = (x.map_err(candle_core::Error::wrap)?, Batch::new());
        match self.inputs {
            Inputs::Exact => batch.assign(&x),
            Inputs::Mxint8 => batch.assign_mxint8(&x),
        }
        Ok(batch)
    }
}

impl CustomOp1 for Product {
    fn name(&self) -> &'static str {
        "microscale-linear"
    }

    fn cpu_fwd(&self, storage: &CpuStorage, layout: &Layout) -> Result<(CpuStorage, Shape)> {
        let batch = match storage.dtype() {
            DType::F16 => self.prepare(storage.as_slice::<microscale::half::f16>()?, layout),
            DType::BF16 => self.prepare(storage.as_slice::<microscale::half::bf16>()?, layout),
            _ => self.prepare(storage.as_slice::<f32>()?, layout),
        }?;
        let shape = (layout.dims()[0], self.weight.shape()[0]);
        let mut values = vec![0.0; shape.0 * shape.1];
        let mut y = ArrayViewMut2::from_shape(shape, &mut values).expect("it has that size");
        self.weight.linear_into(&batch, &mut y).map_err(wrap)?;
        Ok((CpuStorage::F32(values), shape.into()))
    }

    /// Blocks do not run along the outputs, so the weight is decoded for as long as this takes.
    fn bwd(&self, x: &Tensor, _: &Tensor, gradient: &Tensor) -> Result<Option<Tensor>> {
        let (values, _) = self.weight.dequantize::<f32>().into_raw_vec_and_offset();
        let weight = Tensor::from_vec(values, self.weight.shape(), x.device())?;
        gradient.matmul(&weight)?.to_dtype(x.dtype()).map(Some)
    }
}

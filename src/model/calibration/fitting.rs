//! The inputs and results of calibrating one layer: how each tensor will be written, and the quantized
//! and smoothed tensors that come out.

use super::solver::Quantized;
use crate::block::nvfp4_global_scale;
use crate::checkpoint::decode::scalars::{cast_floats, with_float};
use crate::container::{Dtype, Scalar};
use crate::encoding::method::Method;
use crate::error::Result;
use crate::family::Run;
use crate::model::gemm::Gemm;
use crate::model::inputs::InputRounding;

use crate::model::network::Network;
use crate::model::reader::Slice;
use crate::model::weights::Projection;
use crate::tensor::{ErrorStats, Format};

/// How a tensor of the source is written to the output checkpoint.
#[derive(Clone, Copy, Debug)]
pub enum Treatment {
    Quantize {
        method: Method,
        /// Whether engines will quantize the layer's activations to the same format.
        quantizes_activations: bool,
    },
    /// The tensor is written dense in this dtype, so smoothing may change its values.
    Dense(Dtype),
    /// The tensor's bytes are copied, or it is left out, so its values cannot change.
    Fixed,
}

/// The tensors that calibrating one layer produced, to be written in place of the source's.
#[derive(Default)]
pub struct LayerResult {
    pub(crate) fitted: Vec<QuantizedProjection>,
    pub(crate) rescaled: Vec<SmoothedTensor>,
    /// The number of experts that were routed too few tokens, and borrowed some.
    pub undersampled: usize,
}

/// One projection's weights, quantized by GPTQ.
pub(crate) struct QuantizedProjection {
    /// The stored rows that it replaces, all of one tensor.
    pub runs: Vec<Run>,
    pub tensor: Quantized,
    pub error: ErrorStats,
    /// The input global scale, as a multiplier, if activations are quantized to NVFP4.
    pub input_global_scale: Option<f32>,
}

/// A dense norm weight, router weight or bias with smoothing scales folded in.
pub(crate) struct SmoothedTensor {
    pub runs: Vec<Run>,
    /// The new values, which the output's dtype holds exactly.
    pub values: Vec<f32>,
}

/// The context for calibrating one layer, and its results so far.
pub(super) struct Fitting<'a, 'm> {
    pub network: &'a Network,
    /// The treatment of each tensor of the source.
    pub treatments: &'a [Treatment],
    pub gemm: Gemm<'a, 'm>,
    pub result: LayerResult,
}

impl Fitting<'_, '_> {
    pub fn treatment(&self, slice: &Slice) -> Treatment {
        self.treatments[slice.tensor()]
    }

    /// How a projection is quantized, or `None` if it is not quantized.
    pub fn method(&self, projection: &Projection) -> Option<Method> {
        match self.treatment(&projection.weight) {
            Treatment::Quantize { method, .. } => Some(method),
            Treatment::Dense(_) | Treatment::Fixed => None,
        }
    }

    pub fn quantizes_activations(&self, projection: &Projection) -> bool {
        matches!(
            self.treatment(&projection.weight),
            Treatment::Quantize { quantizes_activations: true, .. }
        )
    }

    /// The activation quantization that engines will apply to inputs of largest magnitude `amax`.
    pub fn input_rounding(&self, projection: &Projection, amax: f32) -> Option<InputRounding> {
        let format = self
            .method(projection)
            .filter(|_| self.quantizes_activations(projection))?
            .encoding
            .format()?;
        let global_scale = (format == Format::NVFP4).then(|| nvfp4_global_scale(amax));
        Some(InputRounding::blocks(format, None, global_scale))
    }

    pub fn can_rescale(&self, slice: &Slice) -> bool {
        matches!(self.treatment(slice), Treatment::Dense(_))
    }

    /// Records new values for a dense tensor, and rounds `values` to what will be stored.
    pub fn rescale(&mut self, slice: &Slice, values: &mut [f32]) -> Result<()> {
        let tensor = self.network.weights.reader.stored_tensor(slice);
        let offset = slice.view.offset;
        let mut stored: Vec<_> = values.iter().map(|value| value - offset).collect();
        let dtype = match self.treatment(slice) {
            Treatment::Dense(written) if written.bytes(1) <= 2 => written,
            // A tensor that is widened for an engine may be narrowed by a later conversion.
            _ => tensor.dtype().unwrap_or(Scalar::BF16.into()),
        };
        with_float!(dtype, Stored => {
            let mut narrow = vec![Stored::default(); stored.len()];
            tensor.locate_error(cast_floats(&stored, &mut narrow).and_then(|()| cast_floats(&narrow, &mut stored)))?;
        });
        values.iter_mut().zip(&stored).for_each(|(value, stored)| *value = stored + offset);
        self.result.rescaled.push(SmoothedTensor { runs: slice.runs(), values: stored });
        Ok(())
    }
}

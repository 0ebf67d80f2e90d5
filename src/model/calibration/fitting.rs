//! The inputs and results of calibrating one layer: how each tensor will be written, and the quantized
//! and smoothed tensors that come out.

use half::bf16;

use super::quantized::Quantized;
use crate::block::nvfp4_global_scale;
use crate::checkpoint::decode::scalars::{cast_floats, first_non_finite, with_float};
use crate::container::{Dtype, Scalar};
use crate::encoding::fp8::fitted_scale;
use crate::encoding::method::{BlockEncoder, Method};
use crate::error::{Result, error};
use crate::family::{Run, Shuffle, is_latent};
use crate::model::gemm::Gemm;
use crate::model::inputs::InputRounding;
use crate::model::matrix::Matrix;
use crate::model::sublayer::{Branch, Combination, Sublayer};

use crate::model::linear::Linear;
use crate::model::network::{Network, split_head};
use crate::model::reader::{Reader, Slice};
use crate::model::weights::Projection;
use crate::tensor::{ErrorStats, Format};

/// The factor by which keys and values may exceed the largest that were seen. FP8's range is so wide
/// that this costs no precision.
const CACHE_HEADROOM: f32 = 2.0;

/// How a tensor of the source is written to the output checkpoint.
#[derive(Clone, Copy, Debug)]
#[expect(private_interfaces, reason = "another runner needs only its methods")]
#[doc(hidden)]
pub enum Treatment {
    Quantize {
        method: Method,
        /// Whether engines will quantize the layer's activations to the same format.
        quantizes_activations: bool,
        /// The same number for all tensors that must share NVFP4's global scale.
        group: usize,
        /// How the output orders the inputs, which is the order that blocks are formed in.
        shuffle: Option<Shuffle>,
    },
    /// The tensor is written dense in this dtype, so smoothing may change its values.
    Dense(Dtype),
    /// The tensor's bytes are copied, or it is left out, so its values cannot change.
    Fixed,
}

impl Treatment {
    /// That of a weight in memory, which no checkpoint constrains.
    pub fn in_memory(format: Format, quantizes_activations: bool, group: usize) -> Self {
        let method = Method {
            encoding: format.into(),
            rule: None,
            has_global_scale: format.has_global_scale(),
        };
        Self::Quantize { method, quantizes_activations, group, shuffle: None }
    }

    /// How the tensor is quantized, or `None` if it is not.
    pub(super) fn method(self) -> Option<Method> {
        if let Self::Quantize { method, .. } = self { Some(method) } else { None }
    }

    pub fn quantizes(self) -> bool {
        self.method().is_some()
    }

    pub fn can_rescale(self) -> bool {
        matches!(self, Self::Dense(_))
    }

    /// The number of the tensors that share its global scale, if it has one.
    pub fn group(self) -> Option<usize> {
        let Self::Quantize { method, group, .. } = self else { return None };
        method.has_global_scale.then_some(group)
    }

    /// The input channel of `slice` for each column of the output, if the two differ in their order.
    pub fn input_order(self, slice: &Slice) -> Option<Vec<usize>> {
        let Self::Quantize { shuffle: written, .. } = self else { return None };
        let read = slice.view.shuffle;
        let shuffle = written.or(read.map(Shuffle::inverse)).filter(|_| written != read)?;
        Some(shuffle.ranges(slice.row_len()).flatten().collect())
    }

    /// The encoder of a tensor that is quantized. `amax` is the largest magnitude in its group.
    pub(super) fn encoder(self, amax: f32) -> Result<BlockEncoder> {
        self.method().expect("the tensor is quantized").encoder(|| amax)
    }

    /// The activation quantization that engines will apply to inputs of largest magnitude `amax`.
    pub fn input_rounding(self, amax: f32) -> Option<InputRounding> {
        let Self::Quantize { method, quantizes_activations: true, .. } = self else { return None };
        let global_scale = (method.encoding == Format::NVFP4).then(|| nvfp4_global_scale(amax));
        InputRounding::like(method.encoding, global_scale)
    }

    /// The share of the least-squares correction that the weights take. Where inputs are rounded,
    /// the residuals are mostly noise, which a fit to few tokens for each channel would memorize.
    pub fn fit_share(self, tokens: usize, input_channels: usize) -> f32 {
        const TOKENS_PER_CHANNEL_AT_HALF: usize = 20;
        let half =
            self.input_rounding(1.0).map_or(0, |_| TOKENS_PER_CHANNEL_AT_HALF * input_channels);
        tokens as f32 / (tokens + half).max(1) as f32
    }
}

/// The tensors that calibrating one layer produced, to be written in place of the source's.
#[derive(Default)]
#[doc(hidden)]
pub struct LayerResult {
    pub(crate) fitted: Vec<QuantizedProjection>,
    pub(crate) rescaled: Vec<SmoothedTensor>,
    /// The scales of cached keys and values, by the source tensor that projects the keys.
    pub(crate) cache_scales: Vec<(usize, [f32; 2])>,
    /// The number of experts that were routed too few tokens, and borrowed some.
    pub undersampled: usize,
}

impl LayerResult {
    /// Adds the codes of a slice whose smoothed values are `weights`, and returns what they decode to.
    pub fn add_quantized(
        &mut self,
        reader: &Reader,
        slice: &Slice,
        weights: &[f32],
        tensor: Quantized,
        inputs: Option<InputRounding>,
    ) -> Result<Vec<f32>> {
        let decoded = tensor.dequantize(weights.len());
        if first_non_finite(&decoded).is_some() {
            let overflow = error!(
                NonFinite,
                "has values too large for its format; `Recipe::keep` leaves it dense"
            );
            return reader.stored_tensor(slice).locate_error(Err(overflow));
        }
        self.fitted.push(QuantizedProjection {
            runs: slice.runs(),
            tensor,
            error: ErrorStats::of_slices(weights, &decoded),
            input_global_scale: inputs.and_then(InputRounding::global_scale),
        });
        Ok(decoded)
    }

    /// Adds the largest magnitudes of the cached keys and values of the attention that `keys` is of.
    pub fn add_cache_ranges(&mut self, reader: &Reader, keys: &Slice, mut amaxes: [f32; 2]) {
        if is_latent(reader.stored_tensor(keys).name()) {
            // Engines hold a latent and its rotary key under one scale.
            amaxes = [amaxes[0].max(amaxes[1]); 2];
        }
        // transformers loads the scales in bf16.
        let scale = |amax| bf16::from_f32(fitted_scale(CACHE_HEADROOM * amax)).to_f32();
        self.cache_scales.push((keys.tensor(), amaxes.map(scale)));
    }

    pub fn append(&mut self, other: Self) {
        self.cache_scales.extend(other.cache_scales);
        self.fitted.extend(other.fitted);
        self.rescaled.extend(other.rescaled);
        self.undersampled += other.undersampled;
    }

    /// Adds new values for a dense tensor, and rounds `values` to what will be stored.
    pub fn add_rescaled(
        &mut self,
        reader: &Reader,
        slice: &Slice,
        treatment: Treatment,
        values: &mut [f32],
    ) -> Result<()> {
        let tensor = reader.stored_tensor(slice);
        let offset = slice.view.offset;
        let mut stored: Vec<_> = values.iter().map(|value| value - offset).collect();
        let dtype = match treatment {
            Treatment::Dense(written) if written.bytes(1) <= 2 => written,
            // A tensor that is widened for an engine may be narrowed by a later conversion.
            _ => tensor.dtype().unwrap_or(Scalar::BF16.into()),
        };
        with_float!(dtype, Stored => {
            let mut narrow = vec![Stored::default(); stored.len()];
            tensor.locate_error(cast_floats(&stored, &mut narrow).and_then(|()| cast_floats(&narrow, &mut stored)))?;
        });
        values.iter_mut().zip(&stored).for_each(|(value, stored)| *value = stored + offset);
        self.rescaled.push(SmoothedTensor { runs: slice.runs(), values: stored });
        Ok(())
    }
}

/// One projection's quantized weights.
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
    pub measures_cache: bool,
    pub gemm: Gemm<'a, 'm>,
    pub result: LayerResult,
}

impl Fitting<'_, '_> {
    pub fn treatment(&self, slice: &Slice) -> Treatment {
        self.treatments[slice.tensor()]
    }

    pub fn method(&self, projection: &Projection) -> Option<Method> {
        self.treatment(&projection.weight).method()
    }

    pub fn quantizes_activations(&self, projection: &Projection) -> bool {
        matches!(
            self.treatment(&projection.weight),
            Treatment::Quantize { quantizes_activations: true, .. }
        )
    }

    pub fn input_rounding(&self, projection: &Projection, amax: f32) -> Option<InputRounding> {
        self.treatment(&projection.weight).input_rounding(amax)
    }

    pub fn can_rescale(&self, slice: &Slice) -> bool {
        self.treatment(slice).can_rescale()
    }

    /// Records new values for a dense tensor, and rounds `values` to what will be stored.
    pub fn rescale(&mut self, slice: &Slice, values: &mut [f32]) -> Result<()> {
        let treatment = self.treatment(slice);
        self.result.add_rescaled(&self.network.weights.reader, slice, treatment, values)
    }

    /// Records the codes of a linear layer, and gives it the weights that they decode to.
    pub fn record(&mut self, linear: &mut Linear, tensor: Quantized) -> Result<()> {
        let Linear { stored, weight, rounding, .. } = linear;
        let reader = &self.network.weights.reader;
        weight.values =
            self.result.add_quantized(reader, &stored.weight, &weight.values, tensor, *rounding)?;
        Ok(())
    }

    /// Records the ranges of the keys and values that a smoothed attention makes of its `inputs`.
    pub fn measure_cache(
        &mut self,
        sublayer: &Sublayer,
        branch: &Branch<Linear>,
        inputs: &Matrix,
    ) -> Result<()> {
        if let (Combination::Attention(attention), true) =
            (&sublayer.combination, self.measures_cache)
        {
            let amaxes = attention.cache_ranges(&branch.inputs, inputs, self.gemm)?;
            self.result.add_cache_ranges(
                &self.network.weights.reader,
                &branch.inputs[1].stored.weight,
                amaxes,
            );
        }
        Ok(())
    }

    pub fn quantized_heads(&self) -> Vec<Projection> {
        let heads = self.network.weights.heads().into_iter();
        heads.filter(|head| self.method(head).is_some()).collect()
    }

    pub fn head_amax(&self, head: &Projection) -> Result<f32> {
        let reader = &self.network.weights.reader;
        split_head(head).try_fold(0.0, |amax, part| Ok(reader.read(&part.weight)?.amax().max(amax)))
    }
}

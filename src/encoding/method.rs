//! [`Method`]: how one tensor is quantized, and the [`BlockEncoder`] that then rounds it to nearest.

use super::Encoding;
use super::fp8::Fp8Format;
use crate::block::{Encoder, NVFP4_RANGE, ScaleRule, TensorFactor};
use crate::element::{FloatSlice, FloatSliceMut};
use crate::error::Result;
use crate::ggml::BlockType;
use crate::kernel::Backend;
use crate::tensor::Quantizer;

/// It is smaller than a `Quantizer`, since a plan holds one per tensor.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Method {
    pub encoding: Encoding,
    /// The scale rule; `None` for the format's default, and where calibration chooses the scales.
    pub rule: Option<ScaleRule>,
    /// Whether the output has a place for NVFP4's global scale, which is 1 otherwise.
    pub has_global_scale: bool,
}

/// All that rounding a block depends on.
#[derive(Clone, Copy, Debug)]
pub(crate) enum BlockEncoder {
    Mx(Encoder),
    Ggml(&'static BlockType),
    Fp8(Fp8Format),
}

impl Method {
    /// The encoder for a tensor. `amax` gives the largest magnitude under a global scale.
    pub fn encoder(self, amax: impl FnOnce() -> f32) -> Result<BlockEncoder> {
        let format = match self.encoding {
            Encoding::Mx(format) => format,
            Encoding::Ggml(format) => return Ok(BlockEncoder::Ggml(format.block_type())),
            Encoding::Fp8(format) => return Ok(BlockEncoder::Fp8(format)),
        };
        let quantizer = self.rule.into_iter().fold(Quantizer::new(format), Quantizer::scale_rule);
        let quantizer =
            if self.has_global_scale { quantizer } else { quantizer.tensor_amax(NVFP4_RANGE) };
        quantizer.encoder(amax).map(BlockEncoder::Mx)
    }
}

impl BlockEncoder {
    pub fn global_scale(&self) -> TensorFactor {
        match self {
            Self::Mx(encoder) => TensorFactor::Multiply(encoder.global_scale),
            Self::Ggml(_) | Self::Fp8(_) => TensorFactor::ONE,
        }
    }

    /// Replaces a run of values by what they decode to. `importances` has a weight for each one's error.
    pub fn fake_quantize(&self, values: &mut [f32], importances: Option<&[f32]>) {
        match (self, importances) {
            (Self::Ggml(ty), _) => {
                ty.decode(&ty.pack(values, &ty.search(values, importances)), values)
            }
            (Self::Fp8(format), _) => {
                values.copy_from_slice(&format.encode(values, values.len()).decode())
            }
            (Self::Mx(encoder), None) => Backend::current().round(encoder, values),
            (Self::Mx(encoder), Some(importances)) => {
                values.copy_from_slice(&Rounded::best(encoder, values, importances).decoded);
            }
        }
    }
}

/// The importance of each input channel, with a mean near 1, from the sum of its squared inputs.
pub(crate) fn importances(squares: &[f32]) -> Vec<f32> {
    /// What every channel counts for at least: other text may wake a silent one.
    const FLOOR: f32 = 0.02;
    let mean = squares.iter().map(|&square| f64::from(square)).sum::<f64>() / squares.len() as f64;
    // An expert that saw no token has only zeros.
    let relative =
        |&square: &f32| if mean > 0.0 { (f64::from(square) / mean) as f32 + FLOOR } else { 1.0 };
    squares.iter().map(relative).collect()
}

/// A run of MX or NVFP4 blocks, with the values that they decode to.
pub(crate) struct Rounded {
    pub elements: Vec<u8>,
    pub scales: Vec<u8>,
    pub decoded: Vec<f32>,
}

impl Rounded {
    /// Gives each block the better of two scale rules, by its error weighted with `importances`.
    pub fn best(encoder: &Encoder, values: &[f32], importances: &[f32]) -> Self {
        let format = encoder.format;
        let rules = match format.is_mx() {
            true => [Some(ScaleRule::Floor), Some(ScaleRule::Ceil)],
            false => [None, Some(ScaleRule::Mse)],
        };
        let [mut best, other] = rules.map(|rule| Self::new(&Encoder { rule, ..*encoder }, values));
        let weighted = values.chunks(format.len).zip(importances.chunks(format.len));
        for (block, (values, importances)) in weighted.enumerate() {
            let within = block * format.len..block * format.len + values.len();
            let loss = |rounded: &Self| -> f32 {
                let each = rounded.decoded[within.clone()].iter().zip(values).zip(importances);
                each.map(|((decoded, value), importance)| importance * (decoded - value).powi(2))
                    .sum()
            };
            if loss(&other) < loss(&best) {
                let bytes = block * format.element_bytes()..(block + 1) * format.element_bytes();
                best.elements[bytes.clone()].copy_from_slice(&other.elements[bytes]);
                best.decoded[within.clone()].copy_from_slice(&other.decoded[within]);
                best.scales[block] = other.scales[block];
            }
        }
        best
    }

    fn new(encoder: &Encoder, values: &[f32]) -> Self {
        let blocks = values.len().div_ceil(encoder.format.len);
        let mut elements = vec![0; blocks * encoder.format.element_bytes()];
        let (mut scales, mut decoded) = (vec![0; blocks], vec![0.0; values.len()]);
        let (backend, global_scale) =
            (Backend::current(), TensorFactor::Multiply(encoder.global_scale));
        backend.quantize(encoder, FloatSlice::F32(values), 0, &mut elements, &mut scales);
        backend.dequantize(
            encoder.format,
            &elements,
            &scales,
            global_scale,
            FloatSliceMut::F32(&mut decoded),
        );
        Self { elements, scales, decoded }
    }
}

//! Activation quantization: fake-quantizing the inputs of a linear layer to MX, NVFP4 or FP8, as an
//! inference engine does at run time. Evaluation and calibration both simulate it.

use rayon::prelude::*;

use super::matrix::Matrix;
use super::reader::Slice;

use crate::block::{Encoder, ScaleRule, nvfp4_global_scale};

use crate::checkpoint::Checkpoint;
use crate::checkpoint::layout::inputs::{Fp8Scale, Fp8Scope, Scheme};
use crate::encoding::Encoding;
use crate::encoding::fp8::{Fp8Format, Fp8Rows, TILE_LEN, amax, fitted_scale, next_power_of_two};
use crate::error::{Result, error};

use crate::kernel::Backend;
use crate::tensor::Format;

/// How the inputs of one linear layer are quantized and dequantized again.
#[derive(Clone, Copy, Debug, PartialEq)]
#[doc(hidden)]
pub struct InputRounding(Kind);

#[derive(Clone, Copy, Debug, PartialEq)]
enum Kind {
    /// An MX format or NVFP4. Without a global scale, NVFP4 computes one from the current inputs.
    Blocks {
        format: Format,
        rule: Option<ScaleRule>,
        global_scale: Option<f32>,
    },
    Fp8 {
        scope: Fp8Scope,
        scale: Fp8Scale,
        stored: Option<f32>,
    },
}

impl InputRounding {
    /// Rounding to a block format. `rule` defaults to compressed-tensors' scale rule for it.
    pub fn blocks(format: Format, rule: Option<ScaleRule>, global_scale: Option<f32>) -> Self {
        let usual =
            if format.element_type().bits() == 8 { ScaleRule::Rceil } else { ScaleRule::Even };
        Self(Kind::Blocks {
            format,
            rule: format.is_mx().then(|| rule.unwrap_or(usual)),
            global_scale,
        })
    }

    /// Rounding to the encoding of a layer's weights, if engines can do that.
    pub(super) fn like(weights: Encoding, global_scale: Option<f32>) -> Option<Self> {
        let scope = match weights {
            Encoding::Mx(format) => return Some(Self::blocks(format, None, global_scale)),
            Encoding::Ggml(_) => return None,
            Encoding::Fp8(Fp8Format::PerChannel) => Fp8Scope::Token,
            Encoding::Fp8(Fp8Format::Block) => Fp8Scope::Channels(TILE_LEN),
        };
        Some(Self(Kind::Fp8 { scope, scale: Fp8Scale::Dynamic, stored: None }))
    }

    /// Rounding to FP8 under one static scale, as in a KV cache.
    pub(super) fn fp8(scale: f32) -> Self {
        Self(Kind::Fp8 { scope: Fp8Scope::Token, scale: Fp8Scale::Static, stored: Some(scale) })
    }

    /// The activation quantization that the checkpoint's config declares for a weight's layer.
    pub(super) fn declared(checkpoint: &Checkpoint, weight: &Slice) -> Result<Option<Self>> {
        let tensor = &checkpoint.tensors()[weight.tensor()];
        let run = weight.first_run();
        let activations = checkpoint.activations();
        let Some(scheme) = activations.declarations.inputs_of(tensor) else { return Ok(None) };
        let stored =
            activations.input_global_scale(tensor, run.rows.start, run.source.geometry.rows())?;
        let stored = stored.map(|found| found.global_scale.apply(1.0));
        Ok(match *scheme {
            Scheme::Dense => None,
            Scheme::Blocks { format, rule } => {
                format.or(tensor.format()).map(|format| Self::blocks(format, rule, stored))
            }
            Scheme::Fp8(scope, scale) => Some(Self(Kind::Fp8 { scope, scale, stored })),
            Scheme::Unknown(ref name) => tensor.locate_error(Err(error!(
                Unsupported,
                "{name} activations cannot be simulated; only MX formats, nvfp4 and FP8 can"
            )))?,
        })
    }

    /// For a runner that rounds by itself: the format, the scale rule, the static scale, and how many
    /// values share an FP8 scale, which is 0 for a token and `None` for all.
    pub fn describe(self) -> (String, Option<String>, Option<f32>, Option<usize>) {
        match self.0 {
            Kind::Blocks { format, rule, global_scale } => {
                (format.to_string(), rule.map(|rule| rule.to_string()), global_scale, None)
            }
            Kind::Fp8 { scope, scale, stored } => {
                let rule = (scale == Fp8Scale::PowerOfTwo).then(|| ScaleRule::Rceil.to_string());
                let len = match scope {
                    Fp8Scope::All => None,
                    Fp8Scope::Token => Some(0),
                    Fp8Scope::Channels(len) => Some(len),
                };
                ("fp8".into(), rule, stored.filter(|_| scale == Fp8Scale::Static), len)
            }
        }
    }

    /// NVFP4's input global scale, if it is static.
    pub fn global_scale(self) -> Option<f32> {
        if let Kind::Blocks { global_scale, .. } = self.0 { global_scale } else { None }
    }

    pub fn apply(self, inputs: &mut Matrix) {
        match self.0 {
            Kind::Blocks { format, rule, global_scale } => {
                let static_or_dynamic =
                    || global_scale.unwrap_or_else(|| nvfp4_global_scale(inputs.amax()));
                let global_scale =
                    if format.has_global_scale() { static_or_dynamic() } else { 1.0 };
                round_to_blocks(inputs, &Encoder { global_scale, ..Encoder::new(format.0, rule) });
            }
            Kind::Fp8 { scope, scale, stored } => {
                let round = |values: &mut [f32]| round_to_fp8(values, scale, stored);
                match scope {
                    Fp8Scope::All => round(&mut inputs.values),
                    Fp8Scope::Token => inputs.edit_columns(|_, token| round(token)),
                    Fp8Scope::Channels(len) => {
                        inputs.edit_columns(|_, token| token.chunks_mut(len).for_each(round));
                    }
                }
            }
        }
    }
}

fn round_to_blocks(inputs: &mut Matrix, encoder: &Encoder) {
    const TOKENS: usize = 64;
    let tokens = if inputs.rows().is_multiple_of(encoder.format.len) { TOKENS } else { 1 };
    let run_len = tokens * inputs.rows();
    inputs.values.par_chunks_mut(run_len).for_each(|run| Backend::current().round(encoder, run));
}

fn round_to_fp8(values: &mut [f32], kind: Fp8Scale, stored: Option<f32>) {
    let fitted = fitted_scale(amax(values));
    let scale = match kind {
        Fp8Scale::Static => stored.unwrap_or(fitted),
        Fp8Scale::Dynamic => fitted,
        Fp8Scale::PowerOfTwo => next_power_of_two(fitted),
    };
    let rows = Fp8Rows::under(Fp8Format::PerChannel, values, values.len(), vec![scale]);
    values.copy_from_slice(&rows.decode());
}

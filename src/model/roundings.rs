//! Fake quantization of weights: round-to-nearest in memory as they are read, so that a format can
//! be scored without writing a checkpoint.

use std::collections::HashMap;

use super::inputs::InputRounding;
use crate::checkpoint::Activations;
use crate::encoding::method::BlockEncoder;
use crate::family::{Run, View};

use crate::region::Region;
use crate::tensor::Format;

/// The encoder of each tensor that is to be fake-quantized, by its index in the checkpoint.
#[derive(Clone, Default)]
pub(crate) struct FakeQuantizers(HashMap<usize, RowEncoders>);

#[derive(Clone)]
struct RowEncoders {
    encoder: BlockEncoder,
    /// The global scale of each stored row.
    global_scales: Vec<f32>,
}

impl FakeQuantizers {
    /// Sets the encoder of some rows. One tensor's encoders differ at most in their global scales.
    pub fn add(&mut self, Run { source, rows }: Run, encoder: &BlockEncoder) {
        let new =
            || RowEncoders { encoder: *encoder, global_scales: vec![1.0; source.geometry.rows()] };
        self.0.entry(source.tensor).or_insert_with(new).global_scales[rows]
            .fill(encoder.global_scale().apply(1.0));
    }

    /// How the inputs of a tensor's layer are rounded. NVFP4's global scale follows the inputs, in
    /// place of a calibrated one.
    pub(super) fn input_rounding(
        &self,
        tensor: usize,
        activations: Activations,
    ) -> Option<InputRounding> {
        let weights = match self.0.get(&tensor)?.encoder {
            BlockEncoder::Mx(encoder) if activations == Activations::Dynamic => {
                Format(encoder.format).into()
            }
            BlockEncoder::Fp8(format) => format.into(),
            _ => return None,
        };
        InputRounding::like(weights, None)
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// A row of FP8 tiles takes its own powers of two for scales, which changes only what underflows.
    pub(super) fn apply(&self, view: &View, region: &Region, values: &mut [f32]) {
        if self.is_empty() {
            return;
        }
        let runs = view.runs(region.rows.clone()).into_iter();
        let rows = runs.flat_map(|run| run.rows.map(move |row| (run.source.tensor, row)));
        for ((tensor, row), values) in rows.zip(values.chunks_mut(region.columns.len())) {
            if let Some(RowEncoders { encoder, global_scales }) = self.0.get(&tensor) {
                let mut encoder = *encoder;
                if let BlockEncoder::Mx(encoder) = &mut encoder {
                    encoder.global_scale = global_scales[row];
                }
                encoder.fake_quantize(values, None);
            }
        }
    }
}

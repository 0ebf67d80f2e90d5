//! Fake quantization: quantizing and dequantizing a run of values in place.

use super::Backend;
use crate::block::{Encoder, TensorFactor};
use crate::element::{FloatSlice, FloatSliceMut};

impl Backend {
    /// Replaces a run of values by what they decode to.
    pub fn round(self, encoder: &Encoder, values: &mut [f32]) {
        let (format, global_scale) = (encoder.format, TensorFactor::Multiply(encoder.global_scale));
        let blocks = values.len().div_ceil(format.len);
        let (mut elements, mut scales) =
            (vec![0; blocks * format.element_bytes()], vec![0; blocks]);
        self.quantize(encoder, FloatSlice::F32(values), 0, &mut elements, &mut scales);
        self.dequantize(format, &elements, &scales, global_scale, FloatSliceMut::F32(values));
    }
}

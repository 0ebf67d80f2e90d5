//! [`Method`]: how one tensor is quantized. It is smaller than a `Quantizer`, since a plan holds
//! one per tensor.

use crate::block::{NVFP4_RANGE, ScaleRule};
use crate::tensor::{Format, Quantizer};

#[derive(Clone, Copy, Debug)]
pub(in crate::convert) struct Method {
    pub format: Format,
    /// The scale rule; `None` for the format's default, and where calibration chooses the scales.
    pub rule: Option<ScaleRule>,
    /// Whether the output has a place for NVFP4's global scale, which is 1 otherwise.
    pub has_global_scale: bool,
}

impl Method {
    pub fn quantizer(self) -> Quantizer {
        let quantizer =
            self.rule.into_iter().fold(Quantizer::new(self.format), Quantizer::scale_rule);
        if self.has_global_scale { quantizer } else { quantizer.tensor_amax(NVFP4_RANGE) }
    }
}

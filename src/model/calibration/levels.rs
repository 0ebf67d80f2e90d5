//! The values of an element type, for rounding to them without branches.

use crate::element::NumberType;

pub(super) struct Levels {
    largest: f32,
    /// Below this, the spacing stays the same.
    smallest_binade: f32,
    /// A power of two times this is so large that adding it rounds to that binade's spacing.
    shift: f32,
}

impl Levels {
    pub fn new(element: NumberType) -> Self {
        let steps = f64::from(1 << element.mantissa_bits());
        let smallest_binade = (element.value(1) * steps) as f32;
        let shift = f32::EPSILON.recip() / steps as f32;
        Self { largest: element.max() as f32, smallest_binade, shift }
    }

    #[inline(always)]
    pub fn nearest(&self, value: f32) -> f32 {
        let magnitude = value.abs().min(self.largest);
        let binade = f32::from_bits(magnitude.to_bits() & f32::INFINITY.to_bits());
        let offset = binade.max(self.smallest_binade) * self.shift;
        (magnitude + offset - offset).copysign(value)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::element::{Overflow, Rounding};
    use crate::tensor::Format;

    #[test]
    fn the_grid_rounds_as_the_codec_does() {
        for element in Format::ALL.iter().map(|format| format.element_type()) {
            for value in (0..=u16::MAX)
                .map(|bits| half::f16::from_bits(bits).to_f32())
                .filter(|v| v.is_finite())
            {
                let code = element.encode(value.into(), Rounding::TiesToEven, Overflow::Saturate);
                assert_eq!(
                    Levels::new(element).nearest(value),
                    element.value(code) as f32,
                    "{value} to {element}"
                );
            }
        }
    }
}

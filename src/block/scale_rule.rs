//! Choosing the E8M0 scale of an MX block: from its largest magnitude (amax), or by a scale search
//! for the least squared error (`ScaleRule::Mse`).

use core::fmt;
use core::str::FromStr;

use super::{MAX_BLOCK_LEN, amax, pairwise_sum};
use crate::element::{NumberType, exponent_of, power_of_two};
use crate::error::{Error, error};

/// How a block's scale is chosen.
///
/// With the block's largest magnitude written `m * 2^e`, `1 <= m < 2`, the standard's scale puts
/// `2^e` in the element type's top binade. That clips when `m` is large, so the other rules
/// double the scale for some `m`. All decode alike.
///
/// ```
/// use microscale::element::E2M1;
/// use microscale::{MxBlock, ScaleRule};
///
/// let decoded = |rule| MxBlock::<E2M1>::quantize_with(&[7.5_f32; 32], rule).dequantize()[0];
/// assert_eq!(decoded(ScaleRule::Floor), 6.0);
/// assert_eq!(decoded("even".parse()?), 8.0);
/// # Ok::<(), microscale::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ScaleRule {
    /// Never doubles: section 6.3 of version 1.0 of the standard, and ggml.
    Floor,
    /// Doubles when `m` rounds to 2 at the element's precision: Quark and compressed-tensors.
    Even,
    /// Doubles unless `m` is 1.
    Ceil,
    /// Doubles when anything would clip: ModelOpt and MLX.
    Rceil,
    /// Scale search: doubles if that lowers the squared error. For NVFP4, tries nearby scales.
    #[doc(alias = "scale_search")]
    Mse,
    /// `ocp-1.1`, from version 1.1 of the standard: as [`Even`](Self::Even), but E4M3 also doubles
    /// when `m` rounds to 1.875, where it has NaN.
    Ocp1_1,
}

impl ScaleRule {
    /// Every rule.
    pub const ALL: &'static [Self] =
        &[Self::Floor, Self::Even, Self::Ceil, Self::Rceil, Self::Mse, Self::Ocp1_1];

    fn name(self) -> &'static str {
        ["floor", "even", "ceil", "rceil", "mse", "ocp-1.1"][self as usize]
    }

    /// The `m` from which the scale doubles whatever the other elements are.
    pub(crate) fn threshold(self, element: NumberType) -> f64 {
        match self {
            Self::Floor | Self::Mse => 2.0,
            // The tie between 1.75 and 1.875 goes down.
            Self::Ocp1_1 if element == NumberType::E4M3 => 1.8125_f64.next_up(),
            Self::Even | Self::Ocp1_1 => 2.0 - element.epsilon() / 2.0,
            Self::Ceil => 1.0_f64.next_up(),
            Self::Rceil => (element.max() * power_of_two(-element.max_exponent())).next_up(),
        }
    }

    /// The scale code for a block of `element`s.
    pub(super) fn choose(self, element: NumberType, values: &[f64]) -> u8 {
        let scale = NumberType::E8M0;
        let amax = amax(values);
        if !amax.is_finite() {
            return scale.nan_code(false) as u8;
        }
        let floor = exponent_of(amax) - element.max_exponent();
        // Outside this range the doubled scale is clamped to the same code.
        let doubles = (scale.min_exponent()..scale.max_exponent()).contains(&floor)
            && match self {
                Self::Mse => gain_from_doubling(element, values, floor) > 0.0,
                _ => amax * power_of_two(-exponent_of(amax)) >= self.threshold(element),
            };
        let exponent =
            (floor + i32::from(doubles)).clamp(scale.min_exponent(), scale.max_exponent());
        (exponent + scale.bias()) as u8
    }
}

/// The MX scale search: how much the squared error falls, in units of the scale, when
/// `2^exponent` is doubled.
///
/// Each term is a difference of squares, so that errors which both scales share cancel exactly
/// instead of drowning the rest.
fn gain_from_doubling(element: NumberType, values: &[f64], exponent: i32) -> f32 {
    let round = |value: f64| element.value(element.nearest(value));
    let mut terms = [0.0; MAX_BLOCK_LEN];
    for (term, value) in terms.iter_mut().zip(values) {
        let scaled = (value.abs() * power_of_two(-exponent)) as f32;
        let fine = scaled - round(scaled.into()) as f32;
        let coarse = scaled - 2.0 * round(f64::from(scaled) / 2.0) as f32;
        *term = (fine - coarse) * (fine + coarse);
    }
    pairwise_sum(&mut terms[..values.len()])
}

impl fmt::Display for ScaleRule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for ScaleRule {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self, Error> {
        let rule = Self::ALL.iter().find(|rule| rule.name().eq_ignore_ascii_case(name));
        rule.copied().ok_or_else(|| {
            error!(
                InvalidArgument,
                "unknown scale rule `{name}`; expected floor, even, ceil, rceil, mse or ocp-1.1"
            )
        })
    }
}

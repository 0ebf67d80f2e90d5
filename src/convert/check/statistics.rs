//! Per-tensor statistics that `scan` gathers for `check`, and the findings drawn from them:
//! implausible scales, all-zero tensors and saturated elements.

use std::collections::BTreeMap;

use super::{Finding, FindingCode};
use crate::checkpoint::TensorInfo;
use crate::family::is_bias;

/// The powers of two that the largest weight of a tensor lies between, with a wide margin.
pub(super) const PLAUSIBLE: std::ops::Range<i32> = -40..20;
/// A block this many powers of two above its tensor's median one has a wrong bit in its scale,
/// unless it is below 2 to the power of [`ORDINARY`].
const OUTLYING: i32 = 14;
const ORDINARY: i32 = 8;

/// The statistics of a region, or of a tensor once its regions are merged.
#[derive(Default)]
pub(super) struct Statistics {
    /// Faults that are damage wherever they occur: the first of each kind.
    faults: Vec<(FindingCode, String)>,
    pub has_nonzero: bool,
    /// Whether any element is not zero, whatever its scale.
    pub has_codes: bool,
    /// How many blocks have their amax in each binade (power of two); empty for dense tensors.
    binades: BTreeMap<i32, u64>,
    /// The elements that have their type's largest magnitude.
    pub saturated: usize,
}

impl Statistics {
    pub fn add_fault(&mut self, code: FindingCode, message: impl FnOnce() -> String) {
        if self.faults.iter().all(|(known, _)| *known != code) {
            self.faults.push((code, message()));
        }
    }

    /// Counts a block whose largest magnitude is finite.
    pub fn add_block(&mut self, amax: f64) {
        if amax > 0.0 {
            let binade = (amax.to_bits() >> (f64::MANTISSA_DIGITS - 1)) as i32 - (f64::MAX_EXP - 1);
            *self.binades.entry(binade).or_default() += 1;
            self.has_nonzero = true;
        }
    }

    pub fn merge(&mut self, other: Self) {
        other.faults.into_iter().for_each(|(code, message)| self.add_fault(code, || message));
        for (binade, count) in other.binades {
            *self.binades.entry(binade).or_default() += count;
        }
        self.has_nonzero |= other.has_nonzero;
        self.has_codes |= other.has_codes;
        self.saturated += other.saturated;
    }

    pub fn into_findings(mut self, info: &TensorInfo) -> Vec<Finding> {
        // A fault explains whatever else is odd.
        if self.faults.is_empty() {
            self.faults.extend(self.implausible_scale().or_else(|| self.unusual_values(info)));
        }
        self.faults.into_iter().map(|(code, text)| Finding::new(code, info, text)).collect()
    }

    fn implausible_scale(&self) -> Option<(FindingCode, String)> {
        if self.has_codes && !self.has_nonzero {
            return Some((
                FindingCode::AbsurdScale,
                "has nonzero elements, but all their scales are zero".into(),
            ));
        }
        let (&top, _) = self.binades.last_key_value()?;
        let mut left = self.binades.values().sum::<u64>().div_ceil(2);
        let passes_half = |(_, count): &(&i32, &u64)| {
            left = left.saturating_sub(**count);
            left == 0
        };
        let (&median, _) = self.binades.iter().find(passes_half)?;
        let message = if top >= ORDINARY && top >= median + OUTLYING {
            format!("has a block whose scale gives values of 2^{top}, where most have 2^{median}")
        } else if !PLAUSIBLE.contains(&top) {
            format!(
                "has scales that make its largest value about 2^{top}, which is implausible for a weight"
            )
        } else {
            return None;
        };
        Some((FindingCode::AbsurdScale, message))
    }

    fn unusual_values(&self, info: &TensorInfo) -> Option<(FindingCode, String)> {
        let len: usize = info.shape().iter().product();
        if !self.has_nonzero && len > 1 && !is_bias(info.name()) {
            return Some((FindingCode::AllZero, "is all zero".into()));
        }
        let share = 100.0 * self.saturated as f64 / len as f64;
        let message =
            || format!("has its format's largest magnitude in {share:.0}% of its elements");
        (share > 50.0).then(|| (FindingCode::Saturated, message()))
    }
}

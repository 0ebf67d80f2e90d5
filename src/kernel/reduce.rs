//! The largest magnitude (amax) and the error sums of dense values. Plain loops, compiled for each
//! instruction set.

use fearless_simd::dispatch;

use super::Backend;
use crate::element::{Float, FloatSlice};

/// How two runs of values differ.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct ErrorSums {
    /// The sum of the squared reference values.
    pub signal: f64,
    /// The sum of the squared differences.
    pub noise: f64,
    pub max_error: f32,
}

impl Backend {
    /// The largest magnitude, or NaN if there is one.
    pub fn amax(self, values: FloatSlice<'_>) -> f64 {
        macro_rules! largest {
            ($values:ident, $float:ty, $bits:ty) => {{
                let bits = dispatch!(self.vector_level(), _ => {
                    let mut largest = 0;
                    for value in $values {
                        largest = (value.to_bits() & <$bits>::MAX >> 1).max(largest);
                    }
                    largest
                });
                widen(<$float>::from_bits(bits))
            }};
        }
        fn widen(value: impl Float) -> f64 {
            value.widen()
        }
        match values {
            FloatSlice::F64(values) => largest!(values, f64, u64),
            FloatSlice::F32(values) => largest!(values, f32, u32),
            FloatSlice::F16(values) => largest!(values, half::f16, u16),
            FloatSlice::Bf16(values) => largest!(values, half::bf16, u16),
        }
    }

    /// Compares runs of equal length. Lanes are fixed, so every level sums in the same order.
    pub fn deviation<T: Float>(
        self,
        reference: &[T],
        candidate: &[T],
        widen: impl Fn(T) -> f32,
    ) -> ErrorSums {
        const WIDTH: usize = 16;
        let (mut signal, mut noise, mut worst) = ([0.0_f64; WIDTH], [0.0_f64; WIDTH], [0; WIDTH]);
        let (whole, rest) = reference.as_chunks::<WIDTH>();
        let (candidate, candidate_rest) = candidate.as_chunks::<WIDTH>();
        let pad =
            |rest: &[T]| std::array::from_fn(|lane| rest.get(lane).copied().unwrap_or_default());
        let padded: [[T; WIDTH]; 2] = [pad(rest), pad(candidate_rest)];
        dispatch!(self.vector_level(), _ => {
            for (a, b) in [(whole, candidate), padded.split_at(1)] {
                for (a, b) in a.iter().zip(b) {
                    for lane in 0..WIDTH {
                        let (value, error) = (f64::from(widen(a[lane])), widen(a[lane]) - widen(b[lane]));
                        signal[lane] += value * value;
                        noise[lane] += f64::from(error) * f64::from(error);
                        worst[lane] = error.abs().to_bits().max(worst[lane]);
                    }
                }
            }
        });
        let max_error = f32::from_bits(worst.into_iter().fold(0, u32::max));
        ErrorSums { signal: signal.iter().sum(), noise: noise.iter().sum(), max_error }
    }
}

//! [`ErrorStats`]: the quantization error (SNR, RMSE, largest error) of values against a reference.

use std::iter::Sum;
use std::ops::Add;

use half::slice::HalfFloatSliceExt;
use ndarray::{ArrayRef, Dimension};
use serde::ser::{Serialize, SerializeStruct, Serializer};

use crate::element::{Float, FloatSlice, widen_bf16};
use crate::error::{Result, ensure};
use crate::kernel::{Backend, ErrorSums};

/// The error of some values against their reference. Statistics add up, to cover many tensors.
///
/// ```
/// use microscale::ErrorStats;
/// use microscale::ndarray::array;
///
/// let stats = ErrorStats::between(&array![6.0, 8.0], &array![6.0, 7.0])?;
/// assert_eq!((stats.snr_db(), stats.max_error()), (20.0, 1.0));
/// # Ok::<(), microscale::Error>(())
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct ErrorStats {
    count: u64,
    sums: ErrorSums,
}

impl ErrorStats {
    /// Compares two arrays. A NaN or an infinity that both hold in the same place is no error.
    ///
    /// # Errors
    ///
    /// If the shapes differ.
    pub fn between<D: Dimension, E: Dimension>(
        reference: &ArrayRef<f32, D>,
        candidate: &ArrayRef<f32, E>,
    ) -> Result<Self> {
        let shapes = (reference.shape(), candidate.shape());
        ensure!(
            shapes.0 == shapes.1,
            Shape,
            "cannot compare shapes {:?} and {:?}",
            shapes.0,
            shapes.1
        );
        let reference = reference.as_standard_layout();
        let candidate = candidate.as_standard_layout();
        let slices = reference.as_slice().zip(candidate.as_slice());
        Ok(slices.map(|(a, b)| Self::of_slices(a, b)).unwrap_or_default())
    }

    pub(crate) fn of_slices<T: Float>(reference: &[T], candidate: &[T]) -> Self {
        match (T::erase(reference), T::erase(candidate)) {
            (FloatSlice::F32(a), FloatSlice::F32(b)) => Self::measure(a, b, |value| value),
            (FloatSlice::Bf16(a), FloatSlice::Bf16(b)) => Self::measure(a, b, widen_bf16),
            (FloatSlice::F16(a), FloatSlice::F16(b)) => {
                Self::of_slices(&a.to_f32_vec(), &b.to_f32_vec())
            }
            _ => Self::measure(reference, candidate, |value| value.widen() as f32),
        }
    }

    fn measure<T: Float>(
        reference: &[T],
        candidate: &[T],
        widen: impl Fn(T) -> f32 + Copy,
    ) -> Self {
        let mut sums = Backend::current().deviation(reference, candidate, widen);
        if sums.noise.is_nan() {
            let shared = |a: f32, b: f32| !a.is_finite() && (a == b || a.is_nan() && b.is_nan());
            let pairs =
                reference.iter().zip(candidate).filter(|(a, b)| !shared(widen(**a), widen(**b)));
            let (a, b): (Vec<T>, Vec<T>) = pairs.unzip();
            sums = Backend::current().deviation(&a, &b, widen);
        }
        Self { count: reference.len() as u64, sums }
    }

    /// The exact state, for a later process.
    pub(crate) fn to_bits(self) -> [u64; 4] {
        let ErrorSums { signal, noise, max_error } = self.sums;
        [self.count, signal.to_bits(), noise.to_bits(), max_error.to_bits().into()]
    }

    pub(crate) fn from_bits([count, signal, noise, max_error]: [u64; 4]) -> Self {
        let [signal, noise] = [signal, noise].map(f64::from_bits);
        let max_error = f32::from_bits(max_error as u32);
        Self { count, sums: ErrorSums { signal, noise, max_error } }
    }

    /// The ratio of signal to noise in decibels: infinite without error, and about 6 per bit.
    pub fn snr_db(&self) -> f64 {
        let ErrorSums { signal, noise, .. } = self.sums;
        if noise == 0.0 { f64::INFINITY } else { 10.0 * (signal / noise).log10() }
    }

    /// The root of the mean squared error.
    pub fn rmse(&self) -> f64 {
        (self.sums.noise / self.count.max(1) as f64).sqrt()
    }

    /// The largest absolute error.
    pub fn max_error(&self) -> f64 {
        self.sums.max_error.into()
    }
}

impl Add for ErrorStats {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        let a = self.sums;
        let b = other.sums;
        // By bits, so that NaN wins.
        let max_error = f32::from_bits(a.max_error.to_bits().max(b.max_error.to_bits()));
        let sums = ErrorSums { signal: a.signal + b.signal, noise: a.noise + b.noise, max_error };
        Self { count: self.count + other.count, sums }
    }
}

impl Sum for ErrorStats {
    fn sum<I: Iterator<Item = Self>>(parts: I) -> Self {
        parts.fold(Self::default(), Add::add)
    }
}

impl Serialize for ErrorStats {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut fields = serializer.serialize_struct("ErrorStats", 3)?;
        fields.serialize_field("snr_db", &self.snr_db())?;
        fields.serialize_field("rmse", &self.rmse())?;
        fields.serialize_field("max_error", &self.max_error())?;
        fields.end()
    }
}

//! Quantizing one [`MxBlock`] from an ndarray.

use std::array;

use ndarray::ArrayRef1;

use crate::block::{BlockLen, Len, MxBlock, MxElement, ScaleRule};
use crate::element::Float;
use crate::error::{Result, ensure};

impl<E: MxElement, const N: usize> MxBlock<E, N>
where
    Len<N>: BlockLen,
{
    /// Quantizes an array or view of any stride, under [`ScaleRule::Floor`].
    ///
    /// # Errors
    ///
    /// If its length is not `N`.
    pub fn try_quantize<T: Float>(values: &ArrayRef1<T>) -> Result<Self> {
        Self::try_quantize_with(values, ScaleRule::Floor)
    }

    /// Quantizes an array or view of any stride, under `rule`.
    ///
    /// # Errors
    ///
    /// If its length is not `N`.
    pub fn try_quantize_with<T: Float>(values: &ArrayRef1<T>, rule: ScaleRule) -> Result<Self> {
        ensure!(values.len() == N, Shape, "a block takes {N} values, not {}", values.len());
        Ok(Self::quantize_with(&array::from_fn(|index| values[index]), rule))
    }
}

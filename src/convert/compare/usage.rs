//! Histograms of a tensor's element codes and scale codes, and a count of clipped values, for
//! `compare`.

use std::iter::repeat_n;
use std::ops::AddAssign;

use serde::Serialize;

use crate::block::packing;
use crate::tensor::MxTensor;

/// How often each element code and each scale code occurs, and how many values were clipped.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[non_exhaustive]
pub struct CodeUsage {
    /// The count of each element code, without padding.
    pub elements: Vec<u64>,
    /// The count of each scale code.
    pub scales: Vec<u64>,
    /// The reference values that exceed the largest element under their block's scale.
    pub clipped: u64,
}

impl CodeUsage {
    /// Counts the codes of `matrix`. `reference` has the original values, in the same shape.
    pub(in crate::convert) fn of(matrix: &MxTensor, reference: &[f32]) -> Self {
        let format = matrix.format().0;
        let row_len = matrix.row_len();
        let mut usage = Self {
            elements: vec![0; 1 << format.element.bits()],
            scales: vec![0; 256],
            clipped: 0,
        };
        let mut codes = vec![0; format.len];
        let row_blocks = row_len.div_ceil(format.len);
        let global_scales = matrix
            .factors()
            .iter()
            .cycle()
            .flat_map(|global_scale| repeat_n(*global_scale, row_blocks));
        let elements = matrix.element_bytes().chunks(format.element_bytes());
        let originals = reference.chunks(row_len).flat_map(|row| row.chunks(format.len));
        let scales = matrix.scale_bytes().iter().zip(global_scales);
        for ((packed, values), (&scale, global_scale)) in elements.zip(originals).zip(scales) {
            packing::unpack(format.element.bits(), packed, &mut codes);
            codes[..values.len()].iter().for_each(|&code| usage.elements[usize::from(code)] += 1);
            usage.scales[usize::from(scale)] += 1;
            let limit = format.element.max() as f32 * format.multiplier(scale, global_scale).abs();
            usage.clipped += values.iter().filter(|value| value.abs() > limit).count() as u64;
        }
        usage
    }
}

impl AddAssign<&Self> for CodeUsage {
    fn add_assign(&mut self, other: &Self) {
        for (counts, other) in
            [(&mut self.elements, &other.elements), (&mut self.scales, &other.scales)]
        {
            counts.resize(counts.len().max(other.len()), 0);
            counts.iter_mut().zip(other).for_each(|(sum, count)| *sum += count);
        }
        self.clipped += other.clipped;
    }
}

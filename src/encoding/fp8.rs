//! Plain FP8, the companion of MX on GPU servers: E4M3 codes under `f32` scales.

use std::fmt;
use std::ops::Range;

use crate::element::{E4M3, FloatSlice, FloatSliceMut, NumberType};
use crate::kernel::Backend;
use crate::region::{Geometry, REGION_LEN, Region, cut};
use crate::tensor::times;

/// The height or width of a tile that spans the whole matrix.
pub(crate) const WHOLE: usize = usize::MAX;
/// The height and width of a tile of [`Fp8Format::Block`].
pub(crate) const TILE_LEN: usize = 128;

/// FP8 (E4M3) weights with `f32` scales. Engines round the inputs of such a layer to FP8 too, under
/// scales that they find at run time.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Fp8Format {
    /// `fp8`: a scale for each output channel, and one for each token's inputs.
    PerChannel,
    /// `fp8-block`: a scale for each tile of 128 by 128 weights, and one for each 128 inputs.
    Block,
}

/// Rows of an FP8 matrix. Each has its own copy of its tiles' scales, so rows can be moved alone.
#[derive(Clone)]
pub(crate) struct Fp8Rows {
    pub format: Fp8Format,
    pub row_len: usize,
    pub codes: Vec<u8>,
    pub scales: Vec<f32>,
}

impl Fp8Format {
    pub(crate) const ALL: [Self; 2] = [Self::PerChannel, Self::Block];

    /// The rows and columns that share a scale.
    pub(crate) fn tile(self) -> (usize, usize) {
        match self {
            Self::PerChannel => (1, WHOLE),
            Self::Block => (TILE_LEN, TILE_LEN),
        }
    }

    /// The scale of a tile whose largest magnitude is `amax`.
    pub(crate) fn scale(self, amax: f32) -> f32 {
        match self {
            Self::PerChannel => fitted_scale(amax),
            // DeepGEMM takes no other on Blackwell, where engines would round the weights again.
            Self::Block => next_power_of_two(fitted_scale(amax)),
        }
    }

    /// Regions of whole tiles that cover a matrix.
    pub(crate) fn regions(self, geometry: Geometry) -> impl Iterator<Item = Region> + Send {
        let step = REGION_LEN.div_ceil(geometry.row_len).next_multiple_of(self.tile().0);
        cut(0..geometry.rows(), step).map(move |rows| geometry.region_of(rows))
    }

    /// Rounds rows to nearest. The first is the first of its tiles.
    pub(crate) fn encode(self, values: &[f32], row_len: usize) -> Fp8Rows {
        let (height, width) = self.tile();
        let mut scales = Vec::new();
        for band in values.chunks(height * row_len) {
            let of_tile = |columns: Range<usize>| {
                let rows = band.chunks(row_len).map(|row| amax(&row[columns.clone()]));
                self.scale(rows.fold(0.0, f32::max))
            };
            let of_band: Vec<_> = cut(0..row_len, width.min(row_len)).map(of_tile).collect();
            scales.extend(of_band.repeat(band.len() / row_len));
        }
        Fp8Rows::under(self, values, row_len, scales)
    }
}

impl Fp8Rows {
    /// Rounds rows to nearest under the given scales.
    pub fn under(format: Fp8Format, values: &[f32], row_len: usize, scales: Vec<f32>) -> Self {
        let mut rows = Self { format, row_len, codes: vec![0; values.len()], scales };
        let mut quotients = values.to_vec();
        rows.apply_scales(&mut quotients, |value, scale| value / scale);
        Backend::current().encode(NumberType::E4M3, FloatSlice::F32(&quotients), &mut rows.codes);
        rows
    }

    pub fn empty(format: Fp8Format, row_len: usize) -> Self {
        Self { format, row_len, codes: Vec::new(), scales: Vec::new() }
    }

    pub fn scales_per_row(&self) -> usize {
        self.row_len.div_ceil(self.format.tile().1)
    }

    /// Appends a row of another matrix.
    pub fn push(&mut self, other: &Self, row: usize) {
        self.codes.extend_from_slice(&other.codes[times(row..row + 1, self.row_len)]);
        self.scales.extend_from_slice(&other.scales[times(row..row + 1, other.scales_per_row())]);
    }

    pub fn decode(&self) -> Vec<f32> {
        let mut values = vec![0.0; self.codes.len()];
        Backend::current().decode(NumberType::E4M3, &self.codes, FloatSliceMut::F32(&mut values));
        self.apply_scales(&mut values, |value, scale| value * scale);
        values
    }

    /// Rows that were rounded one by one, with the same scales throughout each tile. From one power
    /// of two to another only exponents change, so nothing is lost but what underflows.
    pub fn into_tiles(self) -> Self {
        match self.format {
            Fp8Format::PerChannel => self,
            Fp8Format::Block => self.format.encode(&self.decode(), self.row_len),
        }
    }

    fn apply_scales(&self, values: &mut [f32], operation: impl Fn(f32, f32) -> f32) {
        let rows = values.chunks_mut(self.row_len);
        let runs = rows.flat_map(|row| row.chunks_mut(self.format.tile().1));
        Backend::current().vectorized(
            #[inline(always)]
            || {
                for (run, &scale) in runs.zip(&self.scales) {
                    run.iter_mut().for_each(|value| *value = operation(*value, scale));
                }
            },
        );
    }
}

impl fmt::Display for Fp8Format {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::PerChannel => "fp8",
            Self::Block => "fp8-block",
        })
    }
}

pub(crate) fn amax(values: &[f32]) -> f32 {
    Backend::current().amax(FloatSlice::F32(values)) as f32
}

/// The scale under which `amax` has the largest code.
pub(crate) fn fitted_scale(amax: f32) -> f32 {
    (amax / E4M3::MAX.to_f32()).max(f32::MIN_POSITIVE)
}

pub(crate) fn next_power_of_two(scale: f32) -> f32 {
    let exponent = f32::INFINITY.to_bits();
    f32::from_bits((scale.to_bits() + (f32::MIN_POSITIVE.to_bits() - 1)) & exponent)
}

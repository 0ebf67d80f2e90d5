//! The scalar reference for quantizing and dequantizing MX and NVFP4 blocks. The SIMD kernels match
//! it bit for bit, and fall back on it for special values.

use super::{ScaleRule, TensorFactor, amax, nvfp4, packing};
use crate::element::{Float, NumberType, Overflow, Rounding};

pub(crate) const MAX_BLOCK_LEN: usize = 128;

/// A block's element type, scale type and length.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct BlockFormat {
    pub element: NumberType,
    /// `E8M0` for the MX formats, `E4M3` or `E5M3` for NVFP4.
    pub scale: NumberType,
    pub len: usize,
}

impl BlockFormat {
    pub const NVFP4: Self = Self { element: NumberType::E2M1, scale: NumberType::E4M3, len: 16 };

    pub const NVFP4_E5M3: Self = Self { scale: NumberType::E5M3, ..Self::NVFP4 };

    pub const fn mx(element: NumberType, len: usize) -> Self {
        Self { element, scale: NumberType::E8M0, len }
    }

    pub const fn is_mx(&self) -> bool {
        self.scale.mantissa_bits() == 0
    }

    pub fn has_global_scale(&self) -> bool {
        *self == Self::NVFP4
    }

    /// The size of one block's packed elements.
    pub const fn element_bytes(&self) -> usize {
        self.len * self.element.bits() as usize / 8
    }

    /// What the elements under this scale code are multiplied by.
    #[inline]
    pub fn multiplier(&self, scale: u8, global_scale: TensorFactor) -> f32 {
        global_scale.apply(self.scale.value(scale.into()) as f32)
    }

    /// The value of one element.
    #[inline]
    pub fn value(&self, code: u8, multiplier: f32) -> f64 {
        let exact = self.element.value(code.into()) * f64::from(multiplier);
        if exact.is_nan() {
            // The sign and payload of a computed NaN vary between processors.
            f64::NAN
        } else if self.is_mx() {
            exact
        } else {
            f64::from(exact as f32)
        }
    }

    /// Decodes a run of blocks, of which the last may be short in `values`.
    pub fn dequantize<T: Float>(
        &self,
        elements: &[u8],
        scales: &[u8],
        global_scale: TensorFactor,
        values: &mut [T],
    ) {
        let mut codes = [0; MAX_BLOCK_LEN];
        let blocks = elements.chunks_exact(self.element_bytes()).zip(scales);
        for ((packed, &scale), values) in blocks.zip(values.chunks_mut(self.len)) {
            let multiplier = self.multiplier(scale, global_scale);
            packing::unpack(self.element.bits(), packed, &mut codes[..self.len]);
            for (value, &code) in values.iter_mut().zip(&codes) {
                *value = T::narrow(self.value(code, multiplier));
            }
        }
    }
}

/// Every choice that quantizing a block depends on.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Encoder {
    pub format: BlockFormat,
    /// `None` is the format's own rule.
    pub rule: Option<ScaleRule>,
    pub rounding: Rounding,
    pub overflow: Overflow,
    /// NVFP4's global scale, as a multiplier; else 1.
    pub global_scale: f32,
}

impl Encoder {
    pub const fn new(format: BlockFormat, rule: Option<ScaleRule>) -> Self {
        let rounding = Rounding::TiesToEven;
        let overflow = Overflow::Saturate;
        Self { format, rule, rounding, overflow, global_scale: 1.0 }
    }

    /// The scale code for one whole block.
    pub fn choose_scale(&self, values: &[f64]) -> u8 {
        if self.format.is_mx() {
            self.rule.unwrap_or(ScaleRule::Floor).choose(self.format.element, values)
        } else {
            nvfp4::choose(self, values)
        }
    }

    /// What the elements under this scale code are multiplied by.
    pub fn multiplier(&self, scale: u8) -> f32 {
        self.format.multiplier(scale, TensorFactor::Multiply(self.global_scale))
    }

    /// The code of the element at `position`, under a scale that is already chosen.
    #[inline]
    pub fn encode_under(&self, multiplier: f32, value: f64, position: u64) -> u8 {
        if multiplier.is_nan() {
            return 0;
        }
        let scaled = match self.format.is_mx() {
            true => value / f64::from(multiplier),
            false => f64::from(value as f32 / multiplier),
        };
        // A quotient that underflowed must still round away from zero when it is told to.
        let underflowed = scaled == 0.0 && value != 0.0;
        let scaled = if underflowed { f64::MIN_POSITIVE.copysign(value) } else { scaled };
        self.format.element.encode(scaled, self.rounding.at(position), self.overflow) as u8
    }

    /// Encodes a run of blocks that starts at `position`. A short last block is zero-padded.
    pub fn quantize<T: Float>(
        &self,
        values: &[T],
        position: u64,
        elements: &mut [u8],
        scales: &mut [u8],
    ) {
        self.encode_blocks(values, position, elements, scales, |block, scale| {
            *scale = self.choose_scale(block);
            self.multiplier(*scale)
        });
    }

    /// Encodes a run of blocks under the given `scales`. A block that is not finite gets a NaN one.
    pub fn quantize_under<T: Float>(
        &self,
        global_scale: TensorFactor,
        values: &[T],
        position: u64,
        elements: &mut [u8],
        scales: &mut [u8],
    ) {
        self.encode_blocks(values, position, elements, scales, |block, scale| {
            if !amax(block).is_finite() {
                *scale = self.format.scale.nan_code(false) as u8;
            }
            let multiplier = self.format.multiplier(*scale, global_scale);
            // Under zero, as under NaN, no code is nearer than another.
            if multiplier == 0.0 { f32::NAN } else { multiplier }
        });
    }

    /// `settle` leaves a block's scale code in its place, and returns the multiplier.
    fn encode_blocks<T: Float>(
        &self,
        values: &[T],
        mut position: u64,
        elements: &mut [u8],
        scales: &mut [u8],
        settle: impl Fn(&[f64], &mut u8) -> f32,
    ) {
        let len = self.format.len;
        let mut wide = [0.0; MAX_BLOCK_LEN];
        let mut codes = [0; MAX_BLOCK_LEN];
        let wide = &mut wide[..len];
        let codes = &mut codes[..len];
        let blocks = elements.chunks_exact_mut(self.format.element_bytes()).zip(scales);
        for ((packed, scale), values) in blocks.zip(values.chunks(len)) {
            wide.iter_mut().zip(values).for_each(|(wide, value)| *wide = value.widen());
            wide[values.len()..].fill(0.0);
            let multiplier = settle(wide, scale);
            for (code, &value) in codes.iter_mut().zip(&*wide) {
                *code = self.encode_under(multiplier, value, position);
                position = position.wrapping_add(1);
            }
            packing::pack(self.format.element.bits(), codes, packed);
        }
    }
}

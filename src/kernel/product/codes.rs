//! Unpacking quantized weights in registers, to the integers or floats that the product kernel
//! multiplies.
//!
//! A *word* is a vector with four bytes of each row. It holds eight 4-bit codes, or four wider
//! ones. Eight codes in a row are an *octet*.

use std::marker::PhantomData;

use fearless_simd::prelude::*;
use fearless_simd::{f32x16, i8x64, u8x16, u8x64, u32x16};

use super::SPAN_LEN;
use super::panel::LINE;
use crate::element::{Element, NumberType, power_of_two};
use crate::kernel::decode::CodeDecoder;
use crate::kernel::intrinsics::{byte_on_top, has_byte_permute, look_up_words, pick_bytes};
use crate::kernel::pack::table;

/// Where in its row an unpacked byte belongs. An octet comes out of its nibbles as its even codes
/// and then its odd ones, and all but the 8-bit floats follow that order.
#[inline(always)]
pub(super) const fn place_of(byte: usize) -> usize {
    byte / 8 * 8 + byte % 4 * 2 + byte % 8 / 4
}

/// The inverse of [`place_of`].
#[inline(always)]
pub(super) const fn byte_at(place: usize) -> usize {
    place / 8 * 8 + place % 2 * 4 + place % 8 / 2
}

/// Whether every value is so few times the smallest that their number fits a byte.
pub(super) const fn is_integer(element: NumberType) -> bool {
    element.max() / element.value(1) < 128.0
}

/// What the results of [`Unpacker::floats`] must be multiplied by.
pub(super) const fn float_unit(element: NumberType) -> f32 {
    match is_integer(element) {
        true => element.value(1) as f32 / (1 << 24) as f32,
        false => power_of_two(NumberType::F16.bias() - element.bias()) as f32,
    }
}

pub(super) struct Unpacker<S: Simd, E> {
    pub simd: S,
    element: PhantomData<E>,
}

impl<S: Simd, E: Element> Unpacker<S, E> {
    const BITS: u32 = E::TYPE.bits();
    const OCTET_WORDS: usize = if Self::BITS == 4 { 1 } else { 2 };
    pub const SPAN_WORDS: usize = SPAN_LEN / 8 * Self::OCTET_WORDS;
    pub const SPAN_BYTES: usize = SPAN_LEN / 8 * Self::BITS as usize;
    pub const SPANS_IN_A_LINE: usize = LINE / 4 / Self::SPAN_WORDS;

    /// The smallest value above zero, of which every value is a multiple.
    pub const STEP: f64 = E::TYPE.value(1);
    const IS_INTEGER: bool = is_integer(E::TYPE);
    /// What makes the steps unsigned, as dot instructions want them.
    pub const OFFSET: u32 = match Self::IS_INTEGER {
        true => ((E::TYPE.max() / Self::STEP) as u32).next_power_of_two(),
        false => 0,
    };

    /// The type of the unpacked bytes, if they are floats.
    const UNPACKED: NumberType = if Self::BITS == 6 { NumberType::E5M2 } else { E::TYPE };

    #[inline(always)]
    pub fn new(simd: S) -> Self {
        Self { simd, element: PhantomData }
    }

    /// The codes at the start of a line, as the bytes of its words.
    #[inline(always)]
    pub fn unpack(&self, line: &[u8; LINE]) -> u8x64<S> {
        let simd = self.simd;
        match Self::BITS {
            6 if Self::IS_INTEGER => unpack_six_bits(simd, line),
            6 => {
                // With its sign moved up it is an E5M2, the cheapest to decode.
                let codes: u32x16<S> = unpack_six_bits(simd, line).bitcast();
                ((codes & 0x1F1F_1F1F) | ((codes << 2) & 0x8080_8080)).bitcast()
            }
            8 if Self::IS_INTEGER => {
                let places = std::array::from_fn(|byte| place_of(byte) as u8);
                u8x64::load_array_ref(simd, line).swizzle_dyn_within_blocks(table(simd, places))
            }
            _ => u8x64::load_array_ref(simd, line),
        }
    }

    /// The steps of an octet of a span, plus `OFFSET`.
    #[inline(always)]
    pub fn integers<const OFFSET: bool>(&self, span: &[u32x16<S>], octet: usize) -> [u8x64<S>; 2] {
        let words = &span[octet * Self::OCTET_WORDS..];
        let codes = if Self::BITS == 4 { [words[0], words[0] >> 4] } else { [words[0], words[1]] };
        [self.steps::<OFFSET>(codes[0].bitcast()), self.steps::<OFFSET>(codes[1].bitcast())]
    }

    #[inline(always)]
    fn steps<const OFFSET: bool>(&self, codes: u8x64<S>) -> u8x64<S> {
        let simd = self.simd;
        let offset = if OFFSET { Self::OFFSET as u8 } else { 0 };
        let steps = const { &steps_of(E::TYPE) };
        if Self::BITS == 8 {
            return codes ^ offset;
        }
        if has_byte_permute(simd) {
            return (u8x64::load_array_ref(simd, steps) + offset).swizzle_dyn(codes);
        }
        if Self::BITS == 4 {
            let steps = table(simd, steps.as_chunks().0[0]) + offset;
            return steps.swizzle_dyn_within_blocks(codes & 0xF);
        }
        // The first 16 magnitudes of E2M3 are their own numbers of steps.
        let excess = table(simd, std::array::from_fn(|i| steps[16 + i] - (16 + i) as u8));
        let low = codes & 0x1F;
        let magnitudes = low + excess.swizzle_dyn_within_blocks(low.saturating_sub(16));
        let negative: u8x64<S> = codes
            .bitcast::<i8x64<S>>()
            .simd_gt(0x1F)
            .select(u8x64::splat(simd, 0xFF), u8x64::splat(simd, 0));
        (magnitudes ^ negative) - negative + offset
    }

    /// An octet of a span, in order.
    #[inline(always)]
    pub fn floats(&self, span: &[u32x16<S>], octet: usize) -> [f32x16<S>; 8] {
        let simd = self.simd;
        let mut values = [f32x16::splat(simd, 0.0); 8];
        if !Self::IS_INTEGER {
            let bytes = CodeDecoder::new(simd, Self::UNPACKED)
                .decode_words(span[2 * octet], span[2 * octet + 1]);
            for byte in 0..8 {
                values[if Self::BITS == 8 { byte } else { place_of(byte) }] = bytes[byte];
            }
            return values;
        }
        if Self::BITS == 4 && has_byte_permute(simd) {
            let all = f32x16::from_fn(simd, |code| {
                (i32::from(const { &steps_of(E::TYPE) }[code] as i8) << 24) as f32
            });
            for (nibble, value) in values.iter_mut().enumerate() {
                *value = look_up_words(simd, all, span[octet] >> (4 * nibble as u32));
            }
            return values;
        }
        let steps = self.integers::<false>(span, octet);
        for byte in 0..8 {
            let on_top = byte_on_top(steps[byte / 4], byte as u32 % 4);
            values[place_of(byte)] = on_top.cast_signed().to_float();
        }
        values
    }
}

/// The signed number of steps for the low bits of each index.
const fn steps_of(element: NumberType) -> [u8; 64] {
    let mut steps = [0; 64];
    let mut index = 0;
    while index < steps.len() {
        let value = element.value(index as u32 % (1 << element.bits()));
        steps[index] = (value / element.value(1)) as i8 as u8;
        index += 1;
    }
    steps
}

/// The 64 codes of 48 bytes. Where there is a byte permute, other bits stay above them.
#[inline(always)]
fn unpack_six_bits<S: Simd>(simd: S, line: &[u8; LINE]) -> u8x64<S> {
    if let Some(codes) = pick_bytes(simd, line, |byte| 6 * place_of(byte)) {
        return codes;
    }
    let part = |index: usize| u8x16::from_slice(simd, &line[12 * index..][..16]);
    let bytes = part(0).combine(part(1)).combine(part(2).combine(part(3)));
    let first_bit = |byte: usize| 6 * place_of(byte);
    let codes = |parity: usize| {
        let places =
            std::array::from_fn(|byte| (first_bit(byte / 2 * 2 + parity) / 8 + byte % 2) as u8);
        bytes.swizzle_dyn_within_blocks(table(simd, places)).bitcast::<u32x16<S>>()
    };
    // The codes of a word are all even or all odd, so they shift alike.
    let shifts =
        |parity: usize| u32x16::from_fn(simd, |word| (first_bit(4 * word + parity) % 8) as u32);
    let low = codes(0) >> shifts(0);
    let high = codes(1) << (u32x16::splat(simd, 8) - shifts(1));
    ((low & 0x003F_003F) | (high & 0x3F00_3F00)).bitcast()
}

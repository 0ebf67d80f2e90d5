//! The bits of ggml's blocks. One table describes them all, for packing and for decoding.
//!
//! A block has one `f16` scale `d`, and in some types a second, `dmin`. In K-quants and IQ4_XS it is
//! a *super-block* of groups, each with a small integer to multiply `d` by, and perhaps one for
//! `dmin`. A weight is `step * level - min`, where its code stands for the level.

use fearless_simd::prelude::*;
use fearless_simd::{dispatch, f32x16};
use half::f16;

use crate::kernel::Backend;

/// The longest block, which every block length divides.
pub(crate) const SUPER_BLOCK_LEN: usize = 256;
const MAX_GROUPS: usize = 16;
/// Adding this rounds to a whole number, and leaves that in the low bits.
const SHIFT: f32 = 1.5 / f32::EPSILON;

/// The layout and the grid of one of ggml's block types.
pub(crate) struct BlockType {
    /// The type's number in a GGUF.
    pub(super) id: u32,
    pub block_len: usize,
    pub(super) block_bytes: usize,
    /// The number of weights under one [`Scale`].
    pub group_len: usize,
    pub levels: Levels,
    pub(super) codes: &'static [Field],
    /// The byte offset of `d`.
    pub(super) d: usize,
    /// The byte offset of `dmin`, and its sign: K-quants subtract it, and the older types add it.
    pub(super) dmin: Option<(usize, f32)>,
    /// The lowest and the highest integer that a group multiplies `d` or `dmin` by.
    pub(super) multiples: (i32, i32),
    /// The bits of those integers' codes: of all groups for `d`, and then for `dmin`.
    pub(super) multiple_fields: &'static [Field],
}

/// The values that codes stand for, in rising order.
#[derive(Clone, Copy)]
pub(crate) enum Levels {
    Integers(i32, i32),
    /// IQ4's sixteen, which lie closer together near zero.
    NonLinear,
}

const NON_LINEAR: [f32; 16] = [
    -127.0, -104.0, -83.0, -65.0, -49.0, -35.0, -22.0, -10.0, 1.0, 13.0, 25.0, 38.0, 53.0, 69.0,
    89.0, 113.0,
];

/// What a group's levels are multiplied by, and what is then subtracted. For a block, `d` and `dmin`.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Scale {
    pub step: f32,
    pub min: f32,
}

/// The scales of a run of blocks, and those of their groups.
#[derive(Default)]
pub(crate) struct Scales {
    pub blocks: Vec<Scale>,
    pub groups: Vec<Scale>,
}

/// Some bits of each of a run of numbers. `stride` consecutive numbers go to consecutive bytes, and
/// the next as many to the bits above, until those bytes are full.
#[derive(Clone, Copy)]
pub(super) struct Field {
    offset: usize,
    bits: u32,
    stride: usize,
    /// The lowest of the number's bits that the field holds.
    from_bit: u32,
    /// The lowest of the first byte's bits that it takes.
    to_bit: u32,
    /// The first number and the count of them, if the field does not cover all.
    numbers: Option<(usize, usize)>,
}

pub(super) const fn field(offset: usize, bits: u32, stride: usize) -> Field {
    Field { offset, bits, stride, from_bit: 0, to_bit: 0, numbers: None }
}

impl Field {
    pub const fn above(self, from_bit: u32) -> Self {
        Self { from_bit, ..self }
    }

    /// The field for only `stride` numbers from `first` on, at `to_bit` of their bytes.
    pub const fn only(self, first: usize, to_bit: u32) -> Self {
        Self { numbers: Some((first, self.stride)), to_bit, ..self }
    }

    /// For each `stride` of `len` numbers: the first number, its byte, and its lowest bit there.
    #[inline(always)]
    fn places(self, len: usize) -> impl Iterator<Item = (usize, usize, u32)> {
        let (first, count) = self.numbers.unwrap_or((0, len));
        (first..first + count).step_by(self.stride).zip(0..).map(move |(number, run)| {
            let bit = self.to_bit + run * self.bits;
            (number, self.offset + bit as usize / 8 * self.stride, bit % 8)
        })
    }

    fn mask(self) -> u8 {
        u8::MAX >> (8 - self.bits)
    }

    #[inline(always)]
    fn read(self, block: &[u8], numbers: &mut [u8]) {
        let mask = self.mask();
        for (first, byte, bit) in self.places(numbers.len()) {
            for (number, byte) in numbers[first..][..self.stride].iter_mut().zip(&block[byte..]) {
                *number |= (byte >> bit & mask) << self.from_bit;
            }
        }
    }

    #[inline(always)]
    fn write(self, numbers: &[u8], block: &mut [u8]) {
        let mask = self.mask();
        for (first, byte, bit) in self.places(numbers.len()) {
            for (number, byte) in numbers[first..][..self.stride].iter().zip(&mut block[byte..]) {
                *byte |= (number >> self.from_bit & mask) << bit;
            }
        }
    }
}

impl Levels {
    /// The lowest and the highest level.
    pub fn ends(self) -> (f32, f32) {
        match self {
            Self::Integers(lowest, highest) => (lowest as f32, highest as f32),
            Self::NonLinear => (NON_LINEAR[0], NON_LINEAR[15]),
        }
    }

    /// The level of code 0. Levels that fill a byte are in two's complement instead.
    fn origin(self) -> i32 {
        match self {
            Self::Integers(lowest, _) if lowest > -127 => lowest,
            _ => 0,
        }
    }

    /// The nearest level.
    #[inline(always)]
    pub fn nearest(self, value: f32) -> f32 {
        let (lowest, highest) = self.ends();
        match self {
            Self::Integers(..) => value.max(lowest).min(highest) + SHIFT - SHIFT,
            Self::NonLinear => NON_LINEAR[(1..16).filter(|&code| value > border(code)).count()],
        }
    }

    /// [`nearest`](Self::nearest) in each lane.
    #[inline(always)]
    pub fn round<S: Simd>(self, values: f32x16<S>) -> f32x16<S> {
        let (lowest, highest) = self.ends();
        match self {
            Self::Integers(..) => values.max(lowest).min(highest) + SHIFT - SHIFT,
            Self::NonLinear => look_up(values, |code| NON_LINEAR[code]),
        }
    }

    /// The codes of the nearest levels.
    #[inline(always)]
    fn encode<S: Simd>(self, values: f32x16<S>) -> [u8; 16] {
        let codes = match self {
            Self::Integers(..) => self.round(values) - self.origin() as f32,
            Self::NonLinear => look_up(values, |code| code as f32),
        };
        (*(codes + SHIFT)).map(|code| code.to_bits() as u8)
    }

    #[inline(always)]
    fn integer(self, code: u8) -> f32 {
        (i32::from(code as i8) + self.origin()) as f32
    }

    #[inline(always)]
    fn decode(self, codes: &[u8], Scale { step, min }: Scale, values: &mut [f32]) {
        let each = values.iter_mut().zip(codes);
        match self {
            Self::Integers(..) => {
                each.for_each(|(value, &code)| *value = step * self.integer(code) - min);
            }
            Self::NonLinear => {
                each.for_each(|(value, &code)| *value = step * NON_LINEAR[usize::from(code & 15)]);
            }
        }
    }
}

/// The value above which a non-linear code is nearer than the one before it.
#[inline(always)]
fn border(code: usize) -> f32 {
    (NON_LINEAR[code - 1] + NON_LINEAR[code]) / 2.0
}

/// The `entry` of the nearest non-linear code in each lane.
#[inline(always)]
fn look_up<S: Simd>(values: f32x16<S>, entry: impl Fn(usize) -> f32) -> f32x16<S> {
    let mut found = f32x16::splat(values.simd, entry(0));
    for code in 1..16 {
        found = values.simd_gt(border(code)).select(f32x16::splat(values.simd, entry(code)), found);
    }
    found
}

/// One over a step, or zero where that would overflow: no `f16` is so small.
#[inline(always)]
fn reciprocal(step: f32) -> f32 {
    if step.abs() > 1e-30 { step.recip() } else { 0.0 }
}

/// Rounds to an `f16`, without a negative zero.
#[inline(always)]
fn to_half(value: f32) -> f32 {
    f16::from_f32_const(value).to_f32_const() + 0.0
}

impl BlockType {
    pub fn groups(&self) -> usize {
        self.block_len / self.group_len
    }

    pub fn has_min(&self) -> bool {
        self.dmin.is_some()
    }

    /// The bytes that whole blocks of `len` weights take.
    pub fn bytes(&self, len: usize) -> usize {
        len / self.block_len * self.block_bytes
    }

    /// The `d` and `dmin` whose widest multiples are a block's `largest` step and minimum.
    #[inline(always)]
    pub fn block_scale(&self, largest: Scale) -> Scale {
        let (lowest, highest) = self.multiples;
        let widest = if -lowest > highest { lowest } else { highest } as f32;
        Scale { step: to_half(largest.step / widest), min: to_half(largest.min / widest) }
    }

    /// The scale nearest to `wanted` that a group can have in a block with this scale.
    #[inline(always)]
    pub fn snap(&self, block: Scale, wanted: Scale) -> Scale {
        if self.multiple_fields.is_empty() {
            return Scale { step: to_half(wanted.step), min: to_half(wanted.min) };
        }
        let [step, min] = self.multiples_of(block, wanted);
        Scale { step: step * block.step, min: min * block.min }
    }

    /// The multiples of a block's `d` and `dmin` that come nearest to a group's scale.
    #[inline(always)]
    fn multiples_of(&self, block: Scale, group: Scale) -> [f32; 2] {
        [group.step * reciprocal(block.step), group.min * reciprocal(block.min)]
            .map(|ratio| self.multiples().nearest(ratio))
    }

    pub(super) fn multiples(&self) -> Levels {
        Levels::Integers(self.multiples.0, self.multiples.1)
    }

    /// Packs whole blocks, with each value rounded to the nearest under its group's scale. That must
    /// be one that [`snap`](Self::snap) gives.
    pub fn pack(&self, values: &[f32], scales: &Scales) -> Vec<u8> {
        let mut bytes = vec![0; self.bytes(values.len())];
        let blocks = bytes.chunks_mut(self.block_bytes).zip(values.chunks(self.block_len));
        let scales = scales.blocks.iter().zip(scales.groups.chunks(self.groups()));
        dispatch!(Backend::current().vector_level(), simd => {
            for ((block, values), (&scale, groups)) in blocks.zip(scales) {
                self.pack_scales(scale, groups, block);
                self.pack_codes(simd, values, groups, block);
            }
        });
        bytes
    }

    #[inline(always)]
    fn pack_scales(&self, scale: Scale, groups: &[Scale], block: &mut [u8]) {
        let scale = if self.multiple_fields.is_empty() { groups[0] } else { scale };
        let dmin = self.dmin.map(|(offset, sign)| (offset, sign * scale.min));
        for (offset, value) in [(self.d, scale.step)].into_iter().chain(dmin) {
            block[offset..][..2].copy_from_slice(&f16::from_f32_const(value).to_le_bytes());
        }
        let mut multiples = [0; 2 * MAX_GROUPS];
        let origin = self.multiples().origin();
        for (index, &group) in groups.iter().enumerate() {
            [multiples[index], multiples[groups.len() + index]] =
                self.multiples_of(scale, group).map(|multiple| (multiple as i32 - origin) as u8);
        }
        for field in self.multiple_fields {
            field.write(&multiples[..self.multiple_count()], block);
        }
    }

    #[inline(always)]
    fn pack_codes<S: Simd>(&self, simd: S, values: &[f32], groups: &[Scale], block: &mut [u8]) {
        let mut codes = [0; SUPER_BLOCK_LEN];
        let each = codes.chunks_mut(self.group_len).zip(values.chunks(self.group_len));
        for ((codes, values), &Scale { step, min }) in each.zip(groups) {
            let reciprocal = reciprocal(step);
            for (codes, values) in codes.as_chunks_mut().0.iter_mut().zip(values.chunks(16)) {
                *codes = self.levels.encode((f32x16::from_slice(simd, values) + min) * reciprocal);
            }
        }
        for field in self.codes {
            field.write(&codes[..self.block_len], block);
        }
    }

    fn multiple_count(&self) -> usize {
        self.groups() * if self.has_min() { 2 } else { 1 }
    }

    /// Decodes whole blocks to the bits that ggml gives.
    pub fn decode(&self, bytes: &[u8], values: &mut [f32]) {
        let blocks = bytes.chunks(self.block_bytes).zip(values.chunks_mut(self.block_len));
        Backend::current().vectorized(
            #[inline(always)]
            || {
                for (block, values) in blocks {
                    self.decode_block(block, values);
                }
            },
        );
    }

    #[inline(always)]
    fn decode_block(&self, block: &[u8], values: &mut [f32]) {
        let half = |at: usize| f16::from_le_bytes([block[at], block[at + 1]]).to_f32_const();
        let d = half(self.d);
        let dmin = self.dmin.map_or(0.0, |(offset, sign)| sign * half(offset));
        let mut multiples = [0; 2 * MAX_GROUPS];
        for field in self.multiple_fields {
            field.read(block, &mut multiples[..self.multiple_count()]);
        }
        let mut codes = [0; SUPER_BLOCK_LEN];
        for field in self.codes {
            field.read(block, &mut codes[..self.block_len]);
        }
        let multiple = |index: usize| self.multiples().integer(multiples[index]);
        let groups = codes.chunks(self.group_len).zip(values.chunks_mut(self.group_len));
        for (index, (codes, values)) in groups.enumerate() {
            let min = if self.has_min() { dmin * multiple(self.groups() + index) } else { 0.0 };
            self.levels.decode(codes, Scale { step: d * multiple(index), min }, values);
        }
    }
}

//! ggml's block types, as `ggml-common.h` lays them out.

use super::blocks::Levels::{Integers, NonLinear};
use super::blocks::{BlockType, Field, field};

pub(super) const Q4_0: BlockType = BlockType {
    id: 2,
    block_len: 32,
    block_bytes: 18,
    group_len: 32,
    levels: Integers(-8, 7),
    codes: &[field(2, 4, 16)],
    d: 0,
    dmin: None,
    multiples: (1, 1),
    multiple_fields: &[],
};
pub(super) const Q4_1: BlockType = BlockType {
    id: 3,
    block_bytes: 20,
    levels: Integers(0, 15),
    codes: &[field(4, 4, 16)],
    dmin: Some((2, -1.0)),
    ..Q4_0
};
pub(super) const Q5_0: BlockType = BlockType {
    id: 6,
    block_bytes: 22,
    levels: Integers(-16, 15),
    codes: &[field(6, 4, 16), field(2, 1, 1).above(4)],
    ..Q4_0
};
pub(super) const Q5_1: BlockType = BlockType {
    id: 7,
    block_bytes: 24,
    levels: Integers(0, 31),
    codes: &[field(8, 4, 16), field(4, 1, 1).above(4)],
    ..Q4_1
};
pub(super) const Q8_0: BlockType = BlockType {
    id: 8,
    block_bytes: 34,
    levels: Integers(-127, 127),
    codes: &[field(2, 8, 32)],
    ..Q4_0
};
pub(super) const IQ4_NL: BlockType = BlockType { id: 20, levels: NonLinear, ..Q4_0 };

pub(super) const IQ4_XS: BlockType = BlockType {
    id: 23,
    block_len: 256,
    block_bytes: 136,
    codes: &[field(8, 4, 16)],
    multiples: (-32, 31),
    multiple_fields: &[field(4, 4, 1), field(2, 2, 1).above(4)],
    ..IQ4_NL
};
pub(super) const Q2_K: BlockType = BlockType {
    id: 10,
    block_len: 256,
    block_bytes: 84,
    group_len: 16,
    levels: Integers(0, 3),
    codes: &[field(16, 2, 32)],
    d: 80,
    dmin: Some((82, 1.0)),
    multiples: (0, 15),
    multiple_fields: &[field(0, 4, 16)],
};
pub(super) const Q3_K: BlockType = BlockType {
    id: 11,
    block_bytes: 110,
    levels: Integers(-4, 3),
    codes: &[field(32, 2, 32), field(0, 1, 32).above(2)],
    d: 108,
    dmin: None,
    multiples: (-32, 31),
    multiple_fields: &[field(96, 4, 8), field(104, 2, 4).above(4)],
    ..Q2_K
};
pub(super) const Q4_K: BlockType = BlockType {
    id: 12,
    block_len: 256,
    block_bytes: 144,
    group_len: 32,
    levels: Integers(0, 15),
    codes: &[field(16, 4, 32)],
    d: 0,
    dmin: Some((2, 1.0)),
    multiples: (0, 63),
    multiple_fields: SIX_BIT_PAIRS,
};
pub(super) const Q5_K: BlockType = BlockType {
    id: 13,
    block_bytes: 176,
    levels: Integers(0, 31),
    codes: &[field(48, 4, 32), field(16, 1, 32).above(4)],
    ..Q4_K
};
pub(super) const Q6_K: BlockType = BlockType {
    id: 14,
    block_bytes: 210,
    levels: Integers(-32, 31),
    codes: &[field(0, 4, 64), field(128, 2, 32).above(4)],
    d: 208,
    multiples: (-128, 127),
    multiple_fields: &[field(192, 8, 16)],
    ..Q3_K
};

/// Eight scales and eight minima in twelve bytes. The first four of each have a byte, and lend its
/// top bits to the other four.
const SIX_BIT_PAIRS: &[Field] = &[
    field(4, 6, 4).only(0, 0),
    field(12, 4, 4).only(4, 0),
    field(4, 2, 4).only(4, 6).above(4),
    field(8, 6, 4).only(8, 0),
    field(12, 4, 4).only(12, 4),
    field(8, 2, 4).only(12, 6).above(4),
];

//! SIMD bit packing and unpacking of a tile's 4-, 6- or 8-bit codes.

use fearless_simd::prelude::*;
use fearless_simd::{i16x32, u8x16, u8x64, u16x32, u32x16};

use super::TILE;
use super::intrinsics::pair_products;
use crate::element::{NumberType, Sign};

/// The codes of a tile.
pub(super) type Codes<S> = [u8x64<S>; TILE / 64];

/// In each 16 bytes: where four 24-bit triplets lie when each has a 32-bit lane, and the reverse.
const DROP_FOURTH_BYTES: [u8; 16] = [0, 1, 2, 4, 5, 6, 8, 9, 10, 12, 13, 14, 0, 0, 0, 0];
const ADD_FOURTH_BYTES: [u8; 16] = [0, 1, 2, 0, 3, 4, 5, 0, 6, 7, 8, 0, 9, 10, 11, 0];

/// A 16-byte table in every 128-bit part of a vector.
#[inline(always)]
pub(super) fn table<S: Simd>(simd: S, bytes: [u8; 16]) -> u8x64<S> {
    u8x64::block_splat(u8x16::load_array(simd, bytes))
}

/// Sign-and-magnitude bytes to two's complement, or back. The code `0x80` becomes 0.
#[inline(always)]
pub(super) fn swap_sign_convention<S: Simd>(simd: S, codes: u8x64<S>) -> u8x64<S> {
    codes.simd_ge(0x80).select(u8x64::splat(simd, 0x80) - codes, codes)
}

/// Packs sign-and-magnitude codes.
#[inline(always)]
pub(super) fn pack<S: Simd>(simd: S, element: NumberType, codes: &Codes<S>, packed: &mut [u8]) {
    match element.bits() {
        4 => {
            for (codes, bytes) in codes.as_chunks::<2>().0.iter().zip(packed.as_chunks_mut().0) {
                let pairs = [join_pairs(simd, codes[0], 4), join_pairs(simd, codes[1], 4)];
                pairs[0]
                    .cast_unsigned()
                    .relaxed_narrow(pairs[1].cast_unsigned())
                    .store_array(bytes);
            }
        }
        6 => {
            for (codes, bytes) in codes.iter().zip(packed.as_chunks_mut::<48>().0) {
                let places: i16x32<S> = u32x16::splat(simd, 1 | 1 << (16 + 12)).bitcast();
                let triplets = join_pairs(simd, *codes, 6)
                    .pairwise_dot_product(places)
                    .cast_unsigned()
                    .swizzle_dyn_within_blocks(table(simd, DROP_FOURTH_BYTES));
                let words: [u32; 12] =
                    std::array::from_fn(|word| triplets[word / 3 * 4 + word % 3]);
                *bytes = bytemuck::cast(words);
            }
        }
        _ => {
            for (&codes, bytes) in codes.iter().zip(packed.as_chunks_mut().0) {
                match element.sign {
                    Sign::TwosComplement => swap_sign_convention(simd, codes).store_array(bytes),
                    _ => codes.store_array(bytes),
                }
            }
        }
    }
}

#[inline(always)]
fn join_pairs<S: Simd>(simd: S, codes: u8x64<S>, bits: u32) -> i16x32<S> {
    pair_products(simd, codes, u16x32::splat(simd, 1 | 1 << (8 + bits)).bitcast())
}

/// Unpacks codes into the low bits of bytes. The bits above them are left undefined.
#[inline(always)]
pub(super) fn unpack<S: Simd>(simd: S, bits: u32, packed: &[u8], codes: &mut Codes<S>) {
    match bits {
        4 => {
            for (codes, bytes) in codes.as_chunks_mut::<2>().0.iter_mut().zip(packed.as_chunks().0)
            {
                let even = u8x64::load_array_ref(simd, bytes);
                let odd: u8x64<S> = (even.bitcast::<u16x32<S>>() >> 4).bitcast();
                *codes = even.interleave(odd).into();
            }
        }
        6 => {
            for (codes, bytes) in codes.iter_mut().zip(packed.as_chunks::<48>().0) {
                let words: [u32; 12] = bytemuck::cast(*bytes);
                let triplets =
                    u32x16::from_fn(simd, |lane| words[lane / 4 * 3 + (lane % 4).min(2)])
                        .swizzle_dyn_within_blocks(table(simd, ADD_FOURTH_BYTES));
                let twos: u16x32<S> = ((triplets & 0xFFFF) | ((triplets << 4) & !0xFFFF)).bitcast();
                *codes = ((twos & 0xFF) | ((twos << 2) & 0xFF00)).bitcast();
            }
        }
        _ => {
            for (codes, bytes) in codes.iter_mut().zip(packed.as_chunks().0) {
                *codes = u8x64::load_array_ref(simd, bytes);
            }
        }
    }
}

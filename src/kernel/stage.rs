//! [`Stage`]: part of every row of a plane, transposed, so that each row has a 16-bit lane.

use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};
use fearless_simd::prelude::*;
use fearless_simd::u16x32;

use super::transpose::starts;
use super::{Backend, LANES};

/// How many rows ahead the plane is fetched.
const PREFETCH_ROWS: usize = 8;

pub(super) struct Stage {
    /// The bits of a code.
    bits: u32,
    rows: usize,
    row_bytes: usize,
    /// The bytes of each row that are here at a time.
    part_bytes: usize,
    /// For each 32 rows, a vector for each word. The last 32 may overlap those before them.
    vectors: Vec<[u16; LANES]>,
    /// The vectors of 32 rows. An odd number keeps them from competing for the cache's sets.
    depth: usize,
}

impl Stage {
    /// For `len` codes of each row.
    pub fn new(plane: &[u8], rows: usize, bits: u32, len: usize) -> Self {
        let part_bytes = len * bits as usize / 8;
        let depth = part_bytes.div_ceil(2).next_multiple_of(LANES) + 1;
        let vectors = bytemuck::zeroed_vec(rows.div_ceil(LANES) * depth);
        Self { bits, rows, row_bytes: plane.len() / rows, part_bytes, vectors, depth }
    }

    /// The codes at `index` of some 32 rows, below bits of other codes.
    #[inline(always)]
    pub fn get<S: Simd>(&self, simd: S, group: usize, index: usize) -> u16x32<S> {
        let (word, shift) = self.place(group, index);
        let codes = u16x32::load_array_ref(simd, &self.vectors[word]) >> shift;
        match shift + self.bits > 16 {
            true => codes | (u16x32::load_array_ref(simd, &self.vectors[word + 1]) << (16 - shift)),
            false => codes,
        }
    }

    /// Sets some codes of 32 rows. They must come after those before them.
    #[inline(always)]
    pub fn set<S: Simd>(
        &mut self,
        simd: S,
        group: usize,
        indices: Range<usize>,
        mut codes: impl FnMut(usize) -> u16x32<S>,
    ) {
        let (bits, (first, mut shift)) = (self.bits, self.place(group, indices.start));
        let (mut vectors, zero) = (&mut self.vectors[first..], u16x32::splat(simd, 0));
        let mut word = if shift == 0 { zero } else { u16x32::load_array_ref(simd, &vectors[0]) };
        for index in 0..indices.len() {
            let codes = codes(index);
            word |= codes << shift;
            shift += bits;
            if shift >= 16 {
                word.store_array(vectors.split_off_first_mut().expect("the stage has room"));
                shift -= 16;
                word = codes >> (bits - shift);
            }
        }
        if shift > 0 {
            word.store_array(&mut vectors[0]);
        }
    }

    #[inline(always)]
    fn place(&self, group: usize, index: usize) -> (usize, u32) {
        let bit = index * self.bits as usize;
        (group * self.depth + bit / 16, bit as u32 % 16)
    }

    pub fn bytes(&self) -> &[u8] {
        cast_slice(&self.vectors)
    }

    /// Where a part of a row lies in the plane.
    fn range(&self, row: usize, part: usize) -> Range<usize> {
        let start = row * self.row_bytes;
        start + part * self.part_bytes..start + self.row_bytes.min((part + 1) * self.part_bytes)
    }

    pub fn write_to(&self, plane: &mut [u8], part: usize) {
        let words = self.depth - 1;
        let mut buffer = vec![0_u16; LANES * words];
        for (vectors, first) in self.vectors.chunks(self.depth).zip(starts(self.rows, LANES)) {
            Backend::current().transpose(vectors[..words].as_flattened(), &mut buffer, words);
            for (row, words) in (first..).zip(buffer.chunks(words)) {
                let bytes = &mut plane[self.range(row, part)];
                Backend::prefetch_past(bytes, PREFETCH_ROWS * self.row_bytes);
                bytes.copy_from_slice(&cast_slice(words)[..bytes.len()]);
            }
        }
    }

    pub fn read_from(&mut self, plane: &[u8], part: usize) {
        let words = self.depth - 1;
        let mut buffer = vec![0_u16; LANES * words];
        for (group, first) in starts(self.rows, LANES).enumerate() {
            for (row, words) in (first..).zip(buffer.chunks_mut(words)) {
                let bytes = &plane[self.range(row, part)];
                Backend::prefetch_past(bytes, PREFETCH_ROWS * self.row_bytes);
                cast_slice_mut(words)[..bytes.len()].copy_from_slice(bytes);
            }
            let vectors = &mut self.vectors[group * self.depth..][..words];
            Backend::current().transpose(&buffer, vectors.as_flattened_mut(), LANES);
        }
    }
}

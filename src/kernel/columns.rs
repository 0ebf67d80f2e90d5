//! The kernels for blocks that run down the columns of a matrix, as along a first axis.
//!
//! Each lane keeps to one column, so dense values are never transposed, and pass line by line as
//! they lie in memory. Only their codes are, which are two to eight times smaller.

use bytemuck::{cast_slice, cast_slice_mut};
use fearless_simd::prelude::*;
use fearless_simd::{Level, f32x16, u32x16};

use super::decode::{CodeDecoder, multipliers};
use super::encode::F32_EXPONENT;
use super::intrinsics::{prefetch, prefetch_far};
use super::lanes::Lanes;
use super::quantize::{ColumnEncoder, has_column_kernel};
use super::stage::Stage;
use super::transpose::starts;
use super::{Backend, LANES, dispatch_modern, with_lanes};
use crate::block::{BlockFormat, Encoder, TensorFactor};
use crate::element::{FloatSlice, NumberType};

/// The bytes of each row of elements that are staged. Memory is slow in shorter runs.
const STAGE_BYTES: usize = 1024;
/// The bytes of each line that are read at a time. With a block's other lines they stay in cache.
const STRIP_BYTES: usize = 512;

impl Backend {
    /// Quantizes each column of `lines`, which are the bytes of values like `example`, to a row of
    /// the planes. Returns `false` to leave the work to the kernel for rows.
    pub fn quantize_columns(
        self,
        encoder: &Encoder,
        example: FloatSlice<'_>,
        lines: &[&[u8]],
        elements: &mut [u8],
        scales: &mut [u8],
    ) -> bool {
        with_lanes!(
            self.level.filter(|_| has_column_kernel(encoder)),
            FloatSlice(example),
            level => quantize(level, encoder, example, lines, elements, scales),
            { _ = example; false }
        )
    }

    /// The inverse of [`Self::quantize_columns`].
    pub fn dequantize_columns(
        self,
        format: BlockFormat,
        planes: [&[u8]; 2],
        global_scale: TensorFactor,
        example: FloatSlice<'_>,
        lines: &mut [&mut [u8]],
    ) -> bool {
        with_lanes!(
            self.level,
            FloatSlice(example),
            level => dequantize(level, format, planes, global_scale, example, lines),
            { _ = example; false }
        )
    }
}

#[inline(never)]
fn quantize<T: Lanes>(
    level: Level,
    encoder: &Encoder,
    _: &[T],
    lines: &[&[u8]],
    elements: &mut [u8],
    scales: &mut [u8],
) -> bool {
    let lines: Vec<&[T]> = lines.iter().map(|line| cast_slice(line)).collect();
    let planes = [elements, scales];
    lines[0].len() >= LANES
        && dispatch_modern!(Some(level), simd => quantize_on(simd, encoder, &lines, planes), false)
}

#[inline(never)]
fn dequantize<T: Lanes>(
    level: Level,
    format: BlockFormat,
    planes: [&[u8]; 2],
    global_scale: TensorFactor,
    _: &[T],
    lines: &mut [&mut [u8]],
) -> bool {
    let mut lines: Vec<&mut [T]> = lines.iter_mut().map(|line| cast_slice_mut(line)).collect();
    lines[0].len() >= LANES
        && dispatch_modern!(
            Some(level),
            simd => dequantize_on(simd, format, planes, global_scale, &mut lines),

        false
        )
}

/// The stages of both planes, and the lines that they hold.
fn stages(
    format: BlockFormat,
    [elements, scales]: [&[u8]; 2],
    rows: usize,
) -> (Stage, Stage, usize) {
    let blocks = (scales.len() / rows).min(STAGE_BYTES / format.element_bytes());
    let lines = blocks * format.len;
    (
        Stage::new(elements, rows, format.element.bits(), lines),
        Stage::new(scales, rows, 8, blocks),
        lines,
    )
}

#[inline(always)]
fn quantize_on<S: Simd, T: Lanes>(
    simd: S,
    encoder: &Encoder,
    lines: &[&[T]],
    planes: [&mut [u8]; 2],
) -> bool {
    let (len, rounder) = (encoder.format.len, ColumnEncoder::new(simd, encoder));
    let starts: Vec<_> = starts(lines[0].len(), LANES).collect();
    let (mut elements, mut scales, depth) =
        stages(encoder.format, [planes[0], planes[1]], lines[0].len());
    let mut strip = Strip::new(len);
    for (part, lines) in lines.chunks(depth).enumerate() {
        for (block, band) in lines.chunks(len).enumerate() {
            for first in (0..starts.len()).step_by(Strip::<T>::VECTORS) {
                let groups = first..starts.len().min(first + Strip::<T>::VECTORS);
                strip.copy(band, &starts[groups.clone()]);
                let (mut next_lines, next_start) = match starts.get(groups.end) {
                    Some(&start) => (band.iter(), start),
                    None => (lines[block * len + band.len()..].iter(), 0),
                };
                for group in groups {
                    let line = |index| strip.vector(index, group - first);
                    let Some(chosen) = rounder.choose(line) else { return false };
                    scales.set(
                        simd,
                        group,
                        block..block + 1,
                        #[inline(always)]
                        |_| chosen.codes,
                    );
                    elements.set(
                        simd,
                        group,
                        block * len..(block + 1) * len,
                        #[inline(always)]
                        |index| {
                            if index % Strip::<T>::VECTORS == 0
                                && let Some(next) = next_lines.next()
                            {
                                for offset in (0..STRIP_BYTES).step_by(64) {
                                    prefetch_far(simd, &next[next_start..], offset + 63);
                                }
                            }
                            rounder.encode(line(index), &chosen)
                        },
                    );
                }
            }
        }
        elements.write_to(planes[0], part);
        scales.write_to(planes[1], part);
    }
    true
}

/// Some columns of a block's lines, side by side. Where they lie, lines that are a power of two
/// apart would push each other out of the cache.
struct Strip<T> {
    values: Vec<T>,
    /// Where the first cache line starts.
    lead: usize,
}

impl<T: Lanes> Strip<T> {
    /// The vectors of each line.
    const VECTORS: usize = STRIP_BYTES / size_of::<[T; LANES]>();
    const STRIDE: usize = (Self::VECTORS + 1) * LANES;

    fn new(lines: usize) -> Self {
        let values = vec![T::default(); lines * Self::STRIDE + LANES];
        Self { lead: values.as_ptr().align_offset(64).min(LANES), values }
    }

    /// Takes the vectors at `starts`, with zeros for the lines that a short block lacks.
    #[inline(always)]
    fn copy(&mut self, lines: &[&[T]], starts: &[usize]) {
        let (own, padding) = self.values[self.lead..].split_at_mut(lines.len() * Self::STRIDE);
        padding.fill(T::default());
        for (line, copies) in lines.iter().zip(own.chunks_exact_mut(Self::STRIDE)) {
            for (copy, &start) in copies.as_chunks_mut::<LANES>().0.iter_mut().zip(starts) {
                copy.copy_from_slice(&line[start..][..LANES]);
            }
        }
    }

    #[inline(always)]
    fn vector(&self, line: usize, index: usize) -> &[T; LANES] {
        &self.values[self.lead..].as_chunks().0[line * (Self::VECTORS + 1) + index]
    }
}

#[inline(always)]
fn dequantize_on<S: Simd, T: Lanes>(
    simd: S,
    format: BlockFormat,
    planes: [&[u8]; 2],
    global_scale: TensorFactor,
    lines: &mut [&mut [T]],
) -> bool {
    let (columns, decoder) = (lines[0].len(), CodeDecoder::new(simd, format.element));
    let (mut elements, mut scales, depth) = stages(format, planes, columns);
    let mut factors = vec![[f32x16::splat(simd, 0.0); 2]; columns.div_ceil(LANES)];
    for (part, lines) in lines.chunks_mut(depth).enumerate() {
        elements.read_from(planes[0], part);
        scales.read_from(planes[1], part);
        if decoder.any_special(elements.bytes()) {
            return false;
        }
        for (block, top) in (0..lines.len()).step_by(format.len).enumerate() {
            let (mut least, mut largest) = (u32x16::splat(simd, u32::MAX), u32x16::splat(simd, 0));
            for (group, factors) in factors.iter_mut().enumerate() {
                let codes: [_; 2] = (scales.get(simd, group, block) & 0xFF).widen().into();
                for (factor, codes) in factors.iter_mut().zip(codes) {
                    let bits = multipliers(format, codes, global_scale, decoder.correction);
                    (least, largest) = (least.min(codes), largest.max(bits & F32_EXPONENT));
                    *factor = bits.bitcast();
                }
            }
            if largest.simd_eq(F32_EXPONENT).any_true() {
                return false;
            }
            // From this scale up, no element has a bit below bf16's smallest.
            let is_exact =
                T::HALF == Some(NumberType::BF16) && format.is_mx() && least.simd_ge(10).all_true();
            for index in top..lines.len().min(top + format.len) {
                let ahead = lines[(index + 2).min(lines.len() - 1)].as_ptr().addr();
                let line = &mut *lines[index];
                let distance = ahead.wrapping_sub(line.as_ptr().addr());
                for (group, (factors, start)) in
                    factors.iter().zip(starts(columns, LANES)).enumerate()
                {
                    let values = line[start..].first_chunk_mut().expect("no vector starts so late");
                    for offset in (0..size_of_val(values)).step_by(64) {
                        prefetch(simd, values, distance.wrapping_add(offset));
                    }
                    let (low, high) = decoder.decode(elements.get(simd, group, index));
                    let (low, high) = (low * factors[0], high * factors[1]);
                    match is_exact {
                        true => T::store_exact(simd, low, high, values),
                        false => T::store(simd, low, high, values),
                    }
                }
            }
        }
    }
    true
}

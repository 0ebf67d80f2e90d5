//! The outer loops of the product kernel: reading the codes and scales of a panel (16 rows of
//! weights), transposed so that each row has a SIMD lane.

use fearless_simd::prelude::*;
use fearless_simd::{f32x16, u8x64, u32x16};

use super::codes::Unpacker;
use super::span::{Products, Span};
use super::{MAX_INPUT_ROWS, PANEL_ROWS, Product, SPAN_LEN, Sink};
use crate::element::{E4M3, E5M3, Element};
use crate::kernel::decode::{CodeDecoder, e8m0_values, float_scales};
use crate::kernel::intrinsics::{prefetch, transpose_words};

/// The bytes of each row that are read at a time.
pub(super) const LINE: usize = 64;

/// A line of each row of a panel. Vector `i` has the bytes from `4 * i` on.
type Words<S> = [u32x16<S>; LINE / 4];

#[inline(always)]
pub(super) fn multiply<S: Simd, E: Element>(
    codes: &Unpacker<S, E>,
    products: &mut impl Products<S>,
    product: &Product<'_>,
    sink: Sink<'_>,
) {
    let zero = f32x16::splat(codes.simd, 0.0);
    // Compiled apart, a single row keeps its sum in registers and loses its loops.
    match product.input_rows() {
        1 => multiply_panels(codes, products, product, &mut [zero], sink),
        rows => {
            multiply_panels(codes, products, product, &mut [zero; MAX_INPUT_ROWS][..rows], sink)
        }
    }
}

#[inline(always)]
fn multiply_panels<S: Simd, E: Element>(
    codes: &Unpacker<S, E>,
    products: &mut impl Products<S>,
    product: &Product<'_>,
    sums: &mut [f32x16<S>],
    sink: Sink<'_>,
) {
    let (simd, format) = (codes.simd, product.format);
    let (span_bytes, span_words) = (Unpacker::<S, E>::SPAN_BYTES, Unpacker::<S, E>::SPAN_WORDS);
    let (spans, blocks) = (product.spans(), product.blocks());
    let block_shift = format.len.ilog2();
    // A stretch is as long as one line of scales reaches. It is summed on its own, which keeps
    // long rows accurate.
    let stretch_spans = LINE * format.len / SPAN_LEN;

    let zero = f32x16::splat(simd, 0.0);
    let mut words: Words<S> = [u32x16::splat(simd, 0); _];
    let mut scales = [zero; LINE];
    let totals = &mut [[0.0; PANEL_ROWS]; MAX_INPUT_ROWS][..sums.len()];

    for first_row in product.rows.clone().step_by(PANEL_ROWS) {
        let elements = Rows::new(product.elements, first_row, blocks * format.element_bytes());
        let next_scales = (first_row + PANEL_ROWS) * blocks;
        for (stretch, first_span) in (0..spans).step_by(stretch_spans).enumerate() {
            read_scales(simd, product, first_row, stretch * LINE, &mut scales);
            for index in first_span..spans.min(first_span + stretch_spans) {
                let part = index % Unpacker::<S, E>::SPANS_IN_A_LINE;
                let block = (index * SPAN_LEN) >> block_shift;
                if part == 0 {
                    elements.read(
                        simd,
                        index * span_bytes,
                        &mut words,
                        #[inline(always)]
                        |line| codes.unpack(line),
                    );
                }
                elements.prefetch_next(simd, index * span_bytes, span_bytes);
                prefetch(simd, product.scales, next_scales + PANEL_ROWS * block);
                let second_block = (index * SPAN_LEN + SPAN_LEN / 2) >> block_shift;
                let span = Span {
                    index,
                    words: &words[part * span_words..][..span_words],
                    scales: [&scales[block % LINE], &scales[second_block % LINE]],
                    is_half: second_block == blocks,
                };
                products.add(span, sums);
            }
            for (total, sum) in totals.iter_mut().zip(sums.iter_mut()) {
                let before = if stretch == 0 { zero } else { f32x16::load_array_ref(simd, total) };
                sum.mul_add_precise(products.unit(), before).store_array(total);
                *sum = zero;
            }
        }
        sink(first_row..product.rows.end.min(first_row + PANEL_ROWS), totals);
    }
}

/// One plane of a panel.
pub(super) struct Rows<'a> {
    stride: usize,
    /// Each row and what follows it, all equally long, so that one check of bounds does for all.
    /// Where the plane has no more rows, the last is repeated.
    rows: [&'a [u8]; PANEL_ROWS],
    len: usize,
}

impl<'a> Rows<'a> {
    #[inline(always)]
    pub fn new(plane: &'a [u8], first_row: usize, stride: usize) -> Self {
        let bytes = &plane[first_row * stride..];
        let last = (bytes.len() - stride).min((PANEL_ROWS - 1) * stride);
        let (mut rows, len) = ([bytes; PANEL_ROWS], bytes.len() - last);
        for (index, row) in rows.iter_mut().enumerate() {
            *row = &bytes[last.min(index * stride)..][..len];
        }
        Self { stride, rows, len }
    }

    #[inline(always)]
    pub fn bytes<const N: usize>(&self, row: usize, offset: usize) -> &[u8; N] {
        self.rows[row][offset..].first_chunk().expect("all rows are this long")
    }

    /// Reads the line at `offset` of every row. It may run on into the next row, or into zeros.
    #[inline(always)]
    fn read<S: Simd>(
        &self,
        simd: S,
        offset: usize,
        words: &mut Words<S>,
        load: impl Fn(&[u8; LINE]) -> u8x64<S>,
    ) {
        if offset > self.len || self.len - offset < LINE {
            return read_padded(simd, self.rows, offset, words, load);
        }
        transpose_words(
            simd,
            words,
            #[inline(always)]
            |row| load(self.bytes(row, offset)).bitcast(),
        );
    }

    /// Asks for the share of the next panel that `len` bytes at `offset` are of this one. Memory is
    /// fastest when it is read in order.
    #[inline(always)]
    pub fn prefetch_next<S: Simd>(&self, simd: S, offset: usize, len: usize) {
        for line in (0..PANEL_ROWS * len).step_by(LINE) {
            prefetch(simd, self.rows[0], PANEL_ROWS * (self.stride + offset) + line);
        }
    }
}

#[cold]
#[inline(never)]
fn read_padded<S: Simd>(
    simd: S,
    rows: [&[u8]; PANEL_ROWS],
    offset: usize,
    words: &mut Words<S>,
    load: impl Fn(&[u8; LINE]) -> u8x64<S>,
) {
    let mut lines = [[0; LINE]; PANEL_ROWS];
    for (line, row) in lines.iter_mut().zip(rows) {
        line[..row.len() - offset].copy_from_slice(&row[offset..]);
    }
    simd.vectorize(
        #[inline(always)]
        || {
            transpose_words(
                simd,
                words,
                #[inline(always)]
                |row| load(&lines[row]).bitcast(),
            )
        },
    );
}

/// The values of a line of a panel's scales, which starts at block `first`.
#[inline(never)]
pub(super) fn read_scales<S: Simd>(
    simd: S,
    product: &Product<'_>,
    first_row: usize,
    first: usize,
    values: &mut [f32x16<S>; LINE],
) {
    simd.vectorize(
        #[inline(always)]
        || {
            let mut words = [u32x16::splat(simd, 0); _];
            let rows = Rows::new(product.scales, first_row, product.blocks());
            rows.read(
                simd,
                first,
                &mut words,
                #[inline(always)]
                |line| u8x64::load_array_ref(simd, line),
            );
            let decoder = CodeDecoder::new(simd, E4M3::TYPE);
            let octets = values.as_chunks_mut::<8>().0.iter_mut().zip(words.as_chunks::<2>().0);
            for (values, words) in octets.take((product.blocks() - first).div_ceil(8)) {
                if product.format.is_mx() {
                    for i in 0..8 {
                        values[i] = e8m0_values((words[i / 4] >> (8 * (i % 4) as u32)) & 0xFF);
                    }
                    continue;
                }
                if product.format.scale != E4M3::TYPE {
                    for i in 0..8 {
                        values[i] =
                            float_scales(E5M3::TYPE, (words[i / 4] >> (8 * (i % 4) as u32)) & 0xFF);
                    }
                    continue;
                }
                *values = decoder.decode_words(words[0], words[1]);
                for value in values {
                    *value *= decoder.correction;
                }
            }
        },
    );
}

//! The product of FP4 weights and one row of MXINT8, which is most of an engine's work for a token.
//!
//! With no other rows to share the cost, weights are not transposed. They are multiplied as they
//! lie, and each row gets its lane while the products are summed. The bits are those of a batch.

use fearless_simd::prelude::*;
use fearless_simd::{f32x16, i32x16, u8x32, u8x64, u32x16};

use super::codes::Unpacker;
use super::panel::{LINE, Rows, read_scales};
use super::{IntegerSpan, PANEL_ROWS, Product, SPAN_LEN, Sink};
use crate::element::E2M1;
use crate::kernel::intrinsics::{ByteDot, neighbours, prefetch};

/// The weights of a row that are taken at a time: two spans, in 32 bytes.
pub(super) const STEP_LEN: usize = 2 * SPAN_LEN;

#[inline(always)]
pub(super) fn multiply<S: Simd>(simd: S, product: &Product<'_>, x: &[IntegerSpan], sink: Sink<'_>) {
    let (codes, dot) = (Unpacker::<S, E2M1>::new(simd), ByteDot::new(simd));
    let (blocks, block_shift) = (product.blocks(), product.format.len.ilog2());
    let zero = f32x16::splat(simd, 0.0);
    let mut scales = [zero; LINE];
    for first_row in product.rows.clone().step_by(PANEL_ROWS) {
        let elements = Rows::new(product.elements, first_row, product.row_len / 2);
        let (mut total, mut first) = (zero, 0);
        for (stretch, x) in x.chunks(LINE * product.format.len / SPAN_LEN).enumerate() {
            read_scales(simd, product, first_row, stretch * LINE, &mut scales);
            let mut sum = zero;
            for spans in x.as_chunks::<2>().0 {
                elements.prefetch_next(simd, first / 2, STEP_LEN / 2);
                prefetch(
                    simd,
                    product.scales,
                    (first_row + PANEL_ROWS) * blocks + PANEL_ROWS * (first >> block_shift),
                );
                let halves = half_sums(&codes, &dot, &elements, first / 2, spans);
                let scale =
                    |half: usize| scales[((first + half * SPAN_LEN / 2) >> block_shift) % LINE];
                if product.format.len < SPAN_LEN {
                    let (even, odd) = (
                        neighbours(2, halves[0].0, halves[1].0),
                        neighbours(2, halves[0].1, halves[1].1),
                    );
                    for (half, dots) in [even.0, odd.0, even.1, odd.1].into_iter().enumerate() {
                        let x = &spans[half / 2];
                        sum = x
                            .value(dots.cast_signed() + x.half_starts[half % 2])
                            .mul_add_precise(scale(half), sum);
                    }
                } else {
                    let dots = neighbours(2, halves[0].0 + halves[0].1, halves[1].0 + halves[1].1);
                    sum = spans[0]
                        .value(dots.0.cast_signed() + spans[0].start)
                        .mul_add_precise(scale(0), sum);
                    sum = spans[1]
                        .value(dots.1.cast_signed() + spans[1].start)
                        .mul_add_precise(scale(2), sum);
                }
                first += STEP_LEN;
            }
            total = sum.mul_add_precise(Unpacker::<S, E2M1>::STEP as f32, total);
        }
        sink(first_row..product.rows.end.min(first_row + PANEL_ROWS), &[*total]);
    }
}

/// The dot products of the first half of each span and of the second, for eight rows and eight
/// more. They lack the last round of [`neighbours`].
#[inline(always)]
fn half_sums<S: Simd>(
    codes: &Unpacker<S, E2M1>,
    dot: &ByteDot<S>,
    elements: &Rows<'_>,
    offset: usize,
    spans: &[IntegerSpan; 2],
) -> [(u32x16<S>, u32x16<S>); 2] {
    let simd = codes.simd;
    let both: u32x16<S> =
        u32x16::load_array(simd, bytemuck::cast([spans[0].integers, spans[1].integers]));
    let (even, odd) = both.deinterleave(both);
    macro_rules! two_rows {
        ($row:expr) => {{
            let [a, b] = [$row, $row + 1].map(|row| elements.bytes(row, offset));
            let bytes: u8x64<S> =
                u8x32::load_array_ref(simd, a).combine(u8x32::load_array_ref(simd, b));
            let sums: i32x16<S> = dot.of_fp4(
                codes.integers::<true>(&[bytes.bitcast()], 0),
                [even.bitcast(), odd.bitcast()],
            );
            sums.cast_unsigned()
        }};
    }
    macro_rules! four_rows {
        ($row:expr) => {{
            let (even, odd) = neighbours(0, two_rows!($row), two_rows!($row + 2));
            even + odd
        }};
    }
    [neighbours(1, four_rows!(0), four_rows!(4)), neighbours(1, four_rows!(8), four_rows!(12))]
}

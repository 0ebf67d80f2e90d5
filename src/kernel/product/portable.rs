//! The fallback product for instruction sets that have no kernel. It decodes one code at a time,
//! and makes the same sums as the SIMD kernel.

use fearless_simd::prelude::*;
use fearless_simd::{Level, dispatch, f32x16};

use super::codes::float_unit;
use super::panel::LINE;
use super::{Inputs, MAX_INPUT_ROWS, PANEL_ROWS, Product, SPAN_LEN, Sink};
use crate::block::packing;
use crate::element::NumberType;

type PerRow = [f32; PANEL_ROWS];

pub(super) fn multiply(product: &Product<'_>, sink: Sink<'_>) {
    let element = product.format.element;
    let by_integers = product.integer_inputs().is_some();
    let unit = if by_integers { element.value(1) as f32 } else { float_unit(element) };
    let values = std::array::from_fn(|code| value(element, code as u8) / unit);
    let stretch_spans = LINE * product.format.len / SPAN_LEN;
    for first_row in product.rows.clone().step_by(PANEL_ROWS) {
        let rows = first_row..product.rows.end.min(first_row + PANEL_ROWS);
        let totals = &mut [[0.0; PANEL_ROWS]; MAX_INPUT_ROWS][..product.input_rows()];
        for first_span in (0..product.spans()).step_by(stretch_spans) {
            let sums = &mut [[0.0; PANEL_ROWS]; MAX_INPUT_ROWS][..totals.len()];
            for index in first_span..product.spans().min(first_span + stretch_spans) {
                let mut span = DecodedSpan::default();
                for (lane, row) in rows.clone().enumerate() {
                    span.decode(product, &values, row, index, lane);
                }
                for (input, sum) in (index * sums.len()..).zip(sums.iter_mut()) {
                    match product.inputs {
                        Inputs::Integers(all) if by_integers => {
                            span.add_integers(
                                all[input].integers(),
                                all[input].unit(),
                                product.format.len,
                                sum,
                            );
                        }
                        Inputs::Integers(all) => {
                            span.add_floats(&all[input].values().map(|x| x as f32), sum)
                        }
                        Inputs::Floats(all) => span.add_floats(&all[input].0, sum),
                    }
                }
            }
            for (total, sum) in totals.iter_mut().zip(sums) {
                *total = fused(*sum, [unit; PANEL_ROWS], *total);
            }
        }
        sink(rows, totals);
    }
}

/// Bits above the type's width are ignored.
fn value(ty: NumberType, code: u8) -> f32 {
    ty.value(u32::from(code) % (1 << ty.bits())) as f32
}

/// A span of each row of a panel.
#[derive(Default)]
struct DecodedSpan {
    weights: [PerRow; SPAN_LEN],
    /// The scales of each half of the span.
    scales: [PerRow; 2],
}

impl DecodedSpan {
    fn decode(
        &mut self,
        product: &Product<'_>,
        values: &[f32; 256],
        row: usize,
        index: usize,
        lane: usize,
    ) {
        let (format, mut codes) = (product.format, [0; SPAN_LEN / 2]);
        let padded_len = product.blocks() * format.len;
        for (half, column) in
            (index * SPAN_LEN..padded_len).step_by(codes.len()).take(2).enumerate()
        {
            let (first, bits) = (row * padded_len + column, format.element.bits());
            packing::unpack(bits, &product.elements[first / 8 * bits as usize..], &mut codes);
            for (weights, &code) in self.weights[half * codes.len()..].iter_mut().zip(&codes) {
                weights[lane] = values[usize::from(code)];
            }
            self.scales[half][lane] = value(format.scale, product.scales[first / format.len]);
        }
    }

    fn add_floats(&self, x: &[f32; SPAN_LEN], sum: &mut PerRow) {
        for (octet, (weights, x)) in self.weights.chunks(8).zip(x.chunks(8)).enumerate() {
            let mut dot = weights[0].map(|weight| weight * x[0]);
            for (&weights, &x) in weights.iter().zip(x).skip(1) {
                dot = fused(weights, [x; PANEL_ROWS], dot);
            }
            *sum = fused(dot, self.scales[octet / 2], *sum);
        }
    }

    /// The dot products are whole numbers that `f32` holds exactly.
    fn add_integers(&self, x: [i8; SPAN_LEN], unit: f32, block_len: usize, sum: &mut PerRow) {
        for ((weights, x), &scales) in
            self.weights.chunks(block_len).zip(x.chunks(block_len)).zip(&self.scales)
        {
            let mut dot = [0.0; PANEL_ROWS];
            for (weights, &x) in weights.iter().zip(x) {
                dot.iter_mut().zip(weights).for_each(|(dot, weight)| *dot += weight * f32::from(x));
            }
            *sum = fused(dot.map(|dot| dot * unit), scales, *sum);
        }
    }
}

/// Without the instruction, this is many times faster than `f32::mul_add`.
fn fused(a: PerRow, b: PerRow, addend: PerRow) -> PerRow {
    dispatch!(Level::baseline(), simd => *f32x16::load_array(simd, a).mul_add_precise(b, addend))
}

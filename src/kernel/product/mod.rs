//! The quantized matrix product (GEMV and GEMM): MX or NVFP4 weights times rows of activations.
//!
//! Every format has the same kernel. Each lane of a vector belongs to one of the 16 rows of a
//! *panel* of weights. A *span* of 32 weights of each row is decoded in registers, and then meets
//! the same span of every row of inputs. No sum crosses lanes, and multiply-adds are fused, so a
//! result has the same bits at every level, and whatever other rows are multiplied with it.

mod codes;
mod gemv;
mod panel;
mod portable;
mod span;
#[cfg(test)]
mod tests;

use std::ops::Range;

use fearless_simd::Level;
pub(crate) use span::{FloatSpan, IntegerSpan};

use self::codes::{Unpacker, is_integer};
use self::span::{FloatProducts, IntegerProducts};
use super::{Backend, dispatch_modern};
use crate::block::BlockFormat;
use crate::element::{E2M1, E2M3, E3M2, E4M3, E5M2, Element, Int8, NumberType};

pub(crate) const PANEL_ROWS: usize = 16;
pub(crate) const SPAN_LEN: usize = 32;
/// The most rows of inputs in one call: enough to pay for decoding, few enough to stay in cache.
pub(crate) const MAX_INPUT_ROWS: usize = 32;

/// One product: some rows of a quantized matrix, by a few rows of inputs.
pub(crate) struct Product<'a> {
    pub format: BlockFormat,
    /// The planes of the whole matrix.
    pub elements: &'a [u8],
    pub scales: &'a [u8],
    /// Not zero.
    pub row_len: usize,
    pub rows: Range<usize>,
    pub inputs: Inputs<'a>,
}

/// The first span of every row, then the second of every row, and so on.
#[derive(Clone, Copy)]
pub(crate) enum Inputs<'a> {
    Floats(&'a [FloatSpan]),
    Integers(&'a [IntegerSpan]),
}

/// Takes a panel's rows, and their results for each row of inputs.
pub(crate) type Sink<'a> = &'a mut dyn FnMut(Range<usize>, &[[f32; PANEL_ROWS]]);

impl Product<'_> {
    fn blocks(&self) -> usize {
        // It is asked for every panel, and dividing is slow.
        (self.row_len + self.format.len - 1) >> self.format.len.trailing_zeros()
    }

    fn spans(&self) -> usize {
        self.row_len.div_ceil(SPAN_LEN)
    }

    /// The inputs, if they meet the weights in integer dot instructions.
    fn integer_inputs(&self) -> Option<&[IntegerSpan]> {
        let BlockFormat { element, len, .. } = self.format;
        let Inputs::Integers(spans) = self.inputs else { return None };
        (is_integer(element) && (element.bits() == 4 || len >= SPAN_LEN)).then_some(spans)
    }

    fn input_rows(&self) -> usize {
        match self.inputs {
            Inputs::Floats(spans) => spans.len() / self.spans(),
            Inputs::Integers(spans) => spans.len() / self.spans(),
        }
    }
}

impl Backend {
    /// Computes a product without NVFP4's global scale. A result that is not finite may be wrong: a
    /// NaN scale counts as infinite, and a sum can overflow on its way to a small value.
    pub fn multiply(self, product: &Product<'_>, sink: Sink<'_>) {
        let level = self.level;
        match (product.format.element, product.integer_inputs()) {
            (NumberType::E2M1, Some(x))
                if product.input_rows() == 1 && product.row_len.is_multiple_of(gemv::STEP_LEN) =>
            {
                by_one_row(level, product, x, sink)
            }
            (NumberType::E2M1, Some(x)) => by_integers::<E2M1>(level, product, x, sink),
            (NumberType::E2M3, Some(x)) => by_integers::<E2M3>(level, product, x, sink),
            (NumberType::INT8, Some(x)) => by_integers::<Int8>(level, product, x, sink),
            (NumberType::E2M1, _) => by_floats::<E2M1>(level, product, sink),
            (NumberType::E2M3, _) => by_floats::<E2M3>(level, product, sink),
            (NumberType::INT8, _) => by_floats::<Int8>(level, product, sink),
            (NumberType::E3M2, _) => by_floats::<E3M2>(level, product, sink),
            (NumberType::E4M3, _) => by_floats::<E4M3>(level, product, sink),
            (NumberType::E5M2, _) => by_floats::<E5M2>(level, product, sink),
            (other, _) => unreachable!("no format has {other} elements"),
        }
    }
}

#[inline(never)]
fn by_one_row(level: Option<Level>, product: &Product<'_>, x: &[IntegerSpan], sink: Sink<'_>) {
    dispatch_modern!(
        level,
        simd => gemv::multiply(simd, product, x, sink),
        portable::multiply(product, sink)
    );
}

#[inline(never)]
fn by_integers<E: Element>(
    level: Option<Level>,
    product: &Product<'_>,
    x: &[IntegerSpan],
    sink: Sink<'_>,
) {
    dispatch_modern!(level, simd => {
        let codes = Unpacker::<_, E>::new(simd);
        let mut products = IntegerProducts::new(&codes, product.format, x);
        panel::multiply(&codes, &mut products, product, sink);
    }, portable::multiply(product, sink));
}

#[inline(never)]
fn by_floats<E: Element>(level: Option<Level>, product: &Product<'_>, sink: Sink<'_>) {
    dispatch_modern!(level, simd => {
        let codes = Unpacker::<_, E>::new(simd);
        panel::multiply(&codes, &mut FloatProducts::new(&codes, product.inputs), product, sink);
    }, portable::multiply(product, sink));
}

//! Products of random codes: close to the scalar codec's, and the same bits at every level.

use super::{FloatSpan, Inputs, IntegerSpan, PANEL_ROWS, Product, SPAN_LEN};
use crate::block::{BlockFormat, TensorFactor};
use crate::kernel::Backend;
use crate::kernel::tests::{formats, random, vector_backends};

const ROWS: usize = PANEL_ROWS + 3;
const INPUT_ROWS: usize = 3;

struct Matrix {
    format: BlockFormat,
    row_len: usize,
    elements: Vec<u8>,
    scales: Vec<u8>,
}

impl Matrix {
    fn new(format: BlockFormat, row_len: usize, elements: impl Iterator<Item = u8>) -> Self {
        let blocks = ROWS * row_len / format.len;
        let is_finite =
            |&code: &u8| format.element.bits() < 8 || format.element.value(code.into()).is_finite();
        let elements = elements.filter(is_finite).take(blocks * format.element_bytes()).collect();
        let scale = |bits: u64| match format.is_mx() {
            true => 125 + (bits % 5) as u8,
            false => ((bits % 0x7F) | (bits & 0x80)) as u8,
        };
        Self { format, row_len, elements, scales: random(1).take(blocks).map(scale).collect() }
    }

    /// For each row of weights, its results.
    fn times(&self, backend: Backend, inputs: Inputs<'_>) -> Vec<Vec<f32>> {
        let Self { format, row_len, ref elements, ref scales } = *self;
        let mut results = Vec::new();
        let product = Product { format, elements, scales, row_len, rows: 0..ROWS, inputs };
        backend.multiply(&product, &mut |rows, sums| {
            results
                .extend((0..rows.len()).map(|lane| sums.iter().map(|sums| sums[lane]).collect()));
        });
        results
    }

    /// `spans` are the values of `inputs`.
    fn check(&self, inputs: Inputs<'_>, spans: &[[f64; SPAN_LEN]]) {
        let found = self.times(Backend::SCALAR, inputs);
        let mut weights = vec![0.0_f64; ROWS * self.row_len];
        self.format.dequantize(&self.elements, &self.scales, TensorFactor::ONE, &mut weights);
        for (row, weights) in weights.chunks(self.row_len).enumerate() {
            for input in 0..INPUT_ROWS {
                let x = spans[input..].iter().step_by(INPUT_ROWS).flatten();
                let terms = weights.iter().zip(x).map(|(weight, x)| weight * x);
                let (exact, size) = (terms.clone().sum::<f64>(), terms.map(f64::abs).sum::<f64>());
                let error = (f64::from(found[row][input]) - exact).abs();
                assert!(error <= 1e-6 * size, "{:?}, row {row}: {error} of {size}", self.format);
            }
        }
        let first: Vec<_> = found.iter().map(|results| results[..1].to_vec()).collect();
        for backend in vector_backends().filter(|b| !["sse4.2", "baseline"].contains(&b.name)) {
            assert_eq!(self.times(backend, inputs), found, "{} {:?}", backend.name, self.format);
            if let Inputs::Integers(all) = inputs {
                let alone: Vec<_> = all.iter().step_by(INPUT_ROWS).copied().collect();
                assert_eq!(
                    self.times(backend, Inputs::Integers(&alone)),
                    first,
                    "{} {:?}",
                    backend.name,
                    self.format
                );
            }
        }
    }

    fn check_both(&self, mut integers: impl Iterator<Item = u8>) {
        let count = INPUT_ROWS * self.row_len.div_ceil(SPAN_LEN);
        let codes: Vec<[u8; SPAN_LEN]> = (0..count)
            .map(|span| {
                let len = self.row_len - span / INPUT_ROWS * SPAN_LEN;
                std::array::from_fn(|i| if i < len { integers.next().unwrap() } else { 0 })
            })
            .collect();
        let (mut spans, mut values) = (Vec::new(), Vec::new());
        for (codes, scale) in codes.iter().zip([127, 130, 126, 128].into_iter().cycle()) {
            spans.push(IntegerSpan::new(codes, scale));
            values
                .push(codes.map(|code| f64::from(code as i8) * (f64::from(scale) - 133.0).exp2()));
        }
        self.check(Inputs::Integers(&spans), &values);

        let floats: Vec<_> =
            values.iter().map(|span| FloatSpan(span.map(|x| x as f32 * 1.1))).collect();
        let values: Vec<_> = floats.iter().map(|span| span.0.map(f64::from)).collect();
        self.check(Inputs::Floats(&floats), &values);
    }
}

fn bytes(seed: u64) -> impl Iterator<Item = u8> {
    random(seed).map(|bits| bits as u8)
}

#[test]
fn rows_of_any_length_are_multiplied_alike_at_every_level() {
    for format in formats() {
        // More than 64 blocks take a second line of scales.
        let longest = if format.len <= SPAN_LEN || format.element.bits() == 4 { 67 } else { 3 };
        for blocks in [1, 7, longest, longest + 1] {
            Matrix::new(format, blocks * format.len, bytes(2)).check_both(bytes(3));
        }
    }
}

#[test]
fn the_largest_integers_do_not_overflow() {
    for format in formats().filter(|format| format.len <= SPAN_LEN) {
        let patterns: &[&[u8]] = match format.element.bits() {
            4 => &[&[0x77], &[0xFF]],
            6 => &[&[0xDF, 0xF7, 0x7D], &[0xFF]],
            _ => &[&[0x7F, 0x7B], &[0x80]],
        };
        for (pattern, x) in patterns.iter().flat_map(|pattern| [(pattern, 0x7F), (pattern, 0x80)]) {
            Matrix::new(format, 64, pattern.iter().copied().cycle())
                .check_both(std::iter::repeat(x));
        }
    }
}

#[test]
fn a_code_that_is_not_finite_makes_only_its_own_result_so() {
    for format in formats().filter(|format| format.len <= SPAN_LEN && format.element.has_nan()) {
        for code in (0..=255).filter(|&code: &u8| !format.element.value(code.into()).is_finite()) {
            let mut matrix = Matrix::new(format, format.len, bytes(4));
            matrix.elements[format.len + usize::from(code) % format.len] = code;
            for backend in vector_backends() {
                let results = matrix.times(backend, Inputs::Floats(&[FloatSpan([1.0; SPAN_LEN])]));
                assert_eq!([0, 1, 2].map(|row| results[row][0].is_finite()), [true, false, true]);
            }
        }
    }
}

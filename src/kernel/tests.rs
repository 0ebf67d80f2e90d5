//! Every level that this processor has, against the scalar reference, bit for bit.

use half::{bf16, f16};

use super::{Backend, TILE};
use crate::block::{BlockFormat, Encoder, ScaleRule, TensorFactor, nvfp4_global_scale};
use crate::element::{
    Float, FloatSlice, NumberType, Overflow, Rounding, power_of_two, random_bits,
};

/// Positions wrap around soon after it.
const POSITION: u64 = u64::MAX - 4991;

const ROUNDINGS: [Rounding; 7] = [
    Rounding::TiesToEven,
    Rounding::TiesAway,
    Rounding::TiesTowardZero,
    Rounding::TowardZero,
    Rounding::Up,
    Rounding::Down,
    Rounding::Stochastic { seed: 7 },
];

pub(super) fn vector_backends() -> impl Iterator<Item = Backend> {
    Backend::available().filter(|backend| backend.level.is_some())
}

fn narrow_types() -> impl Iterator<Item = NumberType> {
    NumberType::ALL.iter().copied().filter(|ty| ty.bits() <= 8)
}

pub(super) fn formats() -> impl Iterator<Item = BlockFormat> {
    let lens = |element| [16, 32, 64, 128].map(|len| BlockFormat::mx(element, len));
    NumberType::ALL[..6]
        .iter()
        .copied()
        .flat_map(lens)
        .chain([BlockFormat::NVFP4, BlockFormat::NVFP4_E5M3])
}

pub(super) fn random(seed: u64) -> impl Iterator<Item = u64> {
    (seed << 32..).map(random_bits)
}

/// Tiles at every magnitude, of values that are dense in ties and their neighbours; then tiles
/// with zeros, and with one special value each; then a short one.
fn trying_values<T: Float>() -> Vec<T> {
    let mut bits = random(1);
    let mut tile = |exponent: i32, spread: u64| -> Vec<f64> {
        let value = |bits: u64| {
            let few_digits = 1.0 + (bits % 256) as f64 / 256.0;
            let short =
                if bits >> 8 & 1 == 0 { few_digits } else { (few_digits * 16.0).floor() / 16.0 };
            let nudged = f32::from_bits((short as f32).to_bits() + (bits >> 9) as u32 % 3 - 1);
            let sign = if bits >> 63 == 0 { 1.0 } else { -1.0 };
            sign * f64::from(nudged) * power_of_two(exponent - ((bits >> 40) % spread) as i32)
        };
        bits.by_ref().take(TILE).map(value).collect()
    };
    let mut values = Vec::new();
    for exponent in
        (-150..=127).filter(|e: &i32| e % 9 == 0 || (84..102).contains(&e.abs()) || *e > 125)
    {
        values.extend(tile(exponent, 12));
    }
    for exponent in -26..16 {
        values.extend([2, 6, 40].into_iter().flat_map(|spread| tile(exponent, spread)));
    }
    for special in [f64::NAN, -f64::NAN, f64::INFINITY, f64::NEG_INFINITY, -0.0, 1e-44, 3.38e38] {
        let mut tile = tile(0, 4);
        tile[128..384].fill(0.0);
        (tile[5], tile[300]) = (special, special);
        values.extend(tile);
    }
    values.extend(&tile(3, 5)[..77]);
    values.into_iter().map(T::narrow).collect()
}

#[track_caller]
fn assert_same<T: bytemuck::Pod>(found: &[T], expected: &[T], case: impl std::fmt::Debug) {
    // Under emulation, comparing one value at a time takes longer than making it.
    if bytemuck::cast_slice::<T, u8>(found) == bytemuck::cast_slice::<T, u8>(expected) {
        return;
    }
    let bytes = |value| bytemuck::bytes_of::<T>(value);
    let at = found.iter().zip(expected).position(|(a, b)| bytes(a) != bytes(b));
    let at = at.unwrap_or_else(|| panic!("{case:?}: the lengths differ"));
    panic!("{case:?} at {at}: {:x?}, not {:x?}", bytes(&found[at]), bytes(&expected[at]));
}

fn check_quantize<T: Float>() {
    let values = trying_values::<T>();
    let mx = formats().filter(BlockFormat::is_mx).flat_map(|format| {
        ScaleRule::ALL.iter().map(move |&rule| Encoder::new(format, Some(rule)))
    });
    let nvfp4 = [1e-38, 3e-4, 1.0, 6e4, 3e38].into_iter().flat_map(|amax| {
        let encoder = |rule| Encoder {
            global_scale: nvfp4_global_scale(amax),
            ..Encoder::new(BlockFormat::NVFP4, rule)
        };
        [None, Some(ScaleRule::Mse)].map(encoder)
    });
    let e5m3 = [None, Some(ScaleRule::Mse)].map(|rule| Encoder::new(BlockFormat::NVFP4_E5M3, rule));
    for encoder in mx.chain(nvfp4).chain(e5m3) {
        check_encoder(encoder, &values);
    }
}

fn check_other_modes<T: Float>() {
    let values = trying_values::<T>();
    let (tiles, special) = values.split_at(values.len() - 8 * TILE - values.len() % TILE);
    let values: Vec<_> = tiles.chunks(TILE).step_by(10).flatten().chain(special).copied().collect();
    for format in formats().filter(|format| format.len == 32 || !format.is_mx()) {
        let global_scale = if format.has_global_scale() { 0.003 } else { 1.0 };
        for rounding in ROUNDINGS {
            let encoder = Encoder { rounding, global_scale, ..Encoder::new(format, None) };
            check_encoder(encoder, &values);
            if format.element.has_nan() {
                check_encoder(Encoder { overflow: Overflow::NonFinite, ..encoder }, &values);
            }
        }
    }
}

fn check_encoder<T: Float>(encoder: Encoder, values: &[T]) {
    check_encoder_at(POSITION, encoder, values);
}

fn check_encoder_at<T: Float>(position: u64, encoder: Encoder, values: &[T]) {
    let blocks = values.len().div_ceil(encoder.format.len);
    let run = |backend: Backend| {
        let mut planes = (vec![0xAA; blocks * encoder.format.element_bytes()], vec![0xAA; blocks]);
        backend.quantize(&encoder, T::erase(values), position, &mut planes.0, &mut planes.1);
        planes
    };
    let expected = run(Backend::SCALAR);
    for backend in vector_backends() {
        let found = run(backend);
        assert_same(&found.1, &expected.1, ("scales", backend.name, encoder));
        assert_same(&found.0, &expected.0, ("elements", backend.name, encoder));
    }
}

/// Every code below each of some maxima, in blocks of 16 that start with that maximum.
fn check_every_code<T: Float>(maxima: [f64; 4]) {
    let from_bits = |bits: u16| bytemuck::cast_slice::<_, T>(&[bits])[0];
    let mut values = Vec::new();
    for amax in maxima.map(T::narrow) {
        let all = (0..0x8000).map(|bits| from_bits(bits | bits << 14 & 0x8000));
        // Of the far smaller ones, which all vanish, a few will do.
        let counts = |value: f64| value <= amax.widen() && value > amax.widen() * power_of_two(-36);
        let below: Vec<_> = all
            .enumerate()
            .filter(|&(bits, value)| bits < 300 || counts(value.widen().abs()))
            .map(|(_, value)| value)
            .collect();
        for others in below.chunks(15) {
            values.extend(std::iter::once(amax).chain(others.iter().copied()));
        }
        values.resize(values.len().next_multiple_of(TILE), T::default());
    }
    for format in formats().filter(|format| format.len == 16) {
        let global_scale =
            if format.has_global_scale() { nvfp4_global_scale(maxima[2] as f32) } else { 1.0 };
        check_encoder(Encoder { global_scale, ..Encoder::new(format, None) }, &values);
    }
}

/// Under every scale, the values on and beside each tie of NVFP4.
fn check_nvfp4_ties<T: Float>(format: BlockFormat, global_scale: f32, step: f64) {
    let mut values = Vec::new();
    for scale in 1..=format.scale.max_code() {
        let multiplier = f64::from(format.scale.value(scale) as f32 * global_scale);
        for tie in [0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0] {
            values.push(T::narrow(6.0 * multiplier));
            values.extend(
                (-7..8).map(|steps| T::narrow(tie * multiplier * (1.0 + f64::from(steps) * step))),
            );
        }
    }
    for rule in [None, Some(ScaleRule::Mse)] {
        check_encoder(Encoder { global_scale, ..Encoder::new(format, rule) }, &values);
    }
}

fn check_dequantize<T: Float>() {
    let tiles = 2 * 256;
    let nvfp4 = [1e-40, 3e-4, 7e33].into_iter().flat_map(|global_scale| {
        [TensorFactor::Multiply(global_scale), TensorFactor::Divide(global_scale)]
            .map(|f| (BlockFormat::NVFP4, f))
    });
    for (format, global_scale) in formats().map(|format| (format, TensorFactor::ONE)).chain(nvfp4) {
        let len = tiles * TILE - 45;
        let (blocks, per_tile) = (len.div_ceil(format.len), TILE / format.len);
        let scales: Vec<_> =
            (0..blocks).map(|i| (i / per_tile).saturating_sub(i % 3) as u8).collect();
        let mut elements: Vec<_> =
            random(2).take(blocks * format.element_bytes()).map(|b| b as u8).collect();
        // Half of the tiles have only finite codes, so that they stay on the vector path.
        for code in elements.iter_mut().take(len / 2) {
            if format.element.bits() == 8 && !format.element.value((*code).into()).is_finite() {
                *code ^= 0x40;
            }
        }
        // Short runs take no tables.
        let run = |backend: Backend, piece: usize| {
            let mut values = vec![T::narrow(77.0); len];
            let planes = elements
                .chunks(piece / format.len * format.element_bytes())
                .zip(scales.chunks(piece / format.len));
            for ((elements, scales), values) in planes.zip(values.chunks_mut(piece)) {
                backend.dequantize(format, elements, scales, global_scale, T::erase_mut(values));
            }
            values
        };
        let expected = run(Backend::SCALAR, tiles * TILE);
        for backend in vector_backends() {
            for piece in [tiles * TILE, 8 * TILE] {
                assert_same(
                    &run(backend, piece),
                    &expected,
                    (backend.name, format, global_scale, piece),
                );
            }
        }
    }
}

/// The last strip, vector, stage and block are all short.
fn check_columns<T: Float>() {
    let all = trying_values::<T>();
    let ordinary = all
        .into_iter()
        .filter(|value| (1e-20..6e4).contains(&value.widen().abs()) || value.widen() == 0.0);
    let shapes = formats()
        .map(|format| if format.len > 32 { (format, 301, 200) } else { (format, 45, 2100) });
    for (format, rows, row_len) in shapes {
        let padded_len = usize::next_multiple_of(row_len, format.len);
        let mut by_rows: Vec<_> = ordinary.clone().cycle().take(rows * padded_len).collect();
        by_rows.chunks_mut(padded_len).for_each(|row| row[row_len..].fill(T::default()));
        let transposed = |values: &[T]| -> Vec<T> {
            (0..rows * row_len).map(|i| values[i % rows * padded_len + i / rows]).collect()
        };
        let by_lines = transposed(&by_rows);
        let lines: Vec<_> = by_lines.chunks(rows).map(bytemuck::cast_slice).collect();
        let global_scale = if format.has_global_scale() { 0.003 } else { 1.0 };
        let rules = [None, Some(ScaleRule::Mse)].into_iter().take(1 + usize::from(format.is_mx()));
        for encoder in rules.map(|rule| Encoder { global_scale, ..Encoder::new(format, rule) }) {
            let blocks = by_rows.len() / format.len;
            let new_planes = || (vec![0xAA; blocks * format.element_bytes()], vec![0xAA; blocks]);
            let (mut expected, mut decoded, factor) =
                (new_planes(), by_rows.clone(), TensorFactor::Multiply(global_scale));
            encoder.quantize(&by_rows, 0, &mut expected.0, &mut expected.1);
            format.dequantize(&expected.0, &expected.1, factor, &mut decoded);
            for backend in vector_backends().filter(|b| !["sse4.2", "baseline"].contains(&b.name)) {
                let (mut found, mut values, example) =
                    (new_planes(), by_lines.clone(), T::erase(&[]));
                assert!(backend.quantize_columns(
                    &encoder,
                    example,
                    &lines,
                    &mut found.0,
                    &mut found.1
                ));
                assert_same(&found.1, &expected.1, ("scales", backend.name, encoder));
                assert_same(&found.0, &expected.0, ("elements", backend.name, encoder));
                let mut lines: Vec<_> =
                    values.chunks_mut(rows).map(bytemuck::cast_slice_mut).collect();
                assert!(backend.dequantize_columns(
                    format,
                    [&found.0, &found.1],
                    factor,
                    example,
                    &mut lines
                ));
                assert_same(&values, &transposed(&decoded), (backend.name, format));
            }
        }
    }
}

fn check_encode<T: Float>(ty: NumberType, values: &[T]) {
    let mut expected = vec![0; values.len()];
    Backend::SCALAR.encode(ty, T::erase(values), &mut expected);
    for backend in vector_backends() {
        let mut found = vec![0xAA; values.len()];
        backend.encode(ty, T::erase(values), &mut found);
        assert_same(&found, &expected, (backend.name, ty, values[0]));
    }
}

fn check_casts<T: Float>(values: &[T]) {
    let codes: Vec<_> = (0..=255).cycle().take(300).collect();
    for ty in narrow_types() {
        check_encode(ty, values);
        let decode = |backend: Backend| {
            let mut values = vec![T::default(); codes.len()];
            backend.decode(ty, &codes, T::erase_mut(&mut values));
            values
        };
        for backend in vector_backends() {
            assert_same(&decode(backend), &decode(Backend::SCALAR), (backend.name, ty));
        }
    }
}

fn check_transpose<T: Float>() {
    let (rows, columns) = (70, 101);
    let from = &trying_values::<T>()[40 * TILE..][..rows * columns];
    let expected: Vec<_> =
        (0..rows * columns).map(|i| from[i % rows * columns + i / rows]).collect();
    for backend in vector_backends() {
        let mut found = vec![T::default(); rows * columns];
        let sources: Vec<_> = from.chunks(columns).collect();
        backend.transpose_from(&sources, 0..columns, &mut found, rows);
        assert_same(&found, &expected, backend.name);

        let mut back = vec![T::default(); rows * columns];
        let mut lines: Vec<_> = back.chunks_mut(columns).collect();
        for part in [0..3, 3..columns] {
            backend.transpose_to(&mut lines, part.clone(), &found[part.start * rows..], rows);
        }
        assert_same(&back, from, backend.name);
    }
}

#[test]
fn quantize_matches_scalar() {
    check_quantize::<f32>();
    check_quantize::<f16>();
    check_quantize::<bf16>();
}

#[test]
fn every_rounding_and_overflow_matches_scalar() {
    check_other_modes::<f32>();
    check_other_modes::<f16>();
    check_other_modes::<bf16>();
}

#[test]
fn every_16_bit_value_is_quantized_as_scalar() {
    check_every_code::<bf16>([3e-20, 0.0117, 1.99, 7e20]);
    check_every_code::<f16>([0.0011, 0.0117, 1.99, 65504.0]);
}

#[test]
fn nvfp4_ties_fall_as_division_has_them() {
    let others = random(8).take(4).map(|bits| (bits >> 40) as f32 / 1e11);
    let global_scales = [1.0 / 64.0, nvfp4_global_scale(0.75), 1.9999999].into_iter().chain(others);
    let nvfp4 = global_scales.map(|global_scale| (BlockFormat::NVFP4, global_scale));
    for (format, global_scale) in nvfp4.chain([(BlockFormat::NVFP4_E5M3, 1.0)]) {
        check_nvfp4_ties::<f32>(format, global_scale, power_of_two(-25));
        check_nvfp4_ties::<f16>(format, global_scale, power_of_two(-12));
        check_nvfp4_ties::<bf16>(format, global_scale, power_of_two(-9));
    }
}

/// Between two blocks with different best scales lie blocks for which two are nearly as good.
#[test]
fn nvfp4_search_settles_close_calls_as_scalar() {
    let encoder =
        Encoder { global_scale: 3e-4, ..Encoder::new(BlockFormat::NVFP4, Some(ScaleRule::Mse)) };
    let best_scale = |block: &[f32; 16]| {
        let mut scale = [0];
        Backend::SCALAR.quantize(&encoder, FloatSlice::F32(block), 0, &mut [0; 8], &mut scale);
        scale
    };
    let mut values = Vec::new();
    for seed in 0..400 {
        let mut fractions = random(seed).map(|bits| bits as i32 as f32 / i32::MAX as f32);
        // From the subnormal scales to past the largest.
        let amax = 1e-5 * 1.03_f32.powi(seed as i32);
        let mut ends = [[amax; 16]; 2];
        for value in ends.iter_mut().flat_map(|end| &mut end[1..]) {
            *value *= fractions.next().unwrap();
        }
        let first_scale = best_scale(&ends[0]);
        for _ in 0..24 {
            let middle = std::array::from_fn(|i| ends[0][i].midpoint(ends[1][i]));
            ends[usize::from(best_scale(&middle) != first_scale)] = middle;
            values.extend(middle);
        }
    }
    check_encoder(encoder, &values);
}

#[test]
fn stochastic_rounding_turns_where_the_scalar_code_does() {
    let (rounding, format) =
        (Rounding::Stochastic { seed: 7 }, BlockFormat::mx(NumberType::E2M1, 32));
    let Rounding::Stochastic { seed: start } = rounding.at(0) else { unreachable!() };
    let new_key = (1_u64 << 33).wrapping_sub(start);
    for position in [0, 1, new_key.wrapping_sub(700)] {
        let encoder = Encoder { rounding, ..Encoder::new(format, None) };
        let goes_up = |index, value: f32| {
            encoder.encode_under(1.0, value.into(), position.wrapping_add(index)) == 1
        };
        let value = |index: u64| {
            let mut ends = [0.0_f32, 0.5];
            for _ in 0..48 {
                let middle = ends[0].midpoint(ends[1]);
                ends[usize::from(goes_up(index, middle))] = middle;
            }
            if index.is_multiple_of(32) { 4.0 } else { ends[index as usize / 2 % 2] }
        };
        check_encoder_at(position, encoder, &(0..3 * TILE as u64).map(value).collect::<Vec<_>>());
    }
}

#[test]
fn columns_match_scalar() {
    check_columns::<f32>();
    check_columns::<f16>();
    check_columns::<bf16>();
}

#[test]
fn dequantize_matches_scalar() {
    check_dequantize::<f32>();
    check_dequantize::<f16>();
    check_dequantize::<bf16>();
}

#[test]
fn casts_match_scalar() {
    let around = |upper: u32| [0, 1, 0xFFFF].map(|lower| f32::from_bits(upper << 16 | lower));
    check_casts(&(0..=0xFFFF).flat_map(around).chain([1.1]).collect::<Vec<_>>());
    check_casts(&(0..=u16::MAX).map(f16::from_bits).collect::<Vec<_>>());
    check_casts(&(0..=u16::MAX).map(bf16::from_bits).collect::<Vec<_>>());
}

#[test]
#[ignore = "takes minutes; run with --release"]
fn every_f32_casts_as_scalar() {
    use rayon::prelude::*;
    (0..=0xFFFF_u32).into_par_iter().for_each(|upper| {
        let values: Vec<_> =
            (0..=0xFFFF).map(|lower| f32::from_bits(upper << 16 | lower)).collect();
        narrow_types().for_each(|ty| check_encode(ty, &values));
    });
}

#[test]
fn transpose_moves_every_value() {
    check_transpose::<f64>();
    check_transpose::<f32>();
    check_transpose::<bf16>();
}

#[test]
fn sums_do_not_depend_on_the_level() {
    let floats =
        |seed| random(seed).take(355).map(|bits| bits as i32 as f32 / 1e9).collect::<Vec<_>>();
    let (a, b) = (floats(5), floats(6));
    let run = |backend: Backend| backend.deviation(&a, &b, |value| value);
    for backend in vector_backends() {
        assert_eq!(run(backend), run(Backend::SCALAR), "{}", backend.name);
    }
}

/// As audio hosts and `torch.set_flush_denormal` leave the processor.
#[cfg(target_arch = "x86_64")]
#[expect(unsafe_code, reason = "only an instruction sets it")]
fn flush_subnormals_in_this_thread() {
    let control: u32 = 0x1F80 | 1 << 15 | 1 << 6;
    // SAFETY: it is the default control word with the two flags for flushing, in a thread that
    // ends with its test.
    unsafe { std::arch::asm!("ldmxcsr [{}]", in(reg) &control) };
}

#[cfg(target_arch = "x86_64")]
#[test]
fn fp4_is_decoded_right_where_subnormals_are_flushed() {
    use super::{FloatSpan, Inputs, Product};

    let check = || {
        flush_subnormals_in_this_thread();
        let format = BlockFormat::mx(NumberType::E2M1, 32);
        for (backend, code) in
            Backend::available().flat_map(|backend| (0..16).map(move |code| (backend, code)))
        {
            let (elements, expected) =
                ([code * 0x11; 16], NumberType::E2M1.value(code.into()) as f32);
            let (mut sum, mut values) = (0.0, [0.0_f32; 32]);
            let product = Product {
                format,
                elements: &elements,
                scales: &[127],
                row_len: 32,
                rows: 0..1,
                inputs: Inputs::Floats(&[FloatSpan([1.0; 32])]),
            };
            backend.multiply(&product, &mut |_, sums| sum = sums[0][0]);
            backend.dequantize(
                format,
                &elements,
                &[127],
                TensorFactor::ONE,
                crate::element::FloatSliceMut::F32(&mut values),
            );
            assert_eq!((sum, values), (32.0 * expected, [expected; 32]), "{code}");
        }
    };
    std::thread::spawn(check).join().unwrap();
}

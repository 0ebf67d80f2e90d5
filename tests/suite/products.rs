//! Products against an `f64` reference that shares no code with them.

use microscale::element::{E2M1, E4M3, Float};
use microscale::half::{bf16, f16};
use microscale::ndarray::{Array1, Array2, ArrayD, ArrayView2, Axis, Ix2};
use microscale::{Batch, Format, MxBlock, MxTensor, Quantizer, TensorFactor};

use crate::support::{assert_fails, on_threads, random};

fn quantize(format: Format, values: &ArrayD<f32>) -> MxTensor {
    Quantizer::new(format).quantize(values).unwrap()
}

fn vector(len: usize) -> Array1<f32> {
    uneven(&[len], 2).into_dimensionality().unwrap()
}

/// Blocks of many magnitudes, so that a scale from the wrong block shows.
fn uneven(shape: &[usize], seed: u64) -> ArrayD<f32> {
    let powers = random(&[shape.iter().product::<usize>().div_ceil(16)], seed + 100);
    let mut values = random(shape, seed);
    for (index, value) in values.iter_mut().enumerate() {
        *value *= (3.0 * (powers[index / 16] + powers[index / 128])).exp2();
    }
    values
}

/// The rows of a tensor, from its bytes and the scalar codec alone.
fn by_hand(tensor: &MxTensor) -> Array2<f64> {
    let format = tensor.format();
    let row_len = *tensor.shape().last().unwrap();
    let bits = format.element_type().bits() as usize;
    let padded = row_len.next_multiple_of(format.block_len());
    let bit = |at: usize| u32::from(tensor.element_bytes()[at / 8] >> (at % 8) & 1);
    let rows = tensor.shape().iter().product::<usize>() / row_len;
    Array2::from_shape_fn((rows, row_len), |(row, column)| {
        let index = row * padded + column;
        let code = (0..bits).map(|place| bit(index * bits + place) << place).sum();
        let scale = tensor.scale_bytes()[index / format.block_len()];
        let scale =
            tensor.factors()[0].apply(format.scale_type().decode(scale.into()).unwrap() as f32);
        format.element_type().decode(code).unwrap() * f64::from(scale)
    })
}

#[track_caller]
fn assert_close(found: &Array1<f32>, weights: &MxTensor, x: &Array1<f64>) {
    let weights = by_hand(weights);
    let exact = weights.dot(x);
    let bound = weights.abs().dot(&x.abs()) * 1e-6;
    assert!(
        (0..exact.len()).all(|row| (f64::from(found[row]) - exact[row]).abs() <= bound[row]),
        "{found} {exact}"
    );
}

#[test]
fn every_product_is_close_to_the_exact_one() {
    let formats = Format::ALL
        .iter()
        .copied()
        .chain([16, 128].map(|len| Format::MXFP4.with_block_len(len).unwrap()));
    for (format, len) in formats.flat_map(|format| [40, 512, 1120].map(|len| (format, len))) {
        let weights = quantize(format, &uneven(&[37, len], 1));
        let x = vector(len);
        assert_close(&weights.matvec(&x).unwrap(), &weights, &x.mapv(f64::from));
        let batch = uneven(&[9, len], 3).into_dimensionality::<Ix2>().unwrap();
        for (y, x) in weights.linear(&batch).unwrap().outer_iter().zip(batch.outer_iter()) {
            assert_close(&y.to_owned(), &weights, &x.mapv(f64::from));
        }
        for activations in [Format::MXINT8, Format::MXFP8_E5M2, Format::NVFP4] {
            let x = quantize(activations, &x.clone().into_dyn());
            let y = weights.matvec_mx(&x).unwrap();
            let exact = by_hand(&x).row(0).to_owned();
            assert_close(&y, &weights, &exact);
            let row = weights.slice_outer(3..4).unwrap();
            assert_close(
                &Array1::from_elem(1, row.index_outer(0).unwrap().dot(&x).unwrap()),
                &row,
                &exact,
            );
        }
    }
}

#[test]
fn products_contract_the_block_axis_at_any_thread_count() {
    let weights = quantize(Format::MXFP4, &random(&[2100, 1024], 1));
    let x = vector(1024);
    let batch = random(&[5, 1024], 3).into_dimensionality::<Ix2>().unwrap();
    let run = |weights: &MxTensor| (weights.matvec(&x).unwrap(), weights.linear(&batch).unwrap());
    assert_eq!(
        on_threads(1, || run(&weights)),
        on_threads(3, || run(&weights.move_block_axis(Axis(0)).unwrap()))
    );
}

#[test]
fn rows_past_the_first_band_are_multiplied_by_their_own_weights() {
    let weights = quantize(Format::MXFP4, &uneven(&[530, 1024], 1));
    let x = vector(1024);
    let batch = weights.linear(&x.view().insert_axis(Axis(0))).unwrap();
    for found in [weights.matvec(&x).unwrap(), batch.row(0).to_owned()] {
        assert_close(&found, &weights, &x.mapv(f64::from));
    }
}

#[test]
fn a_weight_beyond_f32_can_have_a_product_within_it() {
    for (format, six) in [(Format::MXFP4, 0x77), (Format::MXFP8_E4M3, 0x4C)] {
        let elements = vec![six; format.plane_sizes(64).0];
        let weights = MxTensor::from_planes(format, &[2, 32], elements, [127, 254]).unwrap();
        let x = Array1::from_shape_fn(32, |index| [2.0_f32, -1.875][index % 2] / 16.0);
        assert_eq!(weights.matvec(&x).unwrap().to_vec(), [0.75, 0.75 * 2_f32.powi(127)]);
    }
}

#[test]
fn a_nan_scale_reaches_only_its_row() {
    let mut values = random(&[3, 1024], 1);
    values[[1, 700]] = f32::NAN;
    for format in [Format::MXFP4, Format::MXFP8_E4M3, Format::NVFP4] {
        let weights = quantize(format, &values);
        let x = vector(1024);
        for y in [
            weights.matvec(&x),
            weights.matvec_mx(&quantize(Format::MXINT8, &x.clone().into_dyn())),
        ] {
            assert_eq!(y.unwrap().mapv(f32::is_nan).to_vec(), [false, true, false]);
        }
    }
}

#[test]
fn blocks_of_different_types_have_a_dot_product() {
    let left = MxBlock::<E2M1>::quantize(&[1.5_f32; 32]);
    let right = MxBlock::<E4M3>::quantize(&[-0.25_f32; 32]);
    assert_eq!(
        (left.dot(&right), MxBlock::dot_general(&[left; 2], &[right; 2]).unwrap()),
        (-12.0, -24.0)
    );
}

#[test]
fn a_wrong_shape_is_an_error_with_both_shapes() {
    assert_fails(
        quantize(Format::MXFP4, &random(&[3, 64], 1)).matvec(&vector(63)),
        &["[3, 64]", "[63]"],
    );
    let weights = quantize(Format::MXFP4, &random(&[3, 64], 1));
    let mut batch = Batch::new();
    batch.assign_mxint8(&matrix(2, 64, 2));
    assert_fails(weights.linear_into(&batch, &mut Array2::zeros((3, 2))), &["[2, 3]", "[3, 2]"]);
    let [long, short] = [64, 32].map(|len| quantize(Format::MXFP4, &random(&[len], 1)));
    assert_fails(long.dot(&short), &["[64]", "[32]"]);
}

fn matrix(rows: usize, len: usize, seed: u64) -> Array2<f32> {
    uneven(&[rows, len], seed).into_dimensionality().unwrap()
}

fn prepared(fill: impl FnOnce(&mut Batch), weights: &MxTensor, rows: usize) -> Array2<f32> {
    let mut batch = Batch::new();
    let mut y = Array2::from_elem((weights.shape()[0], rows), f32::NAN);
    // What it held before must not show.
    batch.assign(&Array2::from_elem((40, 200), f32::NAN));
    batch.assign_mxint8(&Array2::from_elem((40, 200), f32::NAN));
    fill(&mut batch);
    weights.linear_into(&batch, &mut y.view_mut().reversed_axes()).unwrap();
    y.reversed_axes()
}

#[test]
fn a_row_has_the_same_bits_alone_and_in_any_batch() {
    let x = matrix(71, 1100, 2);
    for &format in Format::ALL {
        let weights = quantize(format, &uneven(&[21, 1100], 1));
        for (y, x) in weights.linear(&x).unwrap().outer_iter().zip(x.outer_iter()) {
            assert_eq!(y, weights.matvec(&x).unwrap(), "{format}");
        }
        for activations in [Format::MXINT8, Format::MXFP8_E4M3] {
            let x = Quantizer::new(activations).quantize(&x).unwrap();
            let exact = by_hand(&x);
            for (row, y) in weights.linear_mx(&x).unwrap().outer_iter().enumerate() {
                assert_eq!(y, weights.matvec_mx(&x.index_outer(row).unwrap()).unwrap(), "{format}");
                if row % 35 == 0 {
                    assert_close(&y.to_owned(), &weights, &exact.row(row).to_owned());
                }
            }
        }
    }
}

#[test]
fn a_prepared_batch_gives_what_the_plain_calls_give_for_any_type_and_strides() {
    fn check<T: Float>(x: ArrayView2<'_, T>, singles: &Array2<f32>) {
        let weights = quantize(Format::NVFP4, &uneven(&[19, x.ncols()], 1));
        let exact = prepared(|batch| batch.assign(&x), &weights, x.nrows());
        assert_eq!(exact, weights.linear(singles).unwrap());
        let x_mx = Quantizer::new(Format::MXINT8).quantize(&x).unwrap();
        let quantized = prepared(|batch| batch.assign_mxint8(&x), &weights, x.nrows());
        assert_eq!(quantized, weights.linear_mx(&x_mx).unwrap());
    }
    for len in [7, 2100] {
        let x = matrix(34, len, 2);
        let brains = x.mapv(bf16::from_f32);
        let halves = x.mapv(f16::from_f32);
        check(brains.view(), &brains.mapv(f32::from));
        check(halves.view(), &halves.mapv(f32::from));
        check(x.mapv(f64::from).view(), &x);
        check(x.t().as_standard_layout().t(), &x);
    }
}

#[test]
fn inputs_with_blocks_along_the_batch_are_multiplied_as_they_read() {
    let weights = quantize(Format::MXFP4, &uneven(&[5, 64], 1));
    let x =
        Quantizer::new(Format::MXINT8).block_axis(Axis(0)).quantize(&matrix(64, 64, 2)).unwrap();
    let values = x.dequantize().into_dimensionality().unwrap();
    assert_eq!(weights.linear_mx(&x).unwrap(), weights.linear(&values).unwrap());
}

#[test]
fn padding_from_outside_is_not_multiplied() {
    let ones = |format: Format, one: u8, padding: u8| {
        let elements: Vec<_> = (0..64).map(|i| if i % 32 < 3 { one } else { padding }).collect();
        MxTensor::from_planes(format, &[2, 3], elements, [127, 127]).unwrap()
    };
    let x = ones(Format::MXINT8, 64, 99);
    for weights in [ones(Format::MXINT8, 64, 77), ones(Format::MXFP8_E4M3, 0x38, 0x7F)] {
        assert_eq!(weights.linear_mx(&x).unwrap(), Array2::from_elem((2, 2), 3.0));
    }
}

#[test]
fn each_row_of_nvfp4_has_its_own_factor() {
    let weights = Quantizer::new(Format::NVFP4)
        .tensor_amax(2688.0)
        .quantize(&Array2::from_elem((40, 16), 6.0_f32));
    let factors: Vec<_> = (0..40).map(|row| TensorFactor::Multiply(row as f32)).collect();
    let weights = weights.unwrap().with_factors(factors).unwrap();
    assert_eq!(weights.matvec(&Array1::ones(16)).unwrap(), Array1::range(0.0, 40.0, 1.0) * 96.0);
}

#[test]
fn inputs_that_are_not_finite_reach_only_their_own_row() {
    let weights = quantize(Format::MXFP4, &ArrayD::from_elem(&[2, 64][..], -1.0));
    let mut x = Array2::ones((3, 64));
    (x[[0, 40]], x[[2, 5]]) = (f32::NAN, f32::INFINITY);
    let text = |y: Array2<f32>| format!("{:?}", y.column(1).to_vec());
    assert_eq!(text(weights.linear(&x).unwrap()), "[NaN, -64.0, -inf]");
    assert_eq!(text(prepared(|batch| batch.assign_mxint8(&x), &weights, 3)), "[NaN, -64.0, NaN]");
}

#[test]
fn empty_operands_give_empty_results_or_zeros() {
    for [batch, rows, len] in [[0, 3, 32], [2, 0, 32], [2, 3, 0]] {
        let weights = quantize(Format::MXFP4, &ArrayD::ones(&[rows, len][..]));
        let x = Array2::<f32>::ones((batch, len));
        let x_mx = quantize(Format::MXINT8, &x.clone().into_dyn());
        let entry = prepared(|batch| batch.assign(&x), &weights, batch);
        for y in [weights.linear(&x).unwrap(), weights.linear_mx(&x_mx).unwrap(), entry] {
            assert_eq!(y, Array2::<f32>::zeros((batch, rows)));
        }
    }
}

#[test]
fn gathered_rows_are_those_of_the_decoded_matrix() {
    let embedding = quantize(Format::NVFP4, &uneven(&[9, 40], 1));
    let expected = embedding.dequantize::<f32>().select(Axis(0), &[8, 0, 8]);
    for mut values in [Array2::zeros((3, 40)), Array2::zeros((40, 3)).reversed_axes()] {
        embedding.gather_into::<f32>(&[8, 0, 8], &mut values).unwrap();
        assert_eq!(values.view().into_dyn(), expected);
        assert_fails(embedding.gather_into(&[8, 9, 0], &mut values), &["[9, 40]", "no row 9"]);
        assert_fails(embedding.gather_into(&[8], &mut values), &["[9, 40]", "[3, 40]"]);
    }
}

//! Products against an `f64` reference that shares no code with them.

use microscale::element::{E2M1, E4M3};
use microscale::ndarray::{Array1, Array2, ArrayD, Axis, Ix2};
use microscale::{Format, MxBlock, MxTensor, Quantizer};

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
    let (format, row_len) = (tensor.format(), *tensor.shape().last().unwrap());
    let (bits, padded) =
        (format.element_type().bits() as usize, row_len.next_multiple_of(format.block_len()));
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
    let (exact, bound) = (weights.dot(x), weights.abs().dot(&x.abs()) * 1e-6);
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
        let (weights, x) = (quantize(format, &uneven(&[37, len], 1)), vector(len));
        assert_close(&weights.matvec(&x).unwrap(), &weights, &x.mapv(f64::from));
        let batch = uneven(&[9, len], 3).into_dimensionality::<Ix2>().unwrap();
        for (y, x) in weights.linear(&batch).unwrap().outer_iter().zip(batch.outer_iter()) {
            assert_close(&y.to_owned(), &weights, &x.mapv(f64::from));
        }
        for activations in [Format::MXINT8, Format::MXFP8_E5M2, Format::NVFP4] {
            let x = quantize(activations, &x.clone().into_dyn());
            let (y, exact) = (weights.matvec_mx(&x).unwrap(), by_hand(&x).row(0).to_owned());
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
    let (weights, x) = (quantize(Format::MXFP4, &random(&[2100, 1024], 1)), vector(1024));
    let batch = random(&[5, 1024], 3).into_dimensionality::<Ix2>().unwrap();
    let run = |weights: &MxTensor| (weights.matvec(&x).unwrap(), weights.linear(&batch).unwrap());
    assert_eq!(
        on_threads(1, || run(&weights)),
        on_threads(3, || run(&weights.move_block_axis(Axis(0)).unwrap()))
    );
}

#[test]
fn rows_past_the_first_band_are_multiplied_by_their_own_weights() {
    let (weights, x) = (quantize(Format::MXFP4, &uneven(&[530, 1024], 1)), vector(1024));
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
        let (weights, x) = (quantize(format, &values), vector(1024));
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
    let (left, right) =
        (MxBlock::<E2M1>::quantize(&[1.5_f32; 32]), MxBlock::<E4M3>::quantize(&[-0.25_f32; 32]));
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
    let [long, short] = [64, 32].map(|len| quantize(Format::MXFP4, &random(&[len], 1)));
    assert_fails(long.dot(&short), &["[64]", "[32]"]);
}

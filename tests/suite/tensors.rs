//! Shapes, strides, axes and threads.

use microscale::element::{E3M2, Rounding};
use microscale::half::bf16;
use microscale::ndarray::{Array2, ArrayD, Axis, arr1, s};
use microscale::{
    ErrorStats, Format, MxBlock, MxTensor, Quantizer, TensorFactor, swizzle_scales,
    unswizzle_scales,
};
use proptest::prelude::*;

use crate::support::{Scene, assert_fails, on_threads, random, seeded};

#[test]
fn blocks_never_straddle_ragged_rows() {
    let values = Array2::from_shape_fn((2, 40), |(row, _)| [0.75_f32, 96.0][row]);
    let tensor = Quantizer::new(Format::MXFP4).quantize(&values).unwrap();
    assert_eq!(tensor.scale_bytes(), [0x7C, 0x7C, 0x83, 0x83]);
    assert_eq!(tensor.dequantize::<f32>(), values.into_dyn());
}

#[test]
fn empty_shapes_stay_empty() {
    for shape in [[0, 32], [4, 0]] {
        let tensor = Quantizer::new(Format::NVFP4).quantize(&random(&shape, 0)).unwrap();
        assert_eq!(
            (tensor.element_bytes().len(), tensor.dequantize::<f32>().shape()),
            (0, &shape[..])
        );
    }
}

#[test]
fn tensors_hold_the_blocks_of_the_scalar_code() {
    let values = random(&[40, 64], 1);
    let tensor =
        Quantizer::new(Format::MXFP6_E3M2.with_block_len(64).unwrap()).quantize(&values).unwrap();
    let blocks: Vec<_> = values
        .rows()
        .into_iter()
        .map(|row| MxBlock::<E3M2, 64>::try_quantize(&row).unwrap())
        .collect();
    assert_eq!(tensor.to_blocks().unwrap(), blocks);
}

#[test]
fn writing_to_a_tensor_never_changes_its_clone() {
    let quantizer = Quantizer::new(Format::MXFP4);
    let mut tensor = quantizer.quantize(&random(&[4, 32], 1)).unwrap();
    let clone = tensor.clone();
    let before = tensor.dequantize::<f32>();
    quantizer.quantize_into(&random(&[4, 32], 2), &mut tensor).unwrap();
    assert!(clone.dequantize::<f32>() == before && tensor != clone);
}

#[test]
fn large_tensors_do_not_depend_on_threads_or_strides() {
    let values = random(&[1500, 1500], 3).mapv(bf16::from_f32);
    for format in [Format::MXFP6_E2M3, Format::NVFP4] {
        let quantizer = Quantizer::new(format);
        let expected =
            on_threads(1, || quantizer.quantize(&values.t().as_standard_layout()).unwrap());
        let found = on_threads(3, || quantizer.block_axis(Axis(0)).quantize(&values).unwrap());
        assert_eq!(found.transposed().unwrap(), expected);
        assert_eq!(found.dequantize::<f32>(), expected.dequantize::<f32>().t());
    }
}

#[test]
fn blocks_of_any_length_run_across_a_long_first_axis() {
    let values = random(&[2 * 1024 + 37, 70], 3);
    for len in [16, 32, 64, 128] {
        let quantizer = Quantizer::new(Format::MXFP4.with_block_len(len).unwrap());
        let expected = quantizer.quantize(&values.t().as_standard_layout()).unwrap();
        let found = quantizer.block_axis(Axis(0)).quantize(&values).unwrap();
        assert_eq!(found.transposed().unwrap(), expected);
        assert_eq!(found.dequantize::<f32>(), expected.dequantize::<f32>().t());
    }
}

#[test]
fn pieces_at_their_positions_round_stochastically_as_the_whole_does() {
    let values = random(&[3, 40], 5);
    let quantizer = Quantizer::new(Format::MXFP4).rounding(Rounding::Stochastic { seed: 7 });
    let whole = quantizer.quantize(&values).unwrap();
    for (row, values) in values.outer_iter().enumerate() {
        let placed = quantizer.position(64 * row as u64);
        let expected = whole.index_outer(row).unwrap();
        let mut elements = [0; 32];
        let mut scales = [0; 2];
        placed.quantize_slice(values.as_slice().unwrap(), &mut elements, &mut scales).unwrap();
        assert_eq!(elements, expected.element_bytes());
        assert_eq!(placed.quantize(&values).unwrap(), expected);
        assert_eq!(quantizer.quantize(&values).unwrap() == expected, row == 0);
    }
    assert!(quantizer.position(u64::MAX).quantize(&values).unwrap() != whole);
}

#[test]
fn work_that_is_cut_for_threads_rounds_as_one_slice_does() {
    let quantizer = Quantizer::new(Format::MXFP4).rounding(Rounding::Stochastic { seed: 7 });
    let long_row = random(&[64 * 4099], 6);
    for values in [long_row, random(&[1088, 600], 6).reversed_axes()] {
        let (bytes, blocks) = Format::MXFP4.plane_sizes(values.len());
        let mut elements = vec![0; bytes];
        let mut scales = vec![0; blocks];
        let in_order: Vec<_> = values.iter().copied().collect();
        quantizer.quantize_slice(&in_order, &mut elements, &mut scales).unwrap();
        let whole = quantizer.quantize(&values).unwrap();
        assert!(whole.element_bytes() == elements && whole.scale_bytes() == scales);
    }
}

#[test]
fn slices_are_decoded_only_from_planes_and_factors_that_fit() {
    let decode = |scales: &[u8], factor| {
        let mut values = [0.0_f32; 2];
        Format::MXFP4.dequantize_slice(&[0xF2; 16], scales, factor, &mut values).map(|()| values)
    };
    assert_eq!(decode(&[128], TensorFactor::ONE).unwrap(), [2.0, -12.0]);
    assert_fails(decode(&[128; 2], TensorFactor::ONE), &["(16, 1)", "(16, 2)"]);
    assert_fails(decode(&[128], TensorFactor::Divide(2.0)), &["no global scale"]);
}

#[test]
fn a_stack_is_sliced_and_transposed_with_its_factors() {
    let factors = [1.0, 2.0, 4.0].map(TensorFactor::Multiply);
    let stack = Quantizer::new(Format::NVFP4).quantize(&random(&[3, 5, 16], 1)).unwrap();
    let stack = stack.with_factors(factors).unwrap();
    let values = stack.dequantize::<f32>();
    assert_eq!(
        stack.transposed().unwrap().dequantize::<f32>(),
        values.view().permuted_axes(vec![0, 2, 1])
    );
    assert_eq!(stack.slice_outer(1..3).unwrap().factors(), &factors[1..]);
    assert_eq!(stack.slice_outer(3..3).unwrap().shape(), [0, 5, 16]);
    assert_fails(stack.slice_outer(2..4), &["2..4", "[3, 5, 16]"]);

    let along_first = stack.move_block_axis(Axis(0)).unwrap();
    assert_eq!(along_first.slice_outer(1..3).unwrap().shape(), [16, 2, 5]);
}

#[test]
fn a_shape_past_what_can_be_addressed_is_refused() {
    let shape = [1 << (usize::BITS - 4), 4, 0];
    assert_fails(MxTensor::from_planes(Format::MXFP4, &shape, [], []), &["too large"]);
}

#[test]
fn errors_have_their_textbook_values_and_pass_over_what_both_lack() {
    let between = |a: &[f32], b: &[f32]| ErrorStats::between(&arr1(a), &arr1(b)).unwrap();
    let parts = between(&[12.0, 0.0, 0.0], &[12.0, 2.0, 0.0]) + between(&[16.0], &[16.0]);
    assert_eq!((parts.snr_db(), parts.rmse(), parts.max_error()), (20.0, 1.0, 2.0));

    let nan = f32::NAN;
    let infinity = f32::INFINITY;
    assert_eq!(between(&[nan, infinity, 10.0], &[nan, infinity, 9.0]).snr_db(), 20.0);
    for [entry, other] in [[nan, 1.0], [1.0, nan], [infinity, -infinity], [infinity, nan]] {
        assert!(!between(&[nan, entry], &[nan, other]).max_error().is_finite(), "{entry} {other}");
    }
}

#[test]
fn scales_are_swizzled_in_tiles_of_128_rows_by_4_columns() {
    let mut scales = vec![0; 130 * 6];
    (scales[33 * 6 + 1], scales[129 * 6 + 5]) = (1, 2);
    let swizzled = swizzle_scales(&scales, 130, 6).unwrap();
    assert_eq!((swizzled.len(), swizzled[16 + 4 + 1], swizzled[3 * 512 + 16 + 1]), (2048, 1, 2));
    assert_eq!(unswizzle_scales(&swizzled, 130, 6).unwrap(), scales);
    assert_fails(unswizzle_scales(&swizzled[1..], 130, 6), &["2047 bytes"]);
}

/// On a 32-bit target this is far from the limit too.
#[test]
fn a_tensor_of_2_to_the_25_elements_is_saved_and_read() {
    let scene = Scene::empty();
    let shape = [1 << 13, 1 << 12];
    let elements = vec![0x72; 1 << 24];
    let scales = vec![128; 1 << 20];
    let tensor = MxTensor::from_planes(Format::MXFP4, &shape, elements, scales).unwrap();
    microscale::save(&scene.out, [("w", &tensor)]).unwrap();
    let last = scene.output().array_slice::<f32>("w", shape[0] - 1..shape[0]).unwrap();
    assert_eq!(last.as_slice().unwrap()[shape[1] - 2..], [2.0, 12.0]);
}

proptest! {
    #![proptest_config(seeded(100))]

    #[test]
    fn any_view_gives_the_bytes_of_its_contiguous_copy(
        shape in prop::array::uniform3(1..45_usize),
        steps in prop::array::uniform3(prop::sample::select(&[1_isize, 1, 2, -1][..])),
        axis in 0..3_usize,
        format in prop::sample::select(Format::ALL),
    ) {
        let values = random(&shape, 4);
        let view = values.slice(s![..;steps[0], ..;steps[1], ..;steps[2]]);
        let tensor = Quantizer::new(format).block_axis(Axis(axis)).quantize(&view).unwrap();

        let order: Vec<_> = (0..3).filter(|&other| other != axis).chain([axis]).collect();
        let stored = view.into_dyn().permuted_axes(&*order);
        let expected = Quantizer::new(format).quantize(&stored.as_standard_layout()).unwrap();
        prop_assert_eq!(&tensor.move_block_axis(Axis(2)).unwrap(), &expected);

        let mut decoded = ArrayD::<f32>::zeros(expected.shape());
        let back: Vec<_> = (0..3).map(|entry| order.iter().position(|&other| other == entry).unwrap()).collect();
        tensor.dequantize_into(&mut decoded.view_mut().permuted_axes(back)).unwrap();
        prop_assert_eq!(decoded, expected.dequantize::<f32>());
    }
}

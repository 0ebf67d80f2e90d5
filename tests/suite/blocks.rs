//! Blocks against torchao, gfloat and ggml, and against faults that other tools have shipped.

use bitvec::field::BitField;
use bitvec::prelude::*;
use microscale::element::*;
use microscale::half::f16;
use microscale::ndarray::{Array1, arr1};
use microscale::{Checkpoint, Format, MxBlock, MxTensor, Quantizer, ScaleRule, TensorFactor};
use proptest::prelude::*;

use crate::support::{on_threads, seeded};

const RULES: [ScaleRule; 4] =
    [ScaleRule::Floor, ScaleRule::Even, ScaleRule::Ceil, ScaleRule::Rceil];

/// The scale and the first codes, unpacked independently.
fn encode(quantizer: Quantizer, values: &[f32]) -> (u8, Vec<u8>) {
    let tensor = quantizer.quantize(&arr1(values)).unwrap();
    let codes = tensor
        .element_bytes()
        .view_bits::<Lsb0>()
        .chunks(tensor.format().element_type().bits() as usize);
    (tensor.scale_bytes()[0], codes.take(values.len()).map(BitField::load_le).collect())
}

#[test]
fn blocks_equal_those_of_other_implementations() {
    let fixture = Checkpoint::open("fixtures/numbers/blocks.safetensors").unwrap();
    let source = fixture.array("source").unwrap();
    for name in
        fixture.tensors().iter().map(|tensor| tensor.name()).filter(|&name| name != "source")
    {
        let quantizer = match name.split_once(' ') {
            Some((format, rule)) => {
                Quantizer::new(format.parse().unwrap()).scale_rule(rule.parse().unwrap())
            }
            None if name == "ggml" => {
                Quantizer::new(Format::MXFP4).rounding(Rounding::TiesTowardZero)
            }
            None => Quantizer::new(name.parse().unwrap()),
        };
        let mut expected = fixture.array(name).unwrap();
        if name.starts_with("mxint8") {
            // gfloat encodes -2, which is left out here to keep the range symmetric.
            let is_minus_two = |block: &[f32], v: f32| {
                v < 0.0 && (-v).log2().fract() == 0.0 && block.iter().all(|b| b.abs() < -v)
            };
            for (entry, block) in expected
                .as_slice_mut()
                .unwrap()
                .chunks_mut(32)
                .zip(source.as_slice().unwrap().chunks(32))
            {
                entry
                    .iter_mut()
                    .filter(|v| is_minus_two(block, **v))
                    .for_each(|v| *v *= 127.0 / 128.0);
            }
        }
        assert_eq!(quantizer.quantize(&source).unwrap().dequantize::<f32>(), expected, "{name}");
    }
}

#[test]
fn edge_cases_encode_to_the_right_bytes() {
    let [fp4, fp8, int8] = [Format::MXFP4, Format::MXFP8_E4M3, Format::MXINT8].map(Quantizer::new);
    assert_eq!(
        encode(fp4, &[0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0, 6.0]),
        (0x7F, vec![0, 2, 2, 4, 4, 6, 6, 7])
    );
    assert_eq!(encode(fp4, &[4.5, 1.0]), (0x7F, vec![6, 2]));
    assert_eq!(encode(fp4, &[12.0, -3.0]), (0x80, vec![0x7, 0xB]));
    assert_eq!(encode(fp4, &[1024_f32.next_down(), 64.0]), (0x86, vec![7, 1]));
    assert_eq!(encode(fp4, &[4.0, -0.1, -0.0]), (0x7F, vec![6, 8, 8]));
    assert_eq!(encode(fp4, &[0.0]), (0, vec![0]));
    for bad in [[1.0, f32::NAN], [f32::NAN, 1.0], [f32::INFINITY, 1.0]] {
        assert_eq!(encode(fp4, &bad), (0xFF, vec![0, 0]));
    }
    assert_eq!(encode(fp8, &[1000.0, 3.0]), (0x80, vec![0x7E, 0x3C]));
    assert_eq!(encode(fp8.scale_rule(ScaleRule::Rceil), &[1000.0, 3.0]), (0x81, vec![0x78, 0x34]));
    assert_eq!(encode(int8, &[1.5, -0.5, 1.0 / 64.0]), (0x7F, vec![0x60, 0xE0, 0x01]));
    let fp6 =
        Quantizer::new(Format::MXFP6_E2M3).quantize(&arr1(&[1.0_f32, -2.0, 0.125, 7.5])).unwrap();
    assert_eq!(fp6.element_bytes()[..3], [0x08, 0x1C, 0x7C]);
}

#[test]
fn the_rule_of_version_1_1_doubles_where_the_maximum_rounds_out_of_range() {
    for &format in &Format::ALL[..6] {
        let element = format.element_type();
        let top_binade = element.max().log2().floor().exp2();
        let ties_and_between = (256..512_u16).map(|steps| f32::from(steps) / 256.0);
        for amax in ties_and_between.flat_map(|m| [m, m.next_up()]) {
            let rounded =
                (f64::from(amax) / element.epsilon()).round_ties_even() * element.epsilon();
            let doubles = rounded * top_binade > element.max();
            let scale = |rule| encode(Quantizer::new(format).scale_rule(rule), &[amax]).0;
            let expected = scale(ScaleRule::Floor) + u8::from(doubles);
            assert_eq!(scale("ocp-1.1".parse().unwrap()), expected, "{format} {amax}");
        }
    }
}

#[test]
fn extreme_scales_decode_exactly() {
    let block = |code: u8, scale: u8| {
        MxTensor::from_planes(Format::MXFP4, &[32], [code; 16], [scale]).unwrap()
    };
    assert_eq!(block(7, 0).dequantize::<f32>()[0], 3.526_483e-38);
    assert_eq!(block(1, 0x8F).dequantize::<f16>()[0].to_f32(), 32768.0);
    assert_eq!(block(6, 0x65).dequantize::<f16>()[0].to_f32(), 2_f32.powi(-24));
    assert!(block(7, 0x8F).dequantize::<f16>()[0].is_infinite());
    assert!(block(0, 0xFF).dequantize::<f32>().iter().all(|value| value.is_nan()));
}

#[test]
fn nvfp4_has_finite_scales_and_a_factor_either_way_up() {
    for factor in [TensorFactor::Multiply(2_f32.powi(-8)), TensorFactor::Divide(256.0)] {
        let tensor = MxTensor::from_planes(Format::NVFP4, &[16], [7; 8], [0x7E]).unwrap();
        assert_eq!(tensor.with_factors([factor]).unwrap().dequantize::<f32>()[0], 10.5);
    }
    for first in [0.0_f32, 0.003] {
        let values = Array1::from_shape_fn(32, |index| if index < 16 { first } else { 0.0 });
        let tensor = Quantizer::new(Format::NVFP4).quantize(&values).unwrap();
        assert!(tensor.scale_bytes().iter().all(|&scale| scale < 0x7F));
        assert_eq!(tensor.dequantize::<f32>()[31], 0.0);
    }
    assert!(
        Quantizer::new(Format::NVFP4)
            .scale_rule(ScaleRule::Even)
            .quantize(&arr1(&[1.0_f32]))
            .is_err()
    );
}

#[test]
fn typed_blocks_are_packed_and_addressable() {
    assert_eq!(
        [size_of::<MxBlock<E2M1>>(), size_of::<MxBlock<E3M2>>(), size_of::<MxBlock<Int8>>()],
        [17, 25, 33]
    );
    let mut block = MxBlock::<E2M3, 16>::quantize(&[4.0_f32; 16]);
    block.set(5, E2M3::from_f32(-0.375));
    assert_eq!(
        (block.get(5).to_f32(), &block.dequantize()[4..7]),
        (-0.375, &[4.0, -0.375, 4.0][..])
    );
    let mut doubled = block;
    doubled.set_scale(E8M0::from_bits(block.scale().to_bits() + 1).unwrap());
    assert!(
        doubled != block && doubled.scale().to_f32() == 2.0 && doubled.dequantize()[5] == -0.75
    );
    assert!(MxBlock::<E2M1>::try_quantize(&Array1::<f32>::zeros(31)).is_err());
}

#[test]
fn a_value_that_vanishes_under_its_scale_still_rounds_up_when_told_to() {
    let quantizer = Quantizer::new(Format::MXFP4).rounding(Rounding::Up);
    let tensor = quantizer.quantize(&arr1(&[2_f64.powi(100), 1e-320, 0.0])).unwrap();
    assert_eq!(tensor.element_bytes()[..2], [0x16, 0]);
}

#[test]
fn stochastic_rounding_is_unbiased_at_any_thread_count() {
    let values =
        Array1::from_shape_fn(1 << 19, |index| if index % 32 == 0 { 6.0_f32 } else { 2.3 });
    let quantizer = Quantizer::new(Format::MXFP4).rounding(Rounding::Stochastic { seed: 7 });
    let [one, three] =
        [1, 3].map(|threads| on_threads(threads, || quantizer.quantize(&values).unwrap()));
    assert_eq!(one, three);
    // The standard error of this mean is 0.0006.
    let bias = (one.dequantize::<f64>() - values.mapv(f64::from)).mean().unwrap();
    assert!(bias.abs() < 0.002, "{bias}");
}

proptest! {
    #![proptest_config(seeded(200))]

    #[test]
    fn mse_is_never_worse_than_another_rule(values in prop::array::uniform32(-1.0_f64..1.0), power in -100..100, format in 0..6_usize) {
        let values = arr1(&values).mapv(|value| value * 2_f64.powi(power));
        let error = |rule| {
            let tensor = Quantizer::new(Format::ALL[format]).scale_rule(rule).quantize(&values).unwrap();
            (tensor.dequantize::<f64>() - &values).pow2().sum()
        };
        for rule in RULES {
            prop_assert!(error(ScaleRule::Mse) <= error(rule));
        }
    }
}

//! Quantizing under scales that the caller brings.

use microscale::element::{E2M1, E4M3, E8M0, Rounding};
use microscale::ndarray::{Array, Axis};
use microscale::{Format, MxBlock, Quantizer, ScaleRule, TensorFactor};

use crate::support::*;

#[test]
fn the_scales_of_a_rule_give_the_codes_of_the_kernels() {
    let values = random(&[70, 2100], 1);
    for &format in Format::ALL {
        for (axis, rounding) in [(0, Rounding::TiesToEven), (1, Rounding::Stochastic { seed: 3 })] {
            let quantizer = Quantizer::new(format).block_axis(Axis(axis)).rounding(rounding);
            let ruled = quantizer.scale_rule(ScaleRule::Mse).quantize(&values).unwrap();
            let given = quantizer.quantize_under(&values, ruled.scale_bytes(), ruled.factors()[0]);
            assert!(given.unwrap() == ruled, "{format} along {axis}");
        }
    }
}

#[test]
fn every_scale_gives_the_nearest_element_of_another_implementation() {
    let values: [f32; 32] = std::array::from_fn(|index| (index as f32 - 15.0) * 0.25);
    for code in 100..150 {
        let scale = E8M0::from_bits(code).unwrap();
        let block = MxBlock::<E4M3>::quantize_under(&values, scale);
        assert_eq!(block.scale(), scale);
        for (index, value) in values.iter().enumerate() {
            let expected = float8::F8E4M3::from_f32(value / scale.to_f32());
            assert_eq!(block.get(index).to_bits(), expected.to_bits(), "{value} under {scale}");
        }
    }
}

#[test]
fn a_nan_makes_its_block_nan_and_a_zero_scale_makes_it_zero() {
    let block = MxBlock::<E2M1>::quantize_under(&[f32::NAN; 32], E8M0::from_f32(1.0));
    assert!(block.scale().is_nan());
    let values = Array::from_elem(16, 3.0_f32);
    let tensor = Quantizer::new(Format::NVFP4).quantize_under(&values, &[0], TensorFactor::ONE);
    assert_eq!(tensor.unwrap().element_bytes(), [0; 8]);
}

#[test]
fn scales_that_do_not_fit_are_refused() {
    let values = Array::from_elem(32, 1.0_f32);
    let under = |format, scales: &[u8], factor| {
        Quantizer::new(format).quantize_under(&values, scales, TensorFactor::Multiply(factor))
    };
    assert_fails(under(Format::NVFP4, &[56], 1.0), &["takes 2 scales, not 1"]);
    assert_fails(under(Format::NVFP4, &[56, 0xB8], 1.0), &["block 1", "negative"]);
    assert_fails(under(Format::NVFP4, &[56, 56], 0.0), &["positive"]);
    assert_fails(under(Format::MXFP4, &[127], 2.0), &["mxfp4"]);
}

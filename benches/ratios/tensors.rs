//! Quantizing, dequantizing and casts.

use std::hint::black_box;

use microscale::element::{E2M1, E4M3, E5M2Fnuz, E8M0, Element, Float, Int8, Rounding};
use microscale::half::{bf16, f16};
use microscale::ndarray::{Array2, Axis, s};
use microscale::{Format, Quantizer, ScaleRule, cast};

use crate::timing::{Pools, has_flag, row, wanted};
use crate::{SIDE, quantize, weights};

pub fn run(pools: &Pools) {
    let singles = weights(if has_flag("--large") { 2 * SIDE } else { SIDE }, SIDE);
    let brains = singles.mapv(bf16::from_f32);
    let halves = singles.mapv(f16::from_f32);
    pools.one.install(|| {
        formats("bf16", &brains);
        formats("f16", &halves);
        formats("f32", &singles);
        strides("bf16", &brains);
        strides("f32", &singles);
    });

    let quantizer = Quantizer::new(Format::MXFP4);
    let mut tensor = quantize(quantizer, &brains);
    let mut decoded = singles;
    for (name, quantizer) in [("", quantizer), (" mse", quantizer.scale_rule(ScaleRule::Mse))] {
        let work = || quantizer.quantize_into(&brains, &mut tensor).unwrap();
        pools.speedup(&format!("quantize bf16 to mxfp4{name}"), work);
    }
    pools.speedup("dequantize mxfp4 to f32", || tensor.dequantize_into(&mut decoded).unwrap());
}

fn formats<T: Float>(float: &str, dense: &Array2<T>) {
    let mut copied = dense.clone();
    let mut decoded = dense.clone();
    let mut copy = || {
        black_box(copied.as_slice_mut().unwrap()).copy_from_slice(dense.as_slice().unwrap());
    };
    let mut tensor = quantize(Quantizer::new(Format::MXINT8), dense);
    for &format in Format::ALL {
        let entry = Quantizer::new(format);
        let mut variants = vec![("", entry), (" mse", entry.scale_rule(ScaleRule::Mse))];
        if format.element_type().bits() == 4 {
            variants.push((" stochastic", entry.rounding(Rounding::Stochastic { seed: 1 })));
            variants.push((" toward zero", entry.rounding(Rounding::TowardZero)));
        }
        if format == Format::NVFP4 {
            variants.push((" known amax", entry.tensor_amax(0.1)));
        }
        for (variant, quantizer) in variants {
            let work = || quantizer.quantize_into(dense, &mut tensor).unwrap();
            row(&format!("quantize {float} to {format}{variant}"), "copy", &mut copy, work);
        }
        let name = format!("dequantize {format} to {float}");
        if wanted(&name) {
            entry.quantize_into(dense, &mut tensor).unwrap();
            row(&name, "copy", &mut copy, || tensor.dequantize_into(&mut decoded).unwrap());
        }
    }

    casts::<T, E2M1>(float, dense, &mut copy);
    casts::<T, E4M3>(float, dense, &mut copy);
    casts::<T, E5M2Fnuz>(float, dense, &mut copy);
    casts::<T, Int8>(float, dense, &mut copy);
    casts::<T, E8M0>(float, dense, &mut copy);
}

fn casts<T: Float, E: Element>(float: &str, dense: &Array2<T>, mut copy: impl FnMut()) {
    let values = dense.as_slice().unwrap();
    let element = E::TYPE;
    let names = [format!("cast {float} to {element}"), format!("cast {element} to {float}")];
    if names.iter().any(|name| wanted(name)) {
        let mut codes = vec![E::default(); values.len()];
        let mut decoded = values.to_vec();
        cast::encode(values, &mut codes);
        row(&names[0], "copy", &mut copy, || cast::encode(values, black_box(&mut codes)));
        row(&names[1], "copy", &mut copy, || cast::decode(&codes, black_box(&mut decoded)));
    }
}

fn strides<T: Float>(float: &str, dense: &Array2<T>) {
    let quantizer = Quantizer::new(Format::MXFP4);
    let mut plain = quantize(quantizer, dense);
    let mut other = quantize(quantizer, dense);
    let cases = [
        ("transposed", quantizer, dense.t()),
        ("first axis", quantizer.block_axis(Axis(0)), dense.view()),
        ("first axis mse", quantizer.block_axis(Axis(0)).scale_rule(ScaleRule::Mse), dense.view()),
        ("ragged", quantizer, dense.slice(s![.., ..SIDE - 5])),
    ];
    for (case, strided, view) in cases {
        let contiguous = || quantizer.quantize_into(dense, &mut plain).unwrap();
        let work = || strided.quantize_into(&view, &mut other).unwrap();
        row(&format!("strides quantize {float} {case}"), "contiguous", contiguous, work);
    }
    let transposed = quantize(quantizer.block_axis(Axis(0)), dense);
    let mut a = dense.clone();
    let mut b = dense.clone();
    let contiguous = || plain.dequantize_into(&mut a).unwrap();
    let work = || transposed.dequantize_into(&mut b).unwrap();
    row(&format!("strides dequantize {float} first axis"), "contiguous", contiguous, work);
}

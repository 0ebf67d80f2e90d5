//! The rows that `scripts/peers.py` has peers for, and the crates that are peers for casts.

use std::hint::black_box;

use microscale::element::E4M3;
use microscale::half::bf16;
use microscale::ndarray::{Array2, s};
use microscale::{Format, Quantizer, cast};

use crate::products::{self, COPIES, Inputs, Layer, ROW_LEN, repeated};
use crate::timing::{row, wanted};
use crate::{SIDE, quantize, weights};

pub fn run() {
    let singles = weights(SIDE, SIDE);
    tensors(&singles, &singles.mapv(bf16::from_f32));
    let dense = weights(SIDE, ROW_LEN);
    for format in [Format::MXFP4, Format::NVFP4] {
        for rows in [1, 2, 4, 8, 16, 64, 256] {
            let name = products::name(format, Inputs::Mxint8, rows);
            if !wanted(&name) {
                continue;
            }
            let matrix = repeated(format, &dense, COPIES.div_ceil(rows.div_ceil(16)));
            let mut layer = Layer::new(&matrix, dense.slice(s![..rows, ..]), Inputs::Mxint8);
            row(&name, "read", || products::read(&matrix), || layer.run());
        }
    }
}

fn tensors(singles: &Array2<f32>, brains: &Array2<bf16>) {
    let values = singles.as_slice().unwrap();
    let mut decoded = singles.clone();
    let mut copied = values.to_vec();
    let mut codes = vec![0; values.len()];
    let mut time = |name: &str, work: &mut dyn FnMut()| {
        row(name, "copy", || black_box(&mut copied).copy_from_slice(values), work);
    };
    let [fp4, fp8] = [Format::MXFP4, Format::MXFP8_E4M3].map(Quantizer::new);
    let mut tensor = quantize(fp8, brains);
    time("quantize bf16 to mxfp8-e4m3", &mut || fp8.quantize_into(brains, &mut tensor).unwrap());
    time("quantize bf16 to mxfp4", &mut || fp4.quantize_into(brains, &mut tensor).unwrap());
    time("quantize f32 to mxfp4", &mut || fp4.quantize_into(singles, &mut tensor).unwrap());
    time("dequantize mxfp4 to f32", &mut || tensor.dequantize_into(&mut decoded).unwrap());

    let mut elements = vec![E4M3::default(); values.len()];
    time("cast f32 to e4m3", &mut || cast::encode(values, black_box(&mut elements)));
    time("cast f32 to e4m3 (float8)", &mut || {
        black_box(&mut codes)
            .iter_mut()
            .zip(values)
            .for_each(|(code, &x)| *code = float8::F8E4M3::from_f32(x).to_bits());
    });
    time("cast f32 to e4m3 (microfloat)", &mut || {
        black_box(&mut codes)
            .iter_mut()
            .zip(values)
            .for_each(|(code, &x)| *code = microfloat::f8e4m3fn::from_f32(x).to_bits());
    });
}

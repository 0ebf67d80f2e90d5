//! What bounds the slowest paths: their arithmetic with all data in cache, and their traffic to
//! memory with no arithmetic. Each does the work of a whole tensor, against the usual baseline.

use std::hint::black_box;

use microscale::element::{Float, Rounding};
use microscale::half::bf16;
use microscale::ndarray::{Array2, s};
use microscale::{Format, Quantizer, ScaleRule};

use crate::products::{self, COPIES, Inputs, Layer, ROW_LEN, repeated};
use crate::timing::{row, wanted};
use crate::{SIDE, quantize, weights};

/// The rows of `SIDE` values, or of a matrix's weights, that fit the second-level cache.
const CACHED_ROWS: usize = 8;
const CACHED_WEIGHT_ROWS: usize = 64;

pub fn run() {
    let singles = weights(SIDE, SIDE);
    tensors("bf16", &singles.mapv(bf16::from_f32));
    tensors("f32", &singles);

    let dense = weights(SIDE, ROW_LEN);
    for &format in Format::ALL {
        for inputs in [Inputs::Mxint8, Inputs::F32] {
            let name = format!("in cache: {}", products::name(format, inputs, 1));
            if wanted(&name) {
                let matrix = repeated(format, &dense, COPIES);
                let cached = matrix.slice_outer(0..CACHED_WEIGHT_ROWS).unwrap();
                let mut layer = Layer::new(&cached, dense.slice(s![..1, ..]), inputs);
                layer.run();
                let work =
                    || (0..COPIES * SIDE / CACHED_WEIGHT_ROWS).for_each(|_| layer.multiply());
                row(&name, "read", || products::read(&matrix), work);
            }
        }
    }
}

fn tensors<T: Float>(float: &str, dense: &Array2<T>) {
    let values = dense.as_slice().unwrap();
    let mut copied = values.to_vec();
    let mut copy = || black_box(&mut copied).copy_from_slice(values);
    let cached = dense.slice(s![..CACHED_ROWS, ..]).to_owned();
    let [mxfp4, nvfp4] =
        [Format::MXFP4, Format::NVFP4].map(|format| Quantizer::new(format).tensor_amax(0.1));
    let stochastic = Rounding::Stochastic { seed: 1 };
    for (name, quantizer) in [
        ("mxfp4", mxfp4),
        ("mxfp4 stochastic", mxfp4.rounding(stochastic)),
        ("nvfp4", nvfp4),
        ("nvfp4 stochastic", nvfp4.rounding(stochastic)),
        ("nvfp4 mse", nvfp4.scale_rule(ScaleRule::Mse)),
    ] {
        let mut tensor = quantize(quantizer, &cached);
        let work = || {
            (0..SIDE / CACHED_ROWS)
                .for_each(|_| quantizer.quantize_into(&cached, &mut tensor).unwrap())
        };
        row(&format!("in cache: quantize {float} to {name}"), "copy", &mut copy, work);
    }

    // Of NVFP4's second pass, only the loads and stores: 4.5 bits out for each value in.
    let bytes: &[u8] = bytemuck::cast_slice(values);
    let mut planes = vec![[0_u8; 9 * 16]; values.len() / 256];
    let traffic = || {
        products::read_bytes(bytes);
        for (from, to) in bytes.chunks_exact(256 * size_of::<T>()).zip(black_box(&mut planes)) {
            *to = [from.iter().step_by(64).fold(0, |sum, byte| sum ^ byte); _];
        }
    };
    row(&format!("memory alone: quantize {float} to nvfp4"), "copy", &mut copy, traffic);
}

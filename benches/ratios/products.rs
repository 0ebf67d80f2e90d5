//! Products, with the preparation of their inputs.

use std::hint::black_box;

use microscale::ndarray::linalg::general_mat_mul;
use microscale::ndarray::{Array2, ArrayView2, s};
use microscale::{Batch, Format, MxTensor, Quantizer};

use crate::timing::{Pools, row, wanted};
use crate::{SIDE, quantize, weights};

pub const ROW_LEN: usize = 4096;
/// So many copies of a matrix are out of every cache.
pub const COPIES: usize = 16;

pub fn run(pools: &Pools) {
    let dense = weights(SIDE, ROW_LEN);
    short_rows(pools, &dense);
    for &format in Format::ALL {
        let names = [Inputs::F32, Inputs::Mxint8]
            .map(|inputs| [1, 4, 16, 256].map(|rows| name(format, inputs, rows)));
        if !names.as_flattened().iter().any(|name| wanted(&format!("threads: {name}"))) {
            continue;
        }
        let matrix = repeated(format, &dense, COPIES);
        for inputs in [Inputs::F32, Inputs::Mxint8] {
            let layer = |rows: usize| Layer::new(&matrix, dense.slice(s![..rows, ..]), inputs);
            let mut single = layer(1);
            pools.one.install(|| row(&single.name(), "read", || read(&matrix), || single.run()));
            for mut layer in [4, 16].map(layer) {
                pools
                    .one
                    .install(|| row(&layer.name(), "one row", || single.run(), || layer.run()));
            }
            if format == Format::MXFP4 {
                for mut layer in [1, 16].map(layer) {
                    pools.speedup(&layer.name(), || layer.run());
                }
                large_batch(pools, &dense, inputs);
            }
        }
    }
}

/// As in a small model, where the work for each row weighs more.
fn short_rows(pools: &Pools, dense: &Array2<f32>) {
    let name = "product mxfp4 by mxint8, 1 short row";
    if wanted(name) {
        let dense = dense.slice(s![.., ..960]).to_owned();
        let matrix = repeated(Format::MXFP4, &dense, 4 * COPIES);
        let mut layer = Layer::new(&matrix, dense.slice(s![..1, ..]), Inputs::Mxint8);
        pools.one.install(|| row(name, "read", || read(&matrix), || layer.run()));
    }
}

fn large_batch(pools: &Pools, dense: &Array2<f32>, inputs: Inputs) {
    let matrix = repeated(Format::MXFP4, dense, 1);
    let x = dense.slice(s![..256, ..]);
    let mut layer = Layer::new(&matrix, x, inputs);
    let mut y = layer.y.clone();
    let gemm = || general_mat_mul(1.0, &x, &dense.t(), 0.0, black_box(&mut y));
    pools.one.install(|| row(&layer.name(), "dense GEMM", gemm, || layer.run()));
    pools.speedup(&layer.name(), || layer.run());
}

pub fn repeated(format: Format, dense: &Array2<f32>, times: usize) -> MxTensor {
    let once = quantize(Quantizer::new(format), dense);
    let shape = [times * dense.nrows(), dense.ncols()];
    let elements = once.element_bytes().repeat(times);
    let scales = once.scale_bytes().repeat(times);
    MxTensor::from_planes(format, &shape, elements, scales).unwrap()
}

pub fn read(tensor: &MxTensor) {
    read_bytes(tensor.element_bytes());
    read_bytes(tensor.scale_bytes());
}

/// Reads every byte once, as fast as the processor can.
pub fn read_bytes(bytes: &[u8]) {
    use fearless_simd::{Level, dispatch};
    black_box(
        dispatch!(Level::new(), _ => black_box(bytes).iter().fold(0, |sum, byte| sum ^ byte)),
    );
}

#[derive(Clone, Copy)]
pub enum Inputs {
    F32,
    Mxint8,
}

/// A layer with its own buffers, as an engine holds it.
pub struct Layer<'a> {
    weights: &'a MxTensor,
    x: ArrayView2<'a, f32>,
    inputs: Inputs,
    batch: Batch,
    y: Array2<f32>,
}

impl<'a> Layer<'a> {
    pub fn new(weights: &'a MxTensor, x: ArrayView2<'a, f32>, inputs: Inputs) -> Self {
        let y = Array2::zeros((x.nrows(), weights.shape()[0]));
        Self { weights, x, inputs, batch: Batch::new(), y }
    }

    fn name(&self) -> String {
        name(self.weights.format(), self.inputs, self.x.nrows())
    }

    pub fn run(&mut self) {
        match self.inputs {
            Inputs::F32 => self.batch.assign(&self.x),
            Inputs::Mxint8 => self.batch.assign_mxint8(&self.x),
        }
        self.multiply();
    }

    pub fn multiply(&mut self) {
        self.weights.linear_into(&self.batch, black_box(&mut self.y)).unwrap();
    }
}

pub fn name(format: Format, inputs: Inputs, rows: usize) -> String {
    let inputs = match inputs {
        Inputs::F32 => "f32",
        Inputs::Mxint8 => "mxint8",
    };
    format!("product {format} by {inputs}, {rows} rows")
}

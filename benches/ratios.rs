//! Every hot path, as a ratio to a baseline that is timed in turn with it, on one thread.
//!
//! `cargo bench` runs all; `cargo bench -- WORD...` runs the rows whose names have every word.

use std::hint::black_box;
use std::sync::Mutex;
use std::time::Instant;

use microscale::element::{E2M1, E4M3, E5M2Fnuz, E8M0, Element, Float, Int8, Rounding};
use microscale::half::{bf16, f16};
use microscale::ndarray::linalg::general_mat_mul;
use microscale::ndarray::{Array2, ArrayView2, Axis, concatenate, s};
use microscale::{Batch, Format, MxTensor, Quantizer, ScaleRule, cast};
use rayon::{ThreadPool, ThreadPoolBuilder};

const SIDE: usize = 8192;
const ROUNDS: usize = 9;

fn wanted(name: &str) -> bool {
    std::env::args().skip(1).filter(|word| !word.starts_with("--")).all(|word| name.contains(&word))
}

/// Prints the best time of `work` over the best time of `baseline`.
fn row(name: &str, against: &str, mut baseline: impl FnMut(), mut work: impl FnMut()) {
    if !wanted(name) {
        return;
    }
    let time = |run: &mut dyn FnMut()| {
        let start = Instant::now();
        run();
        start.elapsed().as_secs_f64() * 1e3
    };
    let (mut base, mut own) = (f64::MAX, f64::MAX);
    for _ in 0..ROUNDS {
        base = base.min(time(&mut baseline));
        own = own.min(time(&mut work));
        // A second is long enough to measure once.
        if own > 1e3 {
            break;
        }
    }
    println!("{name:<44} {:>5.2} x {against:<12} {own:>7.2} ms", own / base);
}

/// Bell-shaped values of the size that weights have.
fn weights(rows: usize, columns: usize) -> Array2<f32> {
    let mut state = 1_u64;
    Array2::from_shape_simple_fn((rows, columns), || {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        let parts = [16, 32, 48].map(|shift| f32::from((state >> shift) as i16));
        parts.iter().sum::<f32>() / 1e6
    })
}

fn quantize(quantizer: Quantizer, values: &Array2<impl Float>) -> MxTensor {
    quantizer.quantize(values).unwrap()
}

fn pool(threads: usize) -> ThreadPool {
    ThreadPoolBuilder::new().num_threads(threads).build().unwrap()
}

fn tensors<T: Float>(float: &str, dense: &Array2<T>) {
    let (mut copied, mut decoded) = (dense.clone(), dense.clone());
    let mut copy = || {
        black_box(copied.as_slice_mut().unwrap()).copy_from_slice(dense.as_slice().unwrap());
    };
    let mut tensor = quantize(Quantizer::new(Format::MXINT8), dense);
    for &format in Format::ALL {
        let own = Quantizer::new(format);
        for (rule, quantizer) in [(" mse", own.scale_rule(ScaleRule::Mse)), ("", own)] {
            let work = || quantizer.quantize_into(dense, &mut tensor).unwrap();
            row(&format!("quantize {float} to {format}{rule}"), "copy", &mut copy, work);
        }
        let modes = [
            ("stochastic", Rounding::Stochastic { seed: 1 }),
            ("toward zero", Rounding::TowardZero),
        ];
        for (mode, rounding) in modes.into_iter().filter(|_| format.element_type().bits() == 4) {
            let work = || own.rounding(rounding).quantize_into(dense, &mut tensor).unwrap();
            row(&format!("quantize {float} to {format} {mode}"), "copy", &mut copy, work);
        }
        let name = format!("dequantize {format} to {float}");
        if wanted(&name) {
            own.quantize_into(dense, &mut tensor).unwrap();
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
    let (values, element) = (dense.as_slice().unwrap(), E::TYPE);
    let names = [format!("cast {float} to {element}"), format!("cast {element} to {float}")];
    if names.iter().any(|name| wanted(name)) {
        let (mut codes, mut decoded) = (vec![E::default(); values.len()], values.to_vec());
        cast::encode(values, &mut codes);
        row(&names[0], "copy", &mut copy, || cast::encode(values, black_box(&mut codes)));
        row(&names[1], "copy", &mut copy, || cast::decode(&codes, black_box(&mut decoded)));
    }
}

fn strides<T: Float>(float: &str, dense: &Array2<T>) {
    let quantizer = Quantizer::new(Format::MXFP4);
    let (mut plain, mut other) = (quantize(quantizer, dense), quantize(quantizer, dense));
    let cases = [
        ("transposed", quantizer, dense.t()),
        ("first axis", quantizer.block_axis(Axis(0)), dense.view()),
        ("ragged", quantizer, dense.slice(s![.., ..SIDE - 5])),
    ];
    for (case, strided, view) in cases {
        let contiguous = || quantizer.quantize_into(dense, &mut plain).unwrap();
        let work = || strided.quantize_into(&view, &mut other).unwrap();
        row(&format!("strides quantize {float} {case}"), "contiguous", contiguous, work);
    }
    let (transposed, mut a, mut b) = (plain.transposed().unwrap(), dense.clone(), dense.clone());
    let contiguous = || plain.dequantize_into(&mut a).unwrap();
    let work = || transposed.dequantize_into(&mut b).unwrap();
    row(&format!("strides dequantize {float} first axis"), "contiguous", contiguous, work);
}

/// Reads every byte once, as fast as the processor can.
fn read(tensor: &MxTensor) {
    use fearless_simd::{Level, dispatch};
    for plane in [tensor.element_bytes(), tensor.scale_bytes()] {
        black_box(
            dispatch!(Level::new(), _ => black_box(plane).iter().fold(0, |sum, byte| sum ^ byte)),
        );
    }
}

/// A layer with its own buffers, as an engine holds it.
struct Layer<'a> {
    weights: &'a MxTensor,
    x: ArrayView2<'a, f32>,
    batch: Batch,
    y: Array2<f32>,
}

impl<'a> Layer<'a> {
    fn new(weights: &'a MxTensor, x: ArrayView2<'a, f32>) -> Self {
        Self { weights, x, batch: Batch::new(), y: Array2::zeros((x.nrows(), weights.shape()[0])) }
    }

    fn by_f32(&mut self) {
        self.batch.assign(&self.x);
        self.weights.linear_into(&self.batch, black_box(&mut self.y)).unwrap();
    }

    fn by_mxint8(&mut self) {
        self.batch.quantize(&self.x);
        self.weights.linear_into(&self.batch, black_box(&mut self.y)).unwrap();
    }
}

/// A matrix that is too large for any cache.
fn repeated(format: Format, dense: &Array2<f32>, times: usize) -> MxTensor {
    let (once, shape) =
        (quantize(Quantizer::new(format), dense), [times * dense.nrows(), dense.ncols()]);
    let (elements, scales) = (once.element_bytes().repeat(times), once.scale_bytes().repeat(times));
    MxTensor::from_planes(format, &shape, elements, scales).unwrap()
}

fn products(one: &ThreadPool, two: &ThreadPool) {
    let dense = weights(8192, 4096);
    for &format in Format::ALL {
        let name =
            |operand: &str, rows: usize| format!("product {format} by {operand}, {rows} rows");
        let names =
            [1, 4, 16, 256].into_iter().flat_map(|rows| [name("f32", rows), name("mxint8", rows)]);
        if !names.into_iter().any(|name| wanted(&format!("threads: {name}"))) {
            continue;
        }
        let matrix = repeated(format, &dense, 16);
        let layer = |rows: usize| Layer::new(&matrix, dense.slice(s![..rows, ..]));
        one.install(|| {
            let mut single = layer(1);
            row(&name("f32", 1), "read", || read(&matrix), || single.by_f32());
            row(&name("mxint8", 1), "read", || read(&matrix), || single.by_mxint8());
            for rows in [4, 16] {
                let mut layer = layer(rows);
                row(&name("f32", rows), "one row", || single.by_f32(), || layer.by_f32());
                row(&name("mxint8", rows), "one row", || single.by_mxint8(), || layer.by_mxint8());
            }
        });
        if format != Format::MXFP4 {
            continue;
        }
        let small = repeated(format, &dense, 1);
        let mut large = Layer::new(&small, dense.slice(s![..256, ..]));
        let mut y = large.y.clone();
        let mut gemm = || {
            general_mat_mul(1.0, &dense.slice(s![..256, ..]), &dense.t(), 0.0, black_box(&mut y))
        };
        one.install(|| row(&name("f32", 256), "dense GEMM", &mut gemm, || large.by_f32()));
        one.install(|| row(&name("mxint8", 256), "dense GEMM", &mut gemm, || large.by_mxint8()));
        for rows in [1, 16] {
            let mut layer = layer(rows);
            speedup(&name("f32", rows), one, two, || layer.by_f32());
            speedup(&name("mxint8", rows), one, two, || layer.by_mxint8());
        }
    }
}

/// Prints how many times as fast two threads are.
fn speedup(name: &str, one: &ThreadPool, two: &ThreadPool, work: impl FnMut() + Send) {
    let work = Mutex::new(work);
    let on = |pool: &ThreadPool| pool.install(|| work.lock().unwrap()());
    row(&format!("threads: {name}"), "two threads", || on(two), || on(one));
}

/// The rows that `scripts/peers.py` has peers for, and the crates that are peers for casts.
fn beside_peers(singles: &Array2<f32>, brains: &Array2<bf16>) {
    let (values, mut decoded) = (singles.as_slice().unwrap(), singles.clone());
    let (mut copied, mut codes) = (values.to_vec(), vec![0; values.len()]);
    let mut time = |name: &str, work: &mut dyn FnMut()| {
        row(name, "copy", || black_box(&mut copied).copy_from_slice(values), work);
    };
    let [fp4, fp8] = [Format::MXFP4, Format::MXFP8_E4M3].map(Quantizer::new);
    let mut tensor = quantize(fp8, brains);
    time("quantize bf16 to mxfp8-e4m3", &mut || fp8.quantize_into(brains, &mut tensor).unwrap());
    time("quantize bf16 to mxfp4", &mut || fp4.quantize_into(brains, &mut tensor).unwrap());
    time("quantize f32 to mxfp4", &mut || fp4.quantize_into(singles, &mut tensor).unwrap());
    time("dequantize mxfp4 to f32", &mut || tensor.dequantize_into(&mut decoded).unwrap());

    let dense = weights(32768, 4096);
    let (matrix, x) =
        (quantize(fp4, &dense), Quantizer::new(Format::MXINT8).quantize(&dense.row(0)).unwrap());
    time("matvec mxfp4 by mxint8", &mut || drop(black_box(matrix.matvec_mx(&x))));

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

fn main() {
    println!("SIMD level {}", microscale::simd_level());
    let (one, two) = (pool(1), pool(2));
    if std::env::args().any(|word| word.contains("product")) {
        return products(&one, &two);
    }
    let singles = weights(SIDE, SIDE);
    if std::env::args().any(|word| word == "--peers") {
        return one.install(|| beside_peers(&singles, &singles.mapv(bf16::from_f32)));
    }
    // Each is 256 MiB, which no cache holds.
    let twice = concatenate![Axis(0), singles, singles];
    let (brains, halves) = (twice.mapv(bf16::from_f32), twice.mapv(f16::from_f32));
    drop(twice);
    one.install(|| {
        tensors("bf16", &brains);
        tensors("f16", &halves);
        tensors("f32", &singles);
        strides("bf16", &brains);
        strides("f32", &singles);
    });

    let quantizer = Quantizer::new(Format::MXFP4);
    let (mut tensor, mut decoded) = (quantize(quantizer, &brains), singles);
    for (name, quantizer) in [("", quantizer), (" mse", quantizer.scale_rule(ScaleRule::Mse))] {
        speedup(&format!("quantize bf16 to mxfp4{name}"), &one, &two, || {
            quantizer.quantize_into(&brains, &mut tensor).unwrap();
        });
    }
    speedup("dequantize mxfp4 to f32", &one, &two, || {
        tensor.dequantize_into(&mut decoded).unwrap();
    });
    products(&one, &two);
}

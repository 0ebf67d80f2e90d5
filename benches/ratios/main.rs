//! Every hot path, as a ratio to a baseline that is timed in turn with it, on one thread.
//!
//! `cargo bench` runs all; `cargo bench -- WORD...` runs the rows whose names have every word.
//! `--large` doubles the dense tensors, to 256 MiB and more, for processors with huge caches.
//! `--limits` times arithmetic and memory apart.

mod limits;
mod peers;
mod products;
mod tensors;
mod timing;

use microscale::element::Float;
use microscale::ndarray::Array2;
use microscale::{MxTensor, Quantizer};

const SIDE: usize = 8192;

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

fn main() {
    println!("SIMD level {}", microscale::simd_level());
    let pools = timing::Pools::new();
    if timing::has_flag("--peers") {
        return pools.one.install(peers::run);
    }
    if timing::has_flag("--limits") {
        return pools.one.install(limits::run);
    }
    tensors::run(&pools);
    products::run(&pools);
}

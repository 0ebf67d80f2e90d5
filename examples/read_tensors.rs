//! Runs one projection of a quantized checkpoint, in any layout, straight from its packed weights.
//!
//! `cargo run --release --example read_tensors -- [CHECKPOINT] [TENSOR]`

use microscale::ndarray::Array1;
use microscale::{Checkpoint, ErrorStats, Format, Quantizer};

fn main() -> microscale::Result<()> {
    let mut arguments = std::env::args().skip(1);
    let path = arguments.next().unwrap_or("fixtures/layouts/ct-mxfp4/model".into());
    let name = arguments.next().unwrap_or("model.layers.0.mlp.up_proj.weight".into());

    let checkpoint = Checkpoint::open(path)?;
    let weight = checkpoint.tensor(&name)?;
    println!("{name}: {} {:?}, from {}", weight.format(), weight.shape(), checkpoint.layout());

    let input = Array1::linspace(-1.0, 1.0, weight.shape()[weight.block_axis().index()]);
    let exact = weight.matvec(&input)?;
    let fast = weight.matvec_mx(&Quantizer::new(Format::MXINT8).quantize(&input)?)?;
    let snr = ErrorStats::between(&exact, &fast)?.snr_db();
    println!("{} outputs; with 8-bit activations they agree to {snr:.0} dB", exact.len());
    Ok(())
}

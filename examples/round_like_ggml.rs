//! Saves a checkpoint's matrices as MXFP4 with ggml's rounding, whose ties go toward zero.
//!
//! `cargo run --release --example round_like_ggml -- CHECKPOINT OUTPUT.safetensors`

use microscale::element::Rounding;
use microscale::{Checkpoint, Format, Quantizer};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let mut arguments = std::env::args().skip(1);
    let (source, output) =
        arguments.next().zip(arguments.next()).ok_or("needs CHECKPOINT OUTPUT")?;

    let checkpoint = Checkpoint::open(source)?;
    let quantizer = Quantizer::new(Format::MXFP4).rounding(Rounding::TiesTowardZero);
    let mut tensors = Vec::new();
    for matrix in checkpoint.tensors().iter().filter(|tensor| tensor.shape().len() == 2) {
        tensors.push((matrix.name(), quantizer.quantize(&checkpoint.array(matrix.name())?)?));
    }
    Ok(microscale::save(output, tensors.iter().map(|(name, tensor)| (*name, tensor)))?)
}

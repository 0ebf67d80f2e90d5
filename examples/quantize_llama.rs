//! Quantizes a model from Hugging Face or from a folder, and prints what that cost.
//!
//! `cargo run --release --example quantize_llama -- [MODEL] [OUTPUT] [FORMAT]`

use microscale::{Checkpoint, Format, IfExists, Plan, Target, hub};

fn main() -> microscale::Result<()> {
    let mut arguments = std::env::args().skip(1);
    let model = arguments.next().unwrap_or("HuggingFaceTB/SmolLM2-135M-Instruct".into());
    let output = arguments.next().unwrap_or("smollm2-mxfp4".into());
    let format = arguments.next().map_or(Ok(Format::MXFP4), |name| name.parse())?;

    let source = Checkpoint::open(hub::resolve(model)?)?;
    let target = Target::new(output).if_exists(IfExists::Replace);
    let report = Plan::quantize(&source, target, format)?.run()?;
    println!("{report}");
    Ok(())
}

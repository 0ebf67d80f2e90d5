//! The peer of integrations/candle's example: candle's own quantized Llama, on a GGUF.

use std::fs::File;
use std::time::Instant;

use candle_core::quantized::gguf_file::Content;
use candle_core::{Device, Tensor};
use candle_transformers::models::quantized_llama::ModelWeights;

const TOKENS: usize = 128;

fn main() -> anyhow::Result<()> {
    let mut file = File::open(std::env::args().nth(1).expect("it takes a GGUF"))?;
    let mut model = ModelWeights::from_gguf(Content::read(&mut file)?, &mut file, &Device::Cpu)?;
    let mut step = |token: u32, position| {
        let logits = model.forward(&Tensor::new(&[[token]], &Device::Cpu)?, position)?;
        logits.squeeze(0)?.argmax(0)?.to_scalar()
    };
    let mut token = step(1, 0)?;
    let start = Instant::now();
    for position in 1..TOKENS {
        token = step(token, position)?;
    }
    println!("{:.1} tokens a second", (TOKENS - 1) as f64 / start.elapsed().as_secs_f64());
    Ok(())
}

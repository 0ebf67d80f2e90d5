//! Generates text greedily from a Llama in any layout, with its weights still packed.
//!
//! ```text
//! microscale quantize HuggingFaceTB/SmolLM2-360M-Instruct packed --layout mlx --format mxfp4
//! cargo run --release -p microscale-candle --example generate -- packed "The capital of France is"
//! ```

use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Context, Result, anyhow, ensure};
use candle_core::{DType, Device, Module, Tensor};
use candle_nn::RmsNorm;
use candle_nn::kv_cache::KvCache;
use candle_nn::ops::softmax_last_dim;
use candle_nn::rotary_emb::rope;
use clap::Parser;
use microscale_candle::{Embedding, Inputs, Linear, Weights};
use serde_json::Value;
use tokenizers::Tokenizer;

/// The tokens of a prompt that are run at a time, and that the cache grows by.
const CHUNK: usize = 128;

#[derive(Parser)]
struct Arguments {
    /// A model's folder, or a GGUF.
    model: PathBuf,
    prompt: String,
    /// The most tokens to add.
    #[arg(long, default_value_t = 128)]
    tokens: usize,
    /// Needed for a GGUF [default: tokenizer.json in the model's folder]
    #[arg(long)]
    tokenizer: Option<PathBuf>,
    /// Round activations to 8 bits, which is faster.
    #[arg(long)]
    mxint8: bool,
}

#[derive(serde::Deserialize)]
struct Config {
    hidden_size: usize,
    num_hidden_layers: usize,
    num_attention_heads: usize,
    head_dim: Option<usize>,
    rms_norm_eps: f64,
    #[serde(default)]
    eos_token_id: Value,
}

struct Layer {
    attention_norm: RmsNorm,
    mlp_norm: RmsNorm,
    q: Linear,
    k: Linear,
    v: Linear,
    o: Linear,
    gate: Linear,
    up: Linear,
    down: Linear,
    cache: KvCache,
}

/// What attention needs to know of the tokens at hand.
struct Positions {
    cos: Tensor,
    sin: Tensor,
    mask: Tensor,
}

impl Layer {
    fn forward(&mut self, x: &Tensor, positions: &Positions) -> Result<Tensor> {
        let x = (x + self.attend(&x.apply(&self.attention_norm)?, positions)?)?;
        let normed = x.apply(&self.mlp_norm)?;
        let hidden = (normed.apply(&self.gate)?.silu()? * normed.apply(&self.up)?)?;
        Ok((x + hidden.apply(&self.down)?)?)
    }

    fn attend(&mut self, x: &Tensor, Positions { cos, sin, mask }: &Positions) -> Result<Tensor> {
        let (tokens, head_dim) = (x.dim(0)?, 2 * cos.dim(1)?);
        let heads = |layer: &Linear| {
            x.apply(layer)?.reshape((1, tokens, (), head_dim))?.transpose(1, 2)?.contiguous()
        };
        let q = (rope(&heads(&self.q)?, cos, sin)? / (head_dim as f64).sqrt())?;
        let (k, v) = self.cache.append(&rope(&heads(&self.k)?, cos, sin)?, &heads(&self.v)?)?;
        // The heads that share keys and values are the rows of one product.
        let scores = q.reshape((1, k.dim(1)?, (), head_dim))?.matmul(&k.t()?)?;
        let masked = scores.reshape(((), tokens, k.dim(2)?))?.broadcast_add(mask)?;
        let mixed = softmax_last_dim(&masked)?.reshape(scores.shape())?.matmul(&v)?;
        let by_token = mixed.reshape(((), tokens, head_dim))?.transpose(0, 1)?;
        Ok(by_token.reshape((tokens, ()))?.apply(&self.o)?)
    }
}

struct Llama {
    embedding: Embedding,
    layers: Vec<Layer>,
    norm: RmsNorm,
    head: Linear,
    /// RoPE's angle for each position, as one row.
    frequencies: Tensor,
    eos: Vec<u32>,
    position: usize,
}

impl Llama {
    fn new(weights: &Weights, inputs: Inputs) -> Result<Self> {
        let json: Value = serde_json::from_str(&weights.model().config_json())?;
        ensure!(json["model_type"] == "llama", "it runs Llama, not {}", json["model_type"]);
        let config: Config = serde_json::from_value(json.clone())?;

        let norm = |module: &str| -> Result<_> {
            Ok(RmsNorm::new(weights.tensor(&format!("{module}.weight"))?, config.rms_norm_eps))
        };
        let layer = |index| -> Result<_> {
            let name = |part| format!("model.layers.{index}.{part}");
            Ok(Layer {
                attention_norm: norm(&name("input_layernorm"))?,
                mlp_norm: norm(&name("post_attention_layernorm"))?,
                q: weights.linear(&name("self_attn.q_proj"))?,
                k: weights.linear(&name("self_attn.k_proj"))?,
                v: weights.linear(&name("self_attn.v_proj"))?,
                o: weights.linear(&name("self_attn.o_proj"))?,
                gate: weights.linear(&name("mlp.gate_proj"))?,
                up: weights.linear(&name("mlp.up_proj"))?,
                down: weights.linear(&name("mlp.down_proj"))?,
                cache: KvCache::new(2, CHUNK),
            })
        };
        let embedding = weights.embedding("model.embed_tokens")?;
        let pairs = config.head_dim.unwrap_or(config.hidden_size / config.num_attention_heads) / 2;

        let eos = config
            .eos_token_id
            .as_array()
            .map_or(std::slice::from_ref(&config.eos_token_id), Vec::as_slice);
        Ok(Self {
            layers: (0..config.num_hidden_layers).map(layer).collect::<Result<_>>()?,
            norm: norm("model.norm")?,
            head: match weights.contains("lm_head.weight") {
                true => weights.linear("lm_head")?,
                false => embedding.tied_head().inputs(inputs),
            },
            embedding,
            frequencies: Tensor::new(frequencies(&json, pairs)?, &Device::Cpu)?.unsqueeze(0)?,
            eos: eos.iter().filter_map(|id| Some(id.as_u64()? as u32)).collect(),
            position: 0,
        })
    }

    /// Reads more tokens, and gives the logits after the last.
    fn forward(&mut self, tokens: &[u32]) -> Result<Tensor> {
        let (start, end) = (self.position, self.position + tokens.len());
        self.position = end;
        let places = Tensor::arange(start as f32, end as f32, &Device::Cpu)?.unsqueeze(1)?;
        let angles = places.broadcast_mul(&self.frequencies)?;
        let hide =
            |query| (0..end).map(move |key| if key > query { f32::NEG_INFINITY } else { 0.0 });
        let mask =
            Tensor::from_iter((start..end).flat_map(hide), &Device::Cpu)?.reshape(((), end))?;
        let positions = Positions { cos: angles.cos()?, sin: angles.sin()?, mask };

        let mut x = Tensor::new(tokens, &Device::Cpu)?.apply(&self.embedding)?;
        for layer in &mut self.layers {
            x = layer.forward(&x, &positions)?;
        }
        Ok(self.head.forward(&x.get(tokens.len() - 1)?.apply(&self.norm)?)?)
    }

    fn next_token(&mut self, tokens: &[u32]) -> Result<u32> {
        let mut logits = None;
        for chunk in tokens.chunks(CHUNK) {
            logits = Some(self.forward(chunk)?);
        }
        Ok(logits.context("the prompt is empty")?.argmax(0)?.to_scalar()?)
    }
}

/// RoPE's frequencies, from a config of transformers 4 or 5.
fn frequencies(config: &Value, pairs: usize) -> Result<Vec<f32>> {
    let rope = &config
        [if config["rope_scaling"].is_object() { "rope_scaling" } else { "rope_parameters" }];
    let number =
        |key: &str| rope[key].as_f64().or(config[key].as_f64()).context(format!("no {key}"));
    let theta = number("rope_theta").unwrap_or(1e4);
    let frequency = |pair: usize| {
        let plain = theta.powf(-(pair as f64) / pairs as f64);
        match rope["rope_type"].as_str().or(rope["type"].as_str()) {
            None | Some("default") => Ok(plain as f32),
            Some("llama3") => {
                let turns =
                    plain * number("original_max_position_embeddings")? / std::f64::consts::TAU;
                let (low, high) = (number("low_freq_factor")?, number("high_freq_factor")?);
                let kept = ((turns - low) / (high - low)).clamp(0.0, 1.0);
                Ok((plain * (kept + (1.0 - kept) / number("factor")?)) as f32)
            }
            Some(other) => Err(anyhow!("it does not know RoPE of type {other}")),
        }
    };
    (0..pairs).map(frequency).collect()
}

fn main() -> Result<()> {
    let arguments = Arguments::parse();
    let inputs = if arguments.mxint8 { Inputs::Mxint8 } else { Inputs::Exact };
    let mut llama =
        Llama::new(&Weights::open(&arguments.model, DType::F32)?.inputs(inputs), inputs)?;
    let path = arguments.tokenizer.unwrap_or(arguments.model.join("tokenizer.json"));
    let tokenizer = Tokenizer::from_file(&path)
        .map_err(|error| anyhow!("{}: {error}; try --tokenizer", path.display()))?;
    let prompt = tokenizer.encode(&*arguments.prompt, true).map_err(anyhow::Error::from_boxed)?;

    let mut tokens = vec![llama.next_token(prompt.get_ids())?];
    let start = Instant::now();
    while let Some(last) =
        tokens.last().filter(|last| tokens.len() < arguments.tokens && !llama.eos.contains(last))
    {
        tokens.push(llama.next_token(&[*last])?);
    }
    let rate = (tokens.len() - 1) as f64 / start.elapsed().as_secs_f64();
    println!(
        "{}{}",
        arguments.prompt,
        tokenizer.decode(&tokens, true).map_err(anyhow::Error::from_boxed)?
    );
    eprintln!("{tokens:?}\n{rate:.1} tokens a second");
    Ok(())
}

#[test]
fn its_logits_are_those_of_transformers() -> Result<()> {
    let fixtures = PathBuf::from("../../fixtures/models");
    let all = candle_core::safetensors::load(fixtures.join("logits.safetensors"), &Device::Cpu)?;
    let mut llama = Llama::new(&Weights::open(fixtures.join("llama"), DType::F32)?, Inputs::Exact)?;
    let tokens: Vec<u32> = (0..50).map(|place| place * place % 283).collect();
    // The fixture has every seventh position.
    let steps = [&tokens[..1]].into_iter().chain(tokens[1..].chunks_exact(7));
    for (row, step) in steps.enumerate() {
        let gap = (llama.forward(step)? - all["llama"].get(row)?)?.abs()?.max_all()?;
        assert!(gap.to_scalar::<f32>()? < 1e-4, "{gap} in row {row}");
    }
    Ok(())
}

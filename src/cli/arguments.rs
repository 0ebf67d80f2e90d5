//! The command line.

use std::num::NonZeroUsize;
use std::path::PathBuf;

use clap::{Args, Parser, Subcommand};

use super::formats::Named;
use super::listing::Listing;
use crate::convert::Pattern;
use crate::{DenseType, Format, IfExists, Layout, ScaleRule, Target};

/// Quantize, convert and measure OCP Microscaling (MX) checkpoints.
#[derive(Parser)]
#[command(
    name = "microscale",
    version,
    after_help = "Example:\n  microscale quantize HuggingFaceTB/SmolLM2-135M-Instruct smollm2-mxfp4"
)]
pub struct Arguments {
    #[command(subcommand)]
    pub command: Command,
    /// Print one JSON object instead of text
    #[arg(long, global = true)]
    pub json: bool,
    /// Show no progress, and no summary of what was written
    #[arg(long, short, global = true)]
    pub quiet: bool,
    /// Threads to use [default: all cores]
    #[arg(long, global = true, value_name = "N")]
    pub threads: Option<NonZeroUsize>,
}

#[derive(Subcommand)]
pub enum Command {
    /// Quantize a model's linear layers and experts
    #[command(after_help = "Examples:
  microscale quantize HuggingFaceTB/SmolLM2-135M-Instruct smollm2-mxfp4
  microscale quantize ./model model.gguf --calibrate sample.txt
  microscale quantize ./model model.gguf --target-size 4.5GiB --self-calibrate
  microscale quantize ./model tuned --adapter ./lora
  microscale quantize flux.safetensors flux-nvfp4.safetensors --layout comfyui
  microscale quantize ./pipeline out --set 'text_encoder*=nvfp4'
  microscale quantize ./model out --format nvfp4 --set '*.down_proj=mxfp8' --keep '*.layers.0.*'")]
    Quantize(Quantize),
    /// Decode a quantized checkpoint to a plain one
    #[command(after_help = "Examples:
  microscale dequantize smollm2-mxfp4 smollm2-plain --dtype f32
  microscale dequantize model.gguf restored --to-transformers")]
    Dequantize(Dequantize),
    /// Write the same codes and scales in another layout
    #[command(after_help = "Example:\n  microscale convert smollm2-mxfp4 smollm2-mlx --layout mlx")]
    Convert {
        #[command(flatten)]
        paths: Paths,
        /// compressed-tensors, mlx, gpt-oss, gguf, torchao, comfyui or native [default for a .gguf OUT: gguf]
        #[arg(long, value_name = "L")]
        layout: Option<Layout>,
    },
    /// Show a checkpoint's layout, formats, shapes and sizes
    #[command(after_help = "Examples:
  microscale inspect smollm2-mxfp4
  microscale inspect smollm2-mxfp4 --all --filter '*.mlp.*'")]
    Inspect {
        /// A folder, a .safetensors, .gguf or PyTorch file, or a Hugging Face id
        source: PathBuf,
        /// Also read every scale, and count those that are NaN
        #[arg(long)]
        nan_scales: bool,
        #[command(flatten)]
        listing: Listing,
    },
    /// Tell whether a checkpoint is sound, and exit with status 1 if it is damaged
    #[command(after_help = "Example:\n  microscale check smollm2-mxfp4")]
    Check {
        /// A folder, a .safetensors, .gguf or PyTorch file, or a Hugging Face id
        source: PathBuf,
        /// List every finding, instead of the first for each kind of tensor
        #[arg(long)]
        all: bool,
    },
    /// Show the error of each kind of tensor against a reference
    #[command(
        after_help = "Example:\n  microscale compare HuggingFaceTB/SmolLM2-135M-Instruct smollm2-mxfp4 --html report.html"
    )]
    Compare(Compare),
    /// Measure perplexity and KL divergence against a reference, or of several formats side by side
    #[command(after_help = "Examples:
  microscale eval HuggingFaceTB/SmolLM2-135M-Instruct smollm2-mxfp4 --text sample.txt --max-kl 0.5
  microscale eval HuggingFaceTB/SmolLM2-135M-Instruct --formats mxfp4,nvfp4,mxfp8")]
    Eval(Eval),
    /// Show all number types and formats, or one with every code
    #[command(after_help = "Example:\n  microscale formats e2m3")]
    Formats {
        /// A number type such as e4m3, or a format such as mxfp4
        name: Option<Named>,
    },
    /// Print a shell's completion script
    #[command(after_help = "Example:\n  source <(microscale completions bash)")]
    Completions { shell: clap_complete::Shell },
}

#[derive(Args)]
pub struct Quantize {
    #[command(flatten)]
    pub paths: Paths,
    /// mxfp4, mxfp6-e2m3, mxfp6-e3m2, mxfp8-e4m3, mxfp8-e5m2, mxint8 or nvfp4 [default: mxfp4, or nvfp4 for diffusers and ComfyUI]
    #[arg(long, value_name = "F")]
    pub format: Option<Format>,
    /// Merge this PEFT LoRA first: a folder or a Hugging Face id. One given as SOURCE finds its base model
    #[arg(long, value_name = "FOLDER")]
    pub adapter: Option<PathBuf>,
    /// Mix --format and wider ones so that the whole output fits, such as 85MB or 4.5GiB, and loses least
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    pub target_size: Option<u64>,
    /// Write the formats that were chosen to a JSON file, also in a dry run
    #[arg(long, value_name = "FILE")]
    pub save_recipe: Option<PathBuf>,
    /// Take the formats from such a file; other options add to it
    #[arg(long, value_name = "FILE", conflicts_with = "format")]
    pub recipe: Option<PathBuf>,
    /// compressed-tensors, mlx, gpt-oss, gguf, torchao, comfyui or native [default: what suits the model and format]
    #[arg(long, value_name = "L")]
    pub layout: Option<Layout>,
    /// floor, even, ceil, rceil or mse [default: even for mxfp4, mse for other MX formats]
    #[arg(long, value_name = "R", conflicts_with = "calibration")]
    pub scale_rule: Option<ScaleRule>,
    /// Leave matching tensors dense; among --keep and --set, the last match wins
    #[arg(long, value_name = "GLOB")]
    pub keep: Vec<String>,
    /// Give matching matrices this format, even those that are kept by default; F may be `keep`
    #[arg(long, value_name = "GLOB=F")]
    pub set: Vec<Pattern>,
    /// The type of the tensors that stay dense: bf16, f16 or f32 [default: each keeps its own]
    #[arg(long)]
    pub dtype: Option<DenseType>,
    /// Lose less, by calibrating on this text (plain, or JSON Lines with `text` or `messages`) and on some that the model samples
    #[arg(long, value_name = "FILE", group = "calibration")]
    pub calibrate: Option<PathBuf>,
    /// Calibrate on that file alone
    #[arg(long, requires = "calibrate", conflicts_with = "self_calibrate")]
    pub text_only: bool,
    /// Calibrate on text that the model samples itself
    #[arg(long, group = "calibration")]
    pub self_calibrate: bool,
    /// The most windows of 512 tokens to calibrate on [default: 24, or 30 with --target-size]
    #[arg(long, value_name = "N", requires = "calibration")]
    pub windows: Option<NonZeroUsize>,
    /// The seed of the text that the model samples
    #[arg(long, default_value_t = 0, requires = "calibration")]
    pub seed: u64,
    /// Tell engines to quantize activations too, at run time (compressed-tensors; nvfp4 needs calibration)
    #[arg(long)]
    pub dynamic_activations: bool,
}

#[derive(Args)]
pub struct Dequantize {
    #[command(flatten)]
    pub paths: Paths,
    /// Merge this PEFT LoRA first: a folder or a Hugging Face id
    #[arg(long, value_name = "FOLDER")]
    pub adapter: Option<PathBuf>,
    /// The type of the decoded or merged tensors: bf16, f16 or f32; others stay as they are [default: the config's, else bf16]
    #[arg(long)]
    pub dtype: Option<DenseType>,
    /// Give a GGUF or mlx-lm checkpoint the names, config and tokenizer that transformers loads
    #[arg(long)]
    pub to_transformers: bool,
}

#[derive(Args)]
pub struct Compare {
    /// The original: a folder, a file or a Hugging Face id
    pub reference: PathBuf,
    /// The checkpoint to judge
    pub candidate: PathBuf,
    #[command(flatten)]
    pub listing: Listing,
    /// Also write a self-contained page
    #[arg(long, value_name = "FILE")]
    pub html: Option<PathBuf>,
    /// Replace that page if it exists
    #[arg(long, requires = "html")]
    pub force: bool,
}

#[derive(Args)]
pub struct Eval {
    /// The original: a folder, a file or a Hugging Face id
    pub reference: PathBuf,
    /// The checkpoint to judge
    #[arg(required_unless_present = "formats")]
    pub candidate: Option<PathBuf>,
    /// Judge the original rounded to each of these formats instead, and write nothing
    #[arg(long, value_name = "F,..", value_delimiter = ',', conflicts_with_all = ["candidate", "max_kl"])]
    pub formats: Vec<Format>,
    /// Plain text, or JSON Lines with `text` or `messages` [default: text that the original samples]
    #[arg(long, value_name = "FILE")]
    pub text: Option<PathBuf>,
    /// How many windows to score, from the start of the text
    #[arg(long, value_name = "N", default_value = "8")]
    pub windows: NonZeroUsize,
    /// The tokens in each window
    #[arg(long, value_name = "N", default_value_t = 512, value_parser = clap::value_parser!(u32).range(2..))]
    pub window_len: u32,
    /// Exit with status 1 if the mean KL divergence is above this
    #[arg(long, value_name = "X", value_parser = parse_limit)]
    pub max_kl: Option<f64>,
}

#[derive(Args)]
pub struct Paths {
    /// A folder, a .safetensors, .gguf or PyTorch file, or a Hugging Face id (org/name[/path][@revision])
    pub source: PathBuf,
    /// A folder, or one file if it ends in .safetensors or .gguf
    pub out: PathBuf,
    /// Replace the checkpoint at OUT; other files there stay
    #[arg(long)]
    pub force: bool,
    /// Keep finished work when interrupted, and go on from it
    #[arg(long)]
    pub resume: bool,
    /// Show what would be written, and write nothing
    #[arg(long)]
    pub dry_run: bool,
    /// The size of each shard, such as 500MB or 2GiB [default: 5GB in a folder; a GGUF is not split]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    pub max_shard_size: Option<u64>,
}

impl Paths {
    pub fn target(&self, layout: Option<Layout>) -> Target {
        let if_exists = if self.force { IfExists::Replace } else { IfExists::Refuse };
        let target = Target::new(&self.out).if_exists(if_exists);
        let target = self.max_shard_size.into_iter().fold(target, Target::max_shard_size);
        let target = if self.resume { target.resumable() } else { target };
        layout.into_iter().fold(target, Target::layout)
    }
}

fn parse_limit(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|&limit| limit >= 0.0).ok_or("expected a number that is not negative")
}

pub fn parse_size(text: &str) -> Result<u64, &'static str> {
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let unit = unit.to_ascii_lowercase();
    let unit = unit.strip_suffix('b').unwrap_or(&unit);
    let (prefix, base) = unit.strip_suffix('i').map_or((unit, 1000_f64), |prefix| (prefix, 1024.0));
    let power = ["", "k", "m", "g", "t"].iter().position(|&known| known == prefix);
    let bytes = number
        .trim()
        .parse::<f64>()
        .ok()
        .zip(power)
        .map(|(number, power)| number * base.powi(power as i32));
    bytes
        .filter(|&bytes| bytes >= 1.0)
        .map(|bytes| bytes as u64)
        .ok_or("expected a size such as 500MB or 2GiB")
}

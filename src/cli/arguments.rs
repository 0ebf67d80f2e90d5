//! The command line's subcommands, with their arguments, help and examples, as clap declares them.

use std::num::NonZeroUsize;
use std::path::PathBuf;

use clap::{Parser, Subcommand};

use super::formats::Named;
use super::options::{Compare, Convert, Dequantize, Eval, Listing, Quantize};
use crate::Encoding;

/// Quantize, convert and measure OCP Microscaling (MX) checkpoints.
#[derive(Parser)]
#[command(
    name = "microscale",
    version,
    after_help = "Example:\n  microscale quantize HuggingFaceTB/SmolLM2-135M-Instruct smollm2-nvfp4"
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
  microscale quantize HuggingFaceTB/SmolLM2-135M-Instruct smollm2-mxfp4 --format mxfp4
  microscale quantize ./model model-b200 --gpu blackwell
  microscale quantize ./model model.gguf --calibrate sample.txt
  microscale quantize ./model model.gguf --target-size 4.5GiB --self-calibrate
  microscale quantize ./model 'model-{bits}.gguf' --bits 5,6.5
  microscale quantize ./model tuned --adapter ./lora
  microscale quantize flux.safetensors flux-nvfp4.safetensors --layout comfyui
  microscale quantize ./pipeline out --set 'text_encoder*=nvfp4'
  microscale quantize ./model out --format nvfp4 --set '*.down_proj=mxfp8' --keep '*.layers.0.*'")]
    Quantize {
        /// A folder, a .safetensors, .gguf or PyTorch file, or a Hugging Face id (org/name[/path][@revision])
        source: PathBuf,
        #[command(flatten)]
        options: Box<Quantize>,
        /// Merge this PEFT LoRA first: a folder or a Hugging Face id. One given as SOURCE finds its base model
        #[arg(long, value_name = "FOLDER")]
        adapter: Option<PathBuf>,
    },
    /// Decode a quantized checkpoint to a plain one
    #[command(after_help = "Examples:
  microscale dequantize smollm2-mxfp4 smollm2-plain --dtype f32
  microscale dequantize model.gguf restored --to-transformers")]
    Dequantize {
        /// A folder, a .safetensors, .gguf or PyTorch file, or a Hugging Face id (org/name[/path][@revision])
        source: PathBuf,
        #[command(flatten)]
        options: Dequantize,
        /// Merge this PEFT LoRA first: a folder or a Hugging Face id. One given as SOURCE finds its base model
        #[arg(long, value_name = "FOLDER")]
        adapter: Option<PathBuf>,
    },
    /// Write the same codes and scales in another layout
    #[command(after_help = "Example:\n  microscale convert smollm2-mxfp4 smollm2-mlx --layout mlx")]
    Convert {
        /// A folder, a .safetensors, .gguf or PyTorch file, or a Hugging Face id (org/name[/path][@revision])
        source: PathBuf,
        #[command(flatten)]
        options: Convert,
    },
    /// Show a checkpoint's layout, formats, shapes and sizes
    #[command(after_help = "Examples:
  microscale inspect smollm2-mxfp4
  microscale inspect smollm2-mxfp4 --all --filter '*.mlp.*'")]
    Inspect {
        /// A folder, a .safetensors, .gguf or PyTorch file, or a Hugging Face id
        source: PathBuf,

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
    Compare {
        /// The original: a folder, a file or a Hugging Face id
        reference: PathBuf,
        /// The checkpoint to judge
        candidate: PathBuf,
        #[command(flatten)]
        options: Compare,
    },
    /// Measure perplexity and KL divergence against a reference, or of several formats side by side
    #[command(after_help = "Examples:
  microscale eval HuggingFaceTB/SmolLM2-135M-Instruct smollm2-mxfp4 --text sample.txt --max-kl 0.5
  microscale eval HuggingFaceTB/SmolLM2-135M-Instruct --formats mxfp4,nvfp4,mxfp8")]
    Eval {
        /// The original: a folder, a file or a Hugging Face id
        reference: PathBuf,
        /// The checkpoints to judge; several share one table
        #[arg(required_unless_present = "formats", value_name = "CANDIDATE")]
        candidates: Vec<PathBuf>,
        #[command(flatten)]
        options: Eval,
        /// Judge the original rounded to each of these formats instead, and write nothing
        #[arg(long, value_name = "F,..", value_delimiter = ',', conflicts_with_all = ["candidates", "max_kl"])]
        formats: Vec<Encoding>,
        /// With --formats, round the inputs of quantized layers too
        #[arg(long, conflicts_with = "candidates")]
        dynamic_activations: bool,
        /// Exit with status 1 if the mean KL divergence is above this
        #[arg(long, value_name = "X", value_parser = parse_limit)]
        max_kl: Option<f64>,
    },
    /// Show the number types and block formats, or one with every code
    #[command(after_help = "Example:\n  microscale formats e2m3")]
    Formats {
        /// A number type such as e4m3, or a format such as mxfp4
        name: Option<Named>,
    },
    /// Print a shell's completion script
    #[command(after_help = "Example:\n  source <(microscale completions bash)")]
    Completions { shell: clap_complete::Shell },
}

fn parse_limit(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|&limit| limit >= 0.0).ok_or("expected a number that is not negative")
}

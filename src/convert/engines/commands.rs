//! The POSIX shell command that loads an output in each engine, for the report's "Next" line.

use serde_json::Value;

use super::Written;
use super::table::{ConfigOption, Loading};
use crate::family::modules::loading_class;

impl ConfigOption {
    pub fn argument(self) -> String {
        format!("quantization_config={}(dequantize=True)", self.class)
    }
}

pub(super) fn transformers(written: &Written<'_>, loading: &Loading) -> String {
    let class = loading_class(written.config());
    let path = python_text(&written.path);
    let (imports, arguments) = match loading.option {
        Some(option) => {
            (format!("{class}, {}", option.class), format!("{path}, {}", option.argument()))
        }
        None => (class.to_owned(), path),
    };
    python(&format!(
        "from transformers import {imports}; model = {class}.from_pretrained({arguments})"
    ))
}

pub(super) fn sentence_transformers(written: &Written<'_>, _: &Loading) -> String {
    let class = written.model.sentence_class.unwrap_or_default();
    let path = python_text(&written.path);
    python(&format!("from sentence_transformers import {class}; model = {class}({path})"))
}

pub(super) fn diffusers(written: &Written<'_>) -> String {
    let is_pipeline = !written.model.components.is_empty();
    let (class, name) =
        if is_pipeline { ("DiffusionPipeline", "pipe") } else { ("AutoModel", "model") };
    let path = python_text(&written.path);
    python(&format!(
        "import torch; from diffusers import {class}; {name} = {class}.from_pretrained({path}, torch_dtype=torch.bfloat16)"
    ))
}

pub(super) fn vllm(written: &Written<'_>, loading: &Loading) -> String {
    server("vllm serve", written, loading)
}

pub(super) fn sglang(written: &Written<'_>, loading: &Loading) -> String {
    server("python -m sglang.launch_server --model-path", written, loading)
}

fn server(program: &str, written: &Written<'_>, loading: &Loading) -> String {
    [&[format!("{program} {}", quoted(&written.path))], &loading.flags[..]].concat().join(" ")
}

pub(super) fn mlx_lm(written: &Written<'_>, _: &Loading) -> String {
    // Generating with dense experts would fail on a CPU, so this only loads.
    if written.has_dense_experts() {
        let path = python_text(&written.path);
        return python(&format!("from mlx_lm import load; model, tokenizer = load({path})"));
    }
    format!("mlx_lm.generate --model {} --prompt Hello --max-tokens 32", quoted(&written.path))
}

/// One turn of a chat if the model has a template, and else a completion.
pub(super) fn llama_cpp(written: &Written<'_>, loading: &Loading) -> String {
    let command =
        format!("llama-completion -m {} -p Hello -n 32 --jinja -st", quoted(&written.path));
    [&[command], &loading.flags[..]].concat().join(" ")
}

pub(super) fn inspect(written: &Written<'_>) -> String {
    format!("microscale inspect {}", quoted(&written.path))
}

fn python(code: &str) -> String {
    format!("python -c {}", quoted(code))
}

/// Python reads a JSON string as the same text.
fn python_text(text: &str) -> String {
    Value::from(text).to_string()
}

pub(in crate::convert) fn quoted(word: &str) -> String {
    shlex::Quoter::new()
        .allow_nul(true)
        .quote(word)
        .expect("it allows every character")
        .into_owned()
}

//! The names and hyperparameters that llama.cpp wants for its `llama` architecture.

use crate::checkpoint::layout::Labels;
use crate::container::gguf::Value;
use crate::container::{Part, Scalar};
use crate::error::{Locate, Result, ensure, error};
use crate::family::architecture::Architecture;
use crate::family::{Config, View};

const OUTER_NAMES: [(&str, &str); 3] =
    [("model.embed_tokens", "token_embd"), ("model.norm", "output_norm"), ("lm_head", "output")];

const LAYER_NAMES: [(&str, &str); 9] = [
    ("input_layernorm", "attn_norm"),
    ("self_attn.q_proj", "attn_q"),
    ("self_attn.k_proj", "attn_k"),
    ("self_attn.v_proj", "attn_v"),
    ("self_attn.o_proj", "attn_output"),
    ("post_attention_layernorm", "ffn_norm"),
    ("mlp.gate_proj", "ffn_gate"),
    ("mlp.up_proj", "ffn_up"),
    ("mlp.down_proj", "ffn_down"),
];

pub(super) fn check(config: &Config, views: &[View]) -> Result<()> {
    let found = config.model_type();
    let is_llama = ["llama", "mistral"].contains(&found);
    ensure!(
        is_llama,
        Unsupported,
        "it is written for model types llama and mistral, not `{found}`"
    );
    let architecture = Architecture::new(config)?;
    let is_windowed =
        architecture.sliding_window.is_some_and(|window| window < architecture.context_len);
    ensure!(!is_windowed, Unsupported, "llama.cpp would ignore the config's `sliding_window`");
    let shapes: std::collections::HashMap<_, _> =
        views.iter().map(|view| (&*view.name, &*view.shape)).collect();
    architecture.check_tensors(|name| shapes.get(name).copied())
}

pub(super) fn arrange(config: &Config, views: Vec<View>) -> Result<Vec<View>> {
    let head_len = Architecture::new(config)?.head_len;
    views.into_iter().map(|view| rename(view, head_len)).collect()
}

fn rename(item: View, head_len: usize) -> Result<View> {
    let look_up = |names: &[(&str, &'static str)], module: &str| {
        names.iter().find(|row| row.0 == module).map(|row| row.1)
    };
    let rename = || {
        let (module, leaf) = item.name.rsplit_once('.')?;
        let Some(in_layers) = module.strip_prefix("model.layers.") else {
            return Some((format!("{}.{leaf}", look_up(&OUTER_NAMES, module)?), false));
        };
        let (layer, module) = in_layers.split_once('.')?;
        let own = look_up(&LAYER_NAMES, module)?;
        Some((format!("blk.{layer}.{own}.{leaf}"), ["attn_q", "attn_k"].contains(&own)))
    };
    let unknown = || error!(Unsupported, "llama.cpp's llama has no place for it");
    let (name, is_rotated) = rename().ok_or_else(unknown).in_tensor(&item.name)?;
    if !is_rotated {
        return Ok(item.named(name));
    }
    // ggml rotates neighbours where transformers rotates halves.
    let rows = item.along(1).ok_or_else(unknown)?;
    let halves = [0, 1].map(|half| rows.dealt(half, 2, head_len / 2));
    Ok(View::merged(&halves, 1).in_shape(rows.shape, 1).named(name))
}

pub(super) fn label(config: &Config, labels: &mut Labels) -> Result<()> {
    let model = Architecture::new(config)?;
    let sizes = [
        ("block_count", model.layers),
        ("context_length", model.context_len),
        ("embedding_length", model.hidden_len),
        ("feed_forward_length", model.mlp_len),
        ("attention.head_count", model.heads),
        ("attention.head_count_kv", model.kv_heads),
        ("attention.key_length", model.head_len),
        ("attention.value_length", model.head_len),
        ("rope.dimension_count", model.head_len),
        ("vocab_size", model.vocabulary_len),
    ];
    let reals = [
        ("rope.freq_base", model.rope.base),
        ("attention.layer_norm_rms_epsilon", model.norm_epsilon),
    ];
    let sizes = sizes.map(|(key, size)| (key, Value::U32(size as u32)));
    let values = sizes.into_iter().chain(reals.map(|(key, real)| (key, Value::F32(real as f32))));
    labels.gguf_keys.push(("general.architecture".into(), Value::String("llama".into())));
    labels.gguf_keys.extend(values.map(|(key, value)| (format!("llama.{key}"), value)));

    let stretches: Vec<_> =
        model.rope.pairs(model.head_len).map(|pair| pair.stretch as f32).collect();
    if stretches.iter().any(|&stretch| stretch != 1.0) {
        labels
            .derived
            .push((Part::new("rope_freqs.weight", Scalar::F32, [stretches.len()]), stretches));
    }
    Ok(())
}

//! Gemma 4, whose layers of full attention have larger heads, and whose last layers may share the
//! keys and values of earlier ones.

use serde_json::{Value, json};

use super::gemma::{LOGIT_CAP, SANDWICH_NORMS};
use crate::error::{Result, ensure};
use crate::family::ggml::keys::Key;
use crate::family::ggml::keys::Kind::{Count, Size};
use crate::family::ggml::names::ROPE_TABLES;
use crate::family::ggml::parts::*;
use crate::family::ggml::restore::{KEYS_AS_VALUES, in_layer, set_layer_types};
use crate::family::ggml::rules::{Names, Part, module, parameter};
use crate::family::ggml::{Ggml, GgmlModel, Settings};
use crate::family::{Config, is_off};

const KINDS: [&str; 2] = ["sliding_attention", "full_attention"];
const PATTERN: &str = "attention.sliding_window_pattern";
const KV_HEADS: &str = "attention.head_count_kv";
/// A frequency that is divided by this leaves its pair unturned.
const STILL: f32 = 1e30;
const MIXTURE: &[Key] = &[
    Key(Size, "expert_count", "num_experts"),
    Key(Size, "expert_used_count", "top_k_experts"),
    EXPERT_LEN,
];

const QUERIES: Part = ("self_attn.", &[QUERY, module("q_norm", "attn_q_norm"), OUTPUT]);
/// A layer that shares another's cache has none of these.
const KEYS: Part = ("self_attn.", &[KEY, module("k_norm", "attn_k_norm"), VALUE.optional()]);
const SCALAR: Part = ("", &[parameter("layer_scalar", "layer_output_scale.weight")]);
const ROUTED: Part = ("", &experts("router.proj"));
const PER_LAYER_EMBEDDING: Part = (
    "",
    &[
        module("embed_tokens_per_layer", "per_layer_token_embd"),
        module("per_layer_model_projection", "per_layer_model_proj").sensitive(),
        module("per_layer_projection_norm", "per_layer_proj_norm"),
    ],
);
const PER_LAYER_INPUT: Part = (
    "",
    &[
        module("per_layer_input_gate", "inp_gate"),
        module("per_layer_projection", "proj"),
        module("post_per_layer_input_norm", "post_norm"),
    ],
);
const BESIDE_EXPERTS: Part = (
    "",
    &[
        parameter("router.scale", "ffn_gate_inp.scale"),
        parameter("router.per_expert_scale", "ffn_down_exps.scale"),
        module("pre_feedforward_layernorm_2", "pre_ffw_norm_2"),
        module("post_feedforward_layernorm_1", "post_ffw_norm_1"),
        module("post_feedforward_layernorm_2", "post_ffw_norm_2"),
    ],
);

pub(super) const GEMMA_4: Ggml = Ggml {
    architecture: "gemma4",
    model_types: &["gemma4_text", "gemma4"],
    class: "Gemma4ForCausalLM",
    names: Names {
        outer: &[OUTER, PER_LAYER_EMBEDDING],
        ..layers(&[
            SANDWICH_NORMS,
            QUERIES,
            KEYS,
            MLP,
            ROUTED,
            BESIDE_EXPERTS,
            PER_LAYER_INPUT,
            SCALAR,
        ])
    },
    fuses_experts: true,
    defaults: r#"{"head_dim": 256, "global_head_dim": 512, "num_key_value_heads": 4,
        "max_position_embeddings": 131072, "tie_word_embeddings": true, "sliding_window": 512,
        "hidden_size_per_layer_input": 256, "rope_local_base_freq": 10000.0, "rope_parameters":
        {"full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1000000.0}}}"#,
    assumes: r#"{"hidden_activation": "gelu_pytorch_tanh"}"#,
    keys: &[
        MLP_LEN,
        LOGIT_CAP,
        &[
            Key(Size, "attention.sliding_window", "sliding_window"),
            Key(Count, "attention.shared_kv_layers", "num_kv_shared_layers"),
            Key(Count, "embedding_length_per_layer_input", "hidden_size_per_layer_input"),
            Key(Count, "expert_used_count", "top_k_experts"),
        ],
    ],
    slides: true,
    prepare,
    write,
    restore,
    ..PLAIN
};

/// Gives the usual keys the values of the layers with full attention, as llama.cpp has them.
fn prepare(settings: &mut Config) -> Result<()> {
    let (stated, layers) = (settings.clone(), settings.size("num_hidden_layers", None)?);
    let is_full = |layer: usize| {
        let kind = stated.get("layer_types").get(layer);
        layer + 1 == layers || kind.map_or(layer % 6 == 5, |kind| kind == KINDS[1])
    };
    set_layer_types(settings, |layer| KINDS[usize::from(is_full(layer))])?;

    let mut global = json!({"head_dim": stated.get("global_head_dim")});
    if !is_off(stated.get("attention_k_eq_v")) {
        global["num_key_value_heads"] = stated.get("num_global_key_value_heads").clone();
    }
    if let Some(own) = stated.get("per_layer_config").as_object() {
        let of_layer =
            |layer| own.iter().find(|(key, _)| key.parse() == Ok(layer)).map(|(_, own)| own);
        global = of_layer(layers - 1).cloned().unwrap_or_default();
        let is_known = |key: &String| ["head_dim", "num_key_value_heads"].contains(&&**key);
        ensure!(
            (0..layers)
                .all(|layer| of_layer(layer) == of_layer(layers - 1).filter(|_| is_full(layer)))
                && global.as_object().is_none_or(|own| own.keys().all(is_known)),
            Unsupported,
            "llama.cpp takes `per_layer_config` to give only other heads to all layers of full attention"
        );
    }
    for (key, sliding) in
        [("head_dim", "sliding_head_dim"), ("num_key_value_heads", "sliding_kv_heads")]
    {
        settings.set(sliding, stated.get(key).clone());
        settings
            .set(key, if global[key].is_null() { stated.get(key) } else { &global[key] }.clone());
    }
    let mut rope = stated.get("rope_parameters").clone();
    if rope["full_attention"]["rope_type"] == "proportional" {
        settings.set("proportional", rope["full_attention"].clone());
        rope["full_attention"]["rope_type"] = "default".into();
    }
    settings.set("rope_parameters", rope);
    Ok(())
}

fn write(model: &GgmlModel, settings: &mut Settings) -> Result<()> {
    let stated = |key| model.settings.get(key);
    ensure!(
        stated("use_bidirectional_attention") != "all",
        Unsupported,
        "llama.cpp attends causally, whatever `use_bidirectional_attention` is"
    );
    let slides: Vec<_> =
        model.layer_kinds(&[&KINDS[..1], &KINDS[1..]])?.iter().map(|&kind| kind == 0).collect();
    let shared = model.settings.size("num_kv_shared_layers", None).unwrap_or(0);
    let own = &slides[..model.layers.saturating_sub(shared)];
    ensure!(
        own.len() >= 2 && (shared == 0 || own.ends_with(&[true, false])),
        Unsupported,
        "llama.cpp needs a sliding and then a full layer just before the `num_kv_shared_layers`"
    );
    for key in
        ["attention.key_length_swa", "attention.value_length_swa", "rope.dimension_count_swa"]
    {
        settings.set(key, model.size("sliding_head_dim")?);
    }
    let kv_heads = [model.size("num_key_value_heads")?, model.size("sliding_kv_heads")?];
    if kv_heads[0] != kv_heads[1] {
        settings.set(
            KV_HEADS,
            Value::from_iter(slides.iter().map(|&slides| kv_heads[usize::from(slides)])),
        );
    }
    if !is_off(stated("use_double_wide_mlp")) {
        let len = model.size("intermediate_size")?;
        let each = (0..model.layers).map(|layer| if layer < own.len() { len } else { 2 * len });
        settings.set("feed_forward_length", Value::from_iter(each));
    }
    settings.set(PATTERN, slides);
    settings.keys.remove_in_text("expert_used_count");
    if !is_off(stated("enable_moe_block")) {
        settings.copy(&model.settings, MIXTURE)?;
    }

    let [share, factor] = ["partial_rotary_factor", "factor"]
        .map(|key| stated("proportional")[key].as_f64().unwrap_or(1.0));
    let pairs = model.size("head_dim")? / 2;
    let turned = (share * pairs as f64) as usize;
    settings.tables.push((
        ROPE_TABLES[0],
        (0..pairs).map(|pair| if pair < turned { factor as f32 } else { STILL }).collect(),
    ));
    Ok(())
}

fn restore(keys: &Config, config: &mut Config) -> Result<()> {
    let last = config.size("num_hidden_layers", None)? - 1;
    set_layer_types(config, |layer| KINDS[usize::from(keys.get(PATTERN)[layer] != true)])?;
    let sliding = (0..last).find(|&layer| keys.get(PATTERN)[layer] == true).unwrap_or(last);
    let global = json!({"head_dim": keys.get("attention.key_length"), "num_key_value_heads": in_layer(keys, KV_HEADS, last)});
    let full_layers = (0..=last).filter(|&layer| keys.get(PATTERN)[layer] != true);
    config.set(
        "per_layer_config",
        full_layers.map(|layer| (layer.to_string(), global.clone())).collect(),
    );
    config.set("head_dim", keys.get("attention.key_length_swa").clone());
    config.set("num_key_value_heads", in_layer(keys, KV_HEADS, sliding).clone());
    config.set("attention_k_eq_v", keys.get(KEYS_AS_VALUES).clone());

    let [first_len, last_len] = [0, last].map(|layer| in_layer(keys, "feed_forward_length", layer));
    config.set("intermediate_size", first_len.clone());
    config.set("use_double_wide_mlp", (first_len != last_len).into());
    config.set("vocab_size_per_layer_input", keys.get("vocab_size").clone());
    config.set("enable_moe_block", (!is_off(keys.get("expert_count"))).into());
    MIXTURE.iter().for_each(|key| key.restore(keys, config));

    let table: Vec<f32> =
        serde_json::from_value(keys.get(ROPE_TABLES[0]).clone()).unwrap_or_default();
    let turned = table.iter().filter(|&&factor| factor < STILL).count();
    ensure!(
        turned > 0 && config.get("rope_scaling")["rope_type"] == "default",
        Unsupported,
        "its RoPE is not Gemma 4's"
    );
    let rope = json!({
        "sliding_attention": {"rope_type": "default", "rope_theta": keys.get("rope.freq_base_swa").as_f64().unwrap_or(10_000.0)},
        "full_attention": {
            "rope_type": "proportional",
            "rope_theta": config.get("rope_theta"),
            "partial_rotary_factor": turned as f64 / table.len() as f64,
            "factor": table[0],
        },
    });
    config.set("rope_parameters", rope);
    ["rope_theta", "rope_scaling"].into_iter().for_each(|key| config.remove_in_text(key));
    Ok(())
}

//! Completes `config.json` for mlx-lm, and decides whether mlx-lm would run the model correctly.

use serde_json::Value;

use super::names::splits_shared_mlp;
use crate::family::architecture::{sliding_window, sliding_window_period};
use crate::family::description::rename;
use crate::family::{Architecture, Config, Family, is_causal, rope};

/// Whether mlx-lm computes what transformers does.
#[derive(Debug, PartialEq)]
pub(crate) enum Verdict {
    Right,
    /// mlx-lm has no sliding window for this family, so it is right only up to that length.
    RightUpTo {
        tokens: usize,
    },
    /// mlx-lm loads the model, but computes something else.
    Wrong {
        reason: String,
    },
    /// mlx-lm is not known to load the model, or handles positions differently, quantized or not.
    Unclaimed {
        reason: String,
    },
}

/// Any real prompt exceeds a sliding window shorter than this.
const SHORTEST_IGNORABLE_WINDOW: usize = 256;

/// transformers' defaults for keys that mlx-lm needs, unless a family has others.
const DECODER_NEEDS: &str = r#"{"rms_norm_eps": 1e-6, "rope_theta": 10000.0,
    "max_position_embeddings": 2048, "attention_bias": false, "mlp_bias": false}"#;

/// Adds the keys that mlx-lm reads. It knows configs as transformers 4 wrote them, and silently
/// uses its own defaults for keys that have moved since.
pub(crate) fn complete_config(config: &mut Config, has_head: bool) {
    let Some(mlx) = Family::of_text(config).mlx else { return };
    let settings = Family::settings(config);
    let mut needed = Config::default().with_defaults(mlx.needs);
    if Family::of_text(config).decoder.is_some() {
        needed = needed.with_defaults(DECODER_NEEDS);
        // Only mlx-lm reads it.
        config.remove_in_text("rope_traditional");
    }
    Family::ignored_keys(config).into_iter().for_each(|key| config.remove_in_text(key));
    // A config may have other values under these keys than transformers takes.
    for (key, value) in derived_keys(&settings) {
        if !value.is_null() || key == "rope_scaling" {
            config.set_in_text(key, value);
        }
    }
    for (key, value) in
        settings.entries().chain(needed.entries()).filter(|(_, value)| !value.is_null())
    {
        let is_unscaled = key == "rope_scaling" && settings.get(key) == &value;
        if config.in_text(key).is_none_or(Value::is_null) && !is_unscaled {
            config.set_in_text(key, value);
        }
    }
    let is_tied = settings.get("tie_word_embeddings").as_bool().unwrap_or(!has_head);
    config.set_in_text("tie_word_embeddings", is_tied.into());
    if splits_shared_mlp(&mlx, config) {
        config.set_in_text("intermediate_size", settings.get("shared_intermediate_size").clone());
    }
    if let Some(kinds) = settings.get("layer_types").as_array() {
        let to_mlx = |kind: &Value| {
            kind.as_str().map_or(kind.clone(), |kind| rename(kind, mlx.layer_types).into())
        };
        config.set_in_text("layer_types", kinds.iter().map(to_mlx).collect());
    }
    if config.is_multimodal() {
        config.set("vocab_size", settings.get("vocab_size").clone());
    }
}

fn derived_keys(settings: &Config) -> Vec<(&'static str, Value)> {
    let rope = Value::from(rope::parameters(settings));
    let is_scaled = rope["rope_type"].as_str().is_some_and(|kind| kind != "default");
    let size = |key| settings.size(key, None).ok();
    let head_dim =
        size("hidden_size").zip(size("num_attention_heads")).map(|(all, heads)| all / heads);
    let has_period = settings.has("sliding_window_pattern");
    vec![
        ("rope_theta", rope["rope_theta"].clone()),
        ("rope_local_base_freq", rope::local_base(settings).into()),
        ("partial_rotary_factor", rope["partial_rotary_factor"].clone()),
        ("rope_scaling", is_scaled.then_some(rope).into()),
        (
            "head_dim",
            size("head_dim").or(head_dim.filter(|_| !settings.has("kv_lora_rank"))).into(),
        ),
        ("num_experts", size("num_local_experts").into()),
        ("sliding_window_pattern", sliding_window_period(settings).filter(|_| has_period).into()),
    ]
}

pub(crate) fn verdict(config: &Config) -> Verdict {
    let wrong = |reason| Verdict::Wrong { reason };
    let unclaimed = |reason| Verdict::Unclaimed { reason };
    let Some(mlx) = Family::of(config).mlx.and(Family::of_text(config).mlx) else {
        return unclaimed(format!("it is not known to run model type `{}`", config.model_type()));
    };
    if mlx.is_only_multimodal && !config.is_multimodal() {
        return unclaimed("it runs this family only within a multimodal model".into());
    }
    let settings = Family::settings(config);
    if let Some(mismatch) = settings.mismatch_with(mlx.assumes) {
        // mlx-lm fails to load a model with an extra or a missing output head.
        let verdict = if mismatch.contains("tie_word_embeddings") { unclaimed } else { wrong };
        return verdict(format!("it {mismatch}"));
    }
    if !is_causal(config) {
        return wrong("it would ignore that `is_causal` is false".into());
    } else if Family::of_text(config).decoder.is_some()
        && Architecture::is_stated(config)
        && let Err(error) = Architecture::new(config)
    {
        return wrong(error.cause().into());
    }
    let rope = rope::parameters(&settings);
    let scaling = rope.get("rope_type").and_then(Value::as_str).filter(|&kind| kind != "default");
    if let Some(kind) = scaling.filter(|kind| !mlx.rope_scalings.contains(kind)) {
        return wrong(format!("it has no rope scaling `{kind}` for this family"));
    } else if scaling.is_some() && rope.contains_key("attention_factor") {
        return wrong("it would ignore the rope scaling's `attention_factor`".into());
    } else if let Some(long) = rope.get("long_factor").filter(|_| scaling.is_some()) {
        let number = |key| rope.get(key).unwrap_or(settings.get(key)).as_f64();
        let implied =
            number("max_position_embeddings").zip(number("original_max_position_embeddings"));
        let is_implied = |factor| implied.is_some_and(|(len, original)| len / original == factor);
        if rope.get("short_factor") != Some(long) || !number("factor").is_none_or(is_implied) {
            return unclaimed(
                "it would ignore the rope scaling's `short_factor` and `factor`".into(),
            );
        }
    }
    let layers = settings.size("num_hidden_layers", None).unwrap_or(0);
    let has_full_layers = sliding_window_period(&settings).is_some_and(|period| period <= layers);
    if mlx.has_sliding_window && settings.has("sliding_window_pattern") && !has_full_layers {
        return unclaimed("it needs evenly spaced layers without a sliding window".into());
    }
    let applies_window = mlx.has_sliding_window && (has_full_layers || has_both_kinds(&settings));
    match sliding_window(&settings).filter(|_| !applies_window) {
        None => Verdict::Right,
        Some(tokens @ SHORTEST_IGNORABLE_WINDOW..) => Verdict::RightUpTo { tokens },
        Some(tokens) => {
            unclaimed(format!("it would ignore the config's `sliding_window` of {tokens}"))
        }
    }
}

fn has_both_kinds(settings: &Config) -> bool {
    let kinds = settings.get("layer_types").as_array();
    kinds.is_some_and(|kinds| kinds.array_windows().any(|[a, b]| a != b))
}

//! A config as mlx-lm reads it.

use serde_json::Value;

use crate::family::architecture::{sliding_window, window_period};
use crate::family::description::rename;
use crate::family::{Config, Family, rope};

/// Whether mlx-lm computes what transformers does.
#[derive(Debug, PartialEq)]
pub(crate) enum Verdict {
    Right,
    /// It has no sliding window for this family.
    RightUpTo {
        tokens: usize,
    },
    Wrong {
        reason: String,
    },
}

/// Below this, a window is met by any real prompt.
const SHORTEST_IGNORABLE_WINDOW: usize = 256;

/// Bounds the lists that are made from a config.
const MOST_LAYERS: usize = 1 << 16;

/// Adds the keys that mlx-lm reads. It knows configs as transformers 4 wrote them, and takes its
/// own defaults, without a word, for what has moved since.
pub(crate) fn complete_config(config: &mut Config, has_head: bool) {
    let Some(mlx) = Family::of_text(config).mlx else { return };
    let settings = Family::settings(config);
    let needed = Config::default().with_defaults(mlx.needs);
    // The first value that a key gets is the one that stays.
    let stated = settings.entries().filter(|(_, value)| !value.is_null());
    let derived = derived_keys(&settings, has_head, mlx.has_windows)
        .into_iter()
        .filter(|(_, value)| !value.is_null());
    for (key, value) in derived.chain(stated) {
        if config.in_text(key).is_none_or(Value::is_null) {
            config.set_in_text(key, value);
        }
    }
    for (key, value) in needed.entries() {
        if config.in_text(key).is_none() {
            config.set_in_text(key, value);
        }
    }
    if let Some(kinds) = settings.get("layer_types").as_array() {
        let own = |kind: &Value| {
            kind.as_str().map_or(kind.clone(), |kind| rename(kind, mlx.layer_types).into())
        };
        config.set_in_text("layer_types", kinds.iter().map(own).collect());
    }
    if config.is_multimodal() {
        config.set("vocab_size", settings.get("vocab_size").clone());
    }
}

fn derived_keys(
    settings: &Config,
    has_head: bool,
    has_windows: bool,
) -> Vec<(&'static str, Value)> {
    let rope = Value::from(rope::parameters(settings));
    let is_scaled = rope["rope_type"].as_str().is_some_and(|kind| kind != "default");
    let size = |key| settings.size(key, None).ok();
    let head_len =
        size("hidden_size").zip(size("num_attention_heads")).map(|(all, heads)| all / heads);
    let is_windowed = has_windows && sliding_window(settings).is_some();
    let has_period = settings.has("sliding_window_pattern");
    let layers = size("num_hidden_layers")
        .filter(|&layers| is_windowed && !has_period && layers <= MOST_LAYERS);
    vec![
        ("rope_theta", rope["rope_theta"].clone()),
        ("rope_local_base_freq", rope::local_base(settings).into()),
        ("partial_rotary_factor", rope["partial_rotary_factor"].clone()),
        ("rope_scaling", is_scaled.then_some(rope).into()),
        (
            "head_dim",
            size("head_dim").or(head_len.filter(|_| !settings.has("kv_lora_rank"))).into(),
        ),
        ("num_experts", size("num_local_experts").into()),
        (
            "tie_word_embeddings",
            settings.get("tie_word_embeddings").as_bool().unwrap_or(!has_head).into(),
        ),
        ("sliding_window_pattern", window_period(settings).filter(|_| has_period).into()),
        ("layer_types", layers.map(|layers| vec!["sliding_attention"; layers]).into()),
    ]
}

pub(crate) fn verdict(config: &Config) -> Verdict {
    let wrong = |reason| Verdict::Wrong { reason };
    let Some(mlx) = Family::of(config).mlx.and(Family::of_text(config).mlx) else {
        return wrong(format!("it is not known to run model type `{}`", config.model_type()));
    };
    let settings = Family::settings(config);
    if let Some(departure) = settings.departure_from(mlx.assumes) {
        return wrong(format!("it {departure}"));
    }
    let rope = rope::parameters(&settings);
    let scaling = rope.get("rope_type").and_then(Value::as_str).filter(|&kind| kind != "default");
    if let Some(kind) = scaling.filter(|kind| !mlx.rope_scalings.contains(kind)) {
        return wrong(format!("it has no rope scaling `{kind}` for this family"));
    } else if scaling.is_some() && rope.contains_key("attention_factor") {
        return wrong("it would ignore the rope scaling's `attention_factor`".into());
    } else if settings.has("sliding_window_pattern") && window_period(&settings).is_none() {
        return wrong("it needs the full layers among `layer_types` evenly spaced".into());
    }
    match sliding_window(&settings).filter(|_| !mlx.has_windows) {
        None => Verdict::Right,
        Some(tokens @ SHORTEST_IGNORABLE_WINDOW..) => Verdict::RightUpTo { tokens },
        Some(tokens) => wrong(format!("it would ignore the config's `sliding_window` of {tokens}")),
    }
}

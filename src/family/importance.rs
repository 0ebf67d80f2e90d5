//! Estimates each weight's sensitivity to quantization noise without running the model, for
//! choosing mixed precision.
//!
//! The figures are rounded from the diagonal of the Fisher information of SmolLM2 (360M and 1.7B)
//! and Granite 4.0 (350M). They are for noise of the same relative power,
//! under which a small matrix counts about as much as a large one.

use std::collections::BTreeMap;

use super::names::DOWN;
use super::{Role, View, is_in_mlp, kind_of, layer_of};

/// Between what was measured for Granite, 8, and for SmolLM2, 35.
const HEAD: f64 = 18.0;
const EMBEDDING: f64 = 1.5;
/// The importance of one kind of projection, summed over all layers, unless [`BY_MODULE`] has it.
const USUAL: f64 = 5.0;
#[rustfmt::skip]
const BY_MODULE: [(f64, &[&str]); 6] = [
    (3.5, &["o_proj", "attn_output", "out_proj"]),
    (8.0, &["up_proj", "w3", "ffn_up", "ffn_up_exps", "ffn_up_shexp"]),
    (8.0, &DOWN),
    (10.0, &["v_proj", "value", "wv", "v", "attn_v", "to_v", "kv_b_proj", "attn_kv_b"]),
    (13.0, &["gate_up_proj", "input_linear", "w13_weight", "ffn_gate_up_exps"]),
    (20.0, &["qkv_proj", "qkv", "wqkv", "Wqkv", "attn_qkv", "c_attn", "query_key_value", "in_proj_qkv"]),
];

/// Multipliers for the last layer and the one before it: of the down projection, and of the MLP's rest.
const LAST_DOWNS: [f64; 2] = [14.0, 2.0];
const LAST_MLPS: [f64; 2] = [5.0, 1.4];
const FIRST_MLP: f64 = 2.0;
/// A model's massive activations come from the down projection of an early layer, whose outlier
/// weights mark it. Its multiplier is (its peak / the median peak of its kind) to this power, up to
/// the limit. The mark can be faint, so the first few count more in any case.
const OUTLIER_POWER: i32 = 5;
const OUTLIER_LIMIT: f64 = 50.0;
const EARLY_DOWNS: [f64; 4] = [4.0; 4];

pub(crate) struct Weight<'a> {
    pub view: &'a View,
    /// The weight's largest magnitude over its root mean square.
    pub peak: f64,
}

/// The importance of each weight. `is_tied` says that the embedding is also the output head.
pub(crate) fn importances(weights: &[Weight<'_>], is_tied: bool) -> Vec<f64> {
    // The experts of a layer share the importance of one projection.
    let mut kinds = BTreeMap::<_, BTreeMap<_, Vec<_>>>::new();
    for (index, Weight { view, .. }) in weights.iter().enumerate() {
        let layers = kinds.entry(kind_of(&view.name)).or_default();
        layers.entry(layer_of(&view.name)).or_default().push(index);
    }
    let last = kinds.values().flat_map(BTreeMap::keys).flatten().copied().max().unwrap_or(0);
    let peak_of =
        |members: &Vec<usize>| members.iter().map(|&index| weights[index].peak).fold(1.0, f64::max);

    let mut importances = vec![0.0; weights.len()];
    for (kind, layers) in &kinds {
        let mut peaks: Vec<_> = layers.values().map(peak_of).collect();
        peaks.sort_by(f64::total_cmp);
        for (&layer, members) in layers {
            let relative_peak = peak_of(members) / peaks[peaks.len() / 2];
            let together = match weights[members[0]].view.role {
                Role::Embedding if is_tied => EMBEDDING + HEAD,
                Role::Embedding => EMBEDDING,
                Role::Head => HEAD,
                _ => {
                    kind_importance(kind) * layer_multiplier(kind, layer, last, relative_peak)
                        / (last as f64 + 1.0)
                }
            };
            members.iter().for_each(|&index| importances[index] = together / members.len() as f64);
        }
    }
    importances
}

fn module_of(kind: &str) -> &str {
    kind.rsplit('.').next().unwrap_or(kind)
}

fn kind_importance(kind: &str) -> f64 {
    let listed = BY_MODULE.iter().find(|(_, modules)| modules.contains(&module_of(kind)));
    listed.map_or(USUAL, |(importance, _)| *importance)
}

fn layer_multiplier(kind: &str, layer: Option<usize>, last: usize, relative_peak: f64) -> f64 {
    let Some(layer) = layer.filter(|_| is_in_mlp(kind)) else {
        return 1.0;
    };
    if !DOWN.contains(&module_of(kind)) {
        return *LAST_MLPS.get(last - layer).unwrap_or(if layer == 0 { &FIRST_MLP } else { &1.0 });
    }
    let by_outliers = relative_peak.powi(OUTLIER_POWER).min(OUTLIER_LIMIT);
    LAST_DOWNS.get(last - layer).or(EARLY_DOWNS.get(layer)).unwrap_or(&1.0).max(by_outliers)
}

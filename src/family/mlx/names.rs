//! Converts tensor names, MoE expert forms and norm offsets between transformers and mlx-lm.

use super::MlxLoader;
use crate::error::{Locate, Result, ensure, error};
use crate::family::catalog::MLX;
use crate::family::description::{rename, rename_back};
use crate::family::modules::{as_generator, is_stale_buffer};
use crate::family::roles::is_mtp_layer;
use crate::family::{Config, ExpertBlock, ExpertForm, Family, Role, View, reform};

const OFFSET_NORMS: [&str; 5] = [
    ".input_layernorm.weight",
    ".post_attention_layernorm.weight",
    "model.norm.weight",
    ".q_norm.weight",
    ".k_norm.weight",
];
/// The fused MLP of a Granite without experts, and the modules that it is split into.
const SHARED_INPUT: &str = "shared_mlp.input_linear.";
const SHARED_HALVES: [&str; 2] = ["mlp.gate_proj.", "mlp.up_proj."];
const SHARED_OUTPUT: &[(&str, &str)] = &[(".shared_mlp.output_linear.", ".mlp.down_proj.")];
/// What `sanitize` makes of [the weight that it splits](is_split_on_load).
const SPLIT_OFF: &str = ".embed_q.weight";

/// Whether `sanitize` takes a weight apart in a way that only works on a dense one.
pub(crate) fn is_split_on_load(name: &str) -> bool {
    name.ends_with(".kv_b_proj.weight")
}

/// The mlx-lm loader of the language model, with the whole model's prefixes, if both are known.
fn loader_of(config: &Config) -> Option<MlxLoader> {
    let prefixes = Family::of(config).mlx?.prefixes;
    Some(MlxLoader { prefixes, ..Family::of_text(config).mlx? })
}

/// Tensors that have transformers' names, as mlx-lm's own converter would leave them.
pub(crate) fn arrange(config: &Config, views: Vec<View>) -> Result<Vec<View>> {
    let mlx = loader_of(config).unwrap_or(MLX);
    let mut views = if Family::of(config).is_known() { as_generator(config, views) } else { views };
    let is_tied = config.text().get("tie_word_embeddings") == true;
    let has_embedding = views.iter().any(|view| view.role == Role::Embedding);
    views.retain(|view| {
        let is_spare_head = is_tied && has_embedding && view.name.ends_with("lm_head.weight");
        !(is_spare_head || is_stale_buffer(&view.name) || is_mtp_layer(&view.name))
    });
    let mut views = reform(config, views, |_, _| Some(mlx.experts))?;
    if splits_shared_mlp(&mlx, config) {
        views = views.into_iter().flat_map(split_shared_mlp).collect();
    }
    Ok(views.into_iter().map(|view| to_mlx(&mlx, view)).collect())
}

/// Whether tensors have been through a `sanitize` that changed them. `is_declared` says that the
/// checkpoint calls itself MLX's.
pub(crate) fn is_sanitized(config: &Config, views: &[View], is_declared: bool) -> bool {
    let is_mlx_form = |block: &ExpertBlock| {
        [ExpertForm::SWITCH_MLP, ExpertForm::SWITCH_FC, ExpertForm::SWITCH_GLU]
            .contains(&block.form)
    };
    let blocks = ExpertBlock::among(views, Family::of_text(config).experts);
    if blocks.iter().any(is_mlx_form) || views.iter().any(|view| view.name.ends_with(SPLIT_OFF)) {
        return true;
    } else if !is_declared || config.model_type().is_empty() {
        return false;
    }
    let Some(mlx) = loader_of(config) else { return !views.iter().all(is_plain) };
    let is_renamed = |view: &View| restored_name(&mlx, &view.name) != *view.name;
    let is_split =
        |view: &View| splits_shared_mlp(&mlx, config) && view.name.contains(SHARED_HALVES[0]);
    blocks.iter().any(|block| block.form == mlx.experts)
        || views
            .iter()
            .any(|view| is_renamed(view) || is_split(view) || is_channels_last_conv(view))
        || has_lost_tower(config, views)
}

/// The inverse of [`arrange`] and of `sanitize`, with experts as their family is published.
pub(crate) fn restore_names(config: &Config, views: Vec<View>) -> Result<Vec<View>> {
    let kind = config.model_type();
    let mlx = loader_of(config).ok_or_else(|| {
        error!(
            Unsupported,
            "model type `{kind}` cannot be restored from MLX: how mlx-lm changes its tensors is \
             not known"
        )
    })?;
    if let Some(view) = views.iter().find(|view| view.name.ends_with(SPLIT_OFF)) {
        let split =
            error!(Unsupported, "was split from `kv_b_proj` by mlx-lm, and cannot be joined again");
        return Err(split).in_tensor(&view.name);
    }
    let is_offset = mlx.offsets_norms && views.iter().any(is_channels_last_conv);
    let restore = |view: View| from_mlx(&MlxLoader { offsets_norms: is_offset, ..mlx }, view);
    let mut views: Vec<_> = views.into_iter().map(restore).collect();
    if splits_shared_mlp(&mlx, config) {
        views = join_shared_mlp(views)?;
    }
    reform(config, views, |_, _| Some(Family::of_text(config).experts))
}

/// Whether a multimodal model's towers were dropped (by mlx-lm) or made channels-last (by mlx-vlm).
pub(crate) fn has_lost_tower(config: &Config, views: &[View]) -> bool {
    let has_channels_last =
        |view: &View| view.shape.len() > 3 && view.shape.last() == Some(&3) && view.shape[1] != 3;
    let has_tower = views.iter().any(|view| view.role == Role::Tower);
    config.is_multimodal() && (!has_tower || views.iter().any(has_channels_last))
}

/// Whether a tensor looks like one of Llama's, of which no `sanitize` is known to change any.
fn is_plain(view: &View) -> bool {
    let starts = ["model.layers.", "model.embed_tokens.", "model.norm.", "lm_head."];
    view.shape.len() <= 2 && starts.iter().any(|start| view.name.starts_with(start))
}

/// Whether a depthwise convolution has MLX's channels-last shape, which reorders no values.
fn is_channels_last_conv(view: &View) -> bool {
    view.role == Role::Convolution && matches!(view.shape[..], [_, taps, 1] if taps > 1)
}

fn with_last_axes_swapped(view: View) -> View {
    let shape = [view.shape[0], view.shape[2], view.shape[1]];
    view.clone().reshaped(&shape, 2).unwrap_or(view)
}

fn norm_offset(mlx: &MlxLoader, name: &str) -> f32 {
    f32::from(mlx.offsets_norms && OFFSET_NORMS.iter().any(|end| name.ends_with(end)))
}

fn to_mlx(mlx: &MlxLoader, mut view: View) -> View {
    // A channels-last convolution is what tells `sanitize` that the norms have their offset
    // already.
    if mlx.offsets_norms && view.role == Role::Convolution && matches!(view.shape[..], [_, 1, _]) {
        view = with_last_axes_swapped(view);
    }
    view.offset += norm_offset(mlx, &view.name);
    let name = rename(&view.name, mlx.renames);
    view.named(name)
}

fn from_mlx(mlx: &MlxLoader, mut view: View) -> View {
    if is_channels_last_conv(&view) {
        view = with_last_axes_swapped(view);
    }
    view.offset -= norm_offset(mlx, &view.name);
    let name = restored_name(mlx, &view.name);
    view.named(name)
}

fn restored_name(mlx: &MlxLoader, name: &str) -> String {
    let name = rename_back(name, mlx.renames);
    let restore =
        |(stored, theirs): &(&str, &str)| Some(format!("{stored}{}", name.strip_prefix(theirs)?));
    mlx.prefixes.iter().find_map(restore).unwrap_or(name)
}

pub(super) fn splits_shared_mlp(mlx: &MlxLoader, config: &Config) -> bool {
    mlx.splits_shared_mlp && config.size("num_local_experts", None).is_err()
}

fn split_shared_mlp(view: View) -> Vec<View> {
    let is_fused = view.name.contains(SHARED_INPUT) && view.axis == 1 && view.shape.len() == 2;
    if !is_fused || view.len() == 0 || !view.shape[0].is_multiple_of(2) {
        let name = rename(&view.name, SHARED_OUTPUT);
        return vec![view.named(name)];
    }
    let half = |(part, module)| {
        view.deinterleave(part, 2, view.shape[0] / 2).named(view.name.replace(SHARED_INPUT, module))
    };
    SHARED_HALVES.into_iter().enumerate().map(half).collect()
}

fn join_shared_mlp(views: Vec<View>) -> Result<Vec<View>> {
    let [gate_module, up_module] = SHARED_HALVES;
    let (ups, others): (Vec<_>, Vec<_>) =
        views.into_iter().partition(|view| view.name.contains(up_module));
    let join = |view: View| {
        if !view.name.contains(gate_module) {
            let name = rename_back(&view.name, SHARED_OUTPUT);
            return Ok(view.named(name));
        }
        let name = view.name.replace(gate_module, up_module);
        let up = ups.iter().find(|up| *up.name == name && up.geometry() == view.geometry());
        ensure!(
            up.is_some() && view.len() > 0,
            Shape,
            "`{name}` is missing, or does not match the shape of its gate projection"
        );
        let fused = view.name.replace(gate_module, SHARED_INPUT);
        let rows = view.geometry().rows();
        let halves: Vec<_> = [view].into_iter().chain(up.cloned()).collect();
        Ok(View::interleave(&halves, rows).named(fused))
    };
    others.into_iter().map(join).collect()
}

//! Converts tensors between transformers and GGUF: names, stacked experts, norm offsets, and the
//! permutation of Q and K rows for llama.cpp's RoPE.

use std::collections::HashMap;

use super::{GgmlModel, Head};
use crate::error::{Locate, Result, ensure, error};
use crate::family::decoder::{EMBEDDING, Extent, FINAL_NORM, Function, HEAD, Module, bias_of};
use crate::family::modules::as_decoder;
use crate::family::{Config, ExpertForm, Family, Role, View, reform};

const OUTER: [&Module; 3] = [&EMBEDDING, &FINAL_NORM, &HEAD];
/// The tensors of RoPE frequency factors, which [`Settings`](super::Settings) derives from a
/// config.
pub(super) const ROPE_TABLES: [&str; 3] =
    ["rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight"];

/// The modules that llama.cpp uses in matrix products and nothing else, in any architecture.
#[rustfmt::skip]
const MULTIPLIED: [&str; 43] = [
    "attn_q", "attn_k", "attn_v", "attn_qkv", "attn_output", "attn_gate", "attn_q_a", "attn_q_b",
    "attn_kv_a_mqa", "attn_kv_b", "attn_k_b", "attn_v_b", "attn_o", "cross_attn_q", "cross_attn_k",
    "cross_attn_v", "cross_attn_o", "ffn_gate", "ffn_up", "ffn_down", "ffn_gate_exps", "ffn_up_exps",
    "ffn_down_exps", "ffn_gate_up_exps", "ffn_gate_shexp", "ffn_up_shexp", "ffn_down_shexp",
    "ssm_in", "ssm_out", "ssm_x", "ssm_dt", "shortconv.in_proj", "shortconv.out_proj",
    "time_mix_key", "time_mix_value", "time_mix_receptance", "time_mix_gate", "time_mix_output",
    "channel_mix_key", "channel_mix_value", "channel_mix_receptance", "token_embd", "output",
];

/// Whether a tensor with llama.cpp's name may be of a quantized type.
pub(crate) fn is_matmul_weight(name: &str) -> bool {
    let in_layer = name.split_once("blk.").and_then(|(_, numbered)| numbered.split_once('.'));
    let module = in_layer.map_or(name, |(_, rest)| rest).strip_suffix(".weight");
    module.is_some_and(|module| MULTIPLIED.contains(&module))
}

/// A weight or bias of the decoder, with its names in transformers and in GGUF.
struct Place {
    module: &'static Module,
    is_bias: bool,
    name: String,
    ggml_name: String,
}

/// Every place that a model of this many tensors can fill.
fn places(model: &GgmlModel, tensors: usize) -> impl Iterator<Item = Place> {
    let outer = OUTER.map(|module| (module, module.name.to_owned(), module.ggml.to_owned()));
    let inner = (0..model.layers.min(tensors)).flat_map(|layer| {
        let named = move |module: &'static Module| {
            (module, module.in_layer(layer), format!("blk.{layer}.{}", module.ggml))
        };
        model.layer_modules().map(named)
    });
    outer.into_iter().chain(inner).flat_map(|(module, name, ggml)| {
        [
            Place {
                module,
                is_bias: true,
                name: bias_of(&name),
                ggml_name: format!("{ggml}.bias"),
            },
            Place { module, is_bias: false, name, ggml_name: format!("{ggml}.weight") },
        ]
    })
}

/// Selects the language model's tensors, and converts them from transformers' conventions to
/// GGUF's.
pub(crate) fn arrange(config: &Config, views: Vec<View>) -> Result<Vec<View>> {
    let model = GgmlModel::new(config)?;
    let mut views = as_decoder(config, views)?;
    model.check_tensors(&views)?;
    add_or_drop_head(&model, &mut views)?;

    let places: HashMap<_, _> =
        places(&model, views.len()).map(|place| (place.name.clone(), place)).collect();
    let ggml = model.ggml;
    let is_taken = |place: &&Place| {
        !place.is_bias || ggml.biases.iter().any(|start| place.module.ggml.starts_with(start))
    };
    let rename = |view: View| {
        let unknown = || {
            error!(Unsupported, "is not a tensor of llama.cpp's {} architecture", ggml.architecture)
        };
        let place =
            places.get(&*view.name).filter(is_taken).ok_or_else(unknown).in_tensor(&view.name)?;
        let view = to_ggml(&model, place, view).named(&*place.ggml_name);
        let is_split = ggml.splits_gate_and_up && place.module.function == Function::GateUp;
        Ok(if is_split { split_gate_and_up(view).into() } else { vec![view] })
    };
    Ok(views.into_iter().map(rename).collect::<Result<Vec<_>>>()?.concat())
}

fn split_gate_and_up(fused: View) -> [View; 2] {
    let fused = fused.clone().along(1).unwrap_or(fused);
    let shape = vec![fused.shape[0] / 2, fused.shape[1]];
    let half = |part| fused.deinterleave(part, 2, shape[0]).in_shape(shape.clone(), 1);
    [half(0).named(fused.name.replace("ffn_up", "ffn_gate")), half(1)]
}

/// The inverse of [`split_gate_and_up`], for every plain or shared MLP.
fn join_gates_and_ups(mut views: Vec<View>) -> Result<Vec<View>> {
    let is_gate = |view: &mut View| {
        [".ffn_gate.weight", ".ffn_gate_shexp.weight"].iter().any(|end| view.name.ends_with(end))
    };
    let gates =
        views.extract_if(.., is_gate).map(|gate| (gate.name.replace("ffn_gate", "ffn_up"), gate));
    let mut gates: HashMap<_, _> = gates.collect();
    for up in &mut views {
        let Some(gate) = gates.remove(&*up.name) else { continue };
        let &[rows, inputs] = &*up.shape else { continue };
        ensure!(
            gate.shape == up.shape && rows * inputs > 0,
            Shape,
            "`{}` does not fit `{}`",
            gate.name,
            up.name
        );
        *up = View::interleave(&[gate, up.clone()], rows)
            .in_shape(vec![2 * rows, inputs], 1)
            .named(&up.name);
    }
    Ok(views)
}

/// The inverse of [`arrange`], with experts as their family is published.
pub(crate) fn restore_names(config: &Config, mut views: Vec<View>) -> Result<Vec<View>> {
    let model = GgmlModel::new(config)?;
    views.retain(|view| !ROPE_TABLES.contains(&&*view.name));
    if model.decoder.modules().all(|module| module.ggml != "attn_qkv") {
        views = views.into_iter().flat_map(|view| split_attention(&model, view)).collect();
    }
    if model.ggml.splits_gate_and_up {
        views = join_gates_and_ups(views)?;
    }
    let views = reform(config, views, |_, _| Some(ExpertForm::GGML))?;
    let places: HashMap<_, _> =
        places(&model, views.len()).map(|place| (place.ggml_name.clone(), place)).collect();
    let rename = |view: View| {
        let unknown =
            || error!(Unsupported, "is not a tensor of transformers' {}", model.decoder.class);
        let place = places.get(&*view.name).ok_or_else(unknown).in_tensor(&view.name)?;
        Ok(from_ggml(&model, place, view))
    };
    let views = views.into_iter().map(rename).collect::<Result<Vec<_>>>()?;
    model.check_tensors(&views)?;
    reform(config, views, |_, _| Some(Family::of_text(config).experts))
}

/// Splits a fused `attn_qkv`, which llama.cpp accepts in any architecture, into Q, K and V.
fn split_attention(model: &GgmlModel, view: View) -> Vec<View> {
    let heads = model.heads + 2 * model.kv_heads;
    if !view.name.contains(".attn_qkv.") || view.shape.first() != Some(&(heads * model.head_dim)) {
        return vec![view];
    }
    let Some(rows) = view.clone().along(1) else { return vec![view] };
    let mut by_head = (0..heads).map(|head| rows.deinterleave(head, heads, model.head_dim));
    let part = |(module, count): (&str, usize)| {
        let part_heads: Vec<_> = by_head.by_ref().take(count).collect();
        let shape = [&[count * model.head_dim], &view.shape[1..]].concat();
        View::interleave(&part_heads, model.head_dim)
            .in_shape(shape, 1)
            .named(view.name.replace("attn_qkv", module))
    };
    [("attn_q", model.heads), ("attn_k", model.kv_heads), ("attn_v", model.kv_heads)]
        .map(part)
        .into()
}

fn add_or_drop_head(model: &GgmlModel, views: &mut Vec<View>) -> Result<()> {
    let find = |module: &Module| views.iter().position(|view| *view.name == *module.name);
    match find(&HEAD) {
        None if model.ggml.head == Head::Always => {
            let copy = find(&EMBEDDING).map(|embedding| views[embedding].clone().named(HEAD.name));
            views.extend(copy.map(|mut head| {
                head.role = Role::Head;
                head
            }));
        }
        Some(head) if model.ggml.head == Head::Never => {
            ensure!(
                model.is_tied,
                Unsupported,
                "llama.cpp would ignore this model's untied output head, and use the embedding instead"
            );
            views.remove(head);
        }
        _ => {}
    }
    Ok(())
}

fn needs_rope_permutation(model: &GgmlModel, place: &Place) -> bool {
    model.ggml.rotates_neighbours && ["attn_q", "attn_k"].contains(&place.module.ggml)
}

fn norm_offset(model: &GgmlModel, place: &Place) -> f32 {
    f32::from(model.decoder.offsets_norms && place.module.ggml.ends_with("norm"))
}

/// `view` has the shape that its place implies.
fn to_ggml(model: &GgmlModel, place: &Place, mut view: View) -> View {
    view.offset += norm_offset(model, place);
    if place.module.shape[0] == Extent::One {
        let len = view.len();
        return view.in_shape(vec![len], 0);
    }
    if needs_rope_permutation(model, place) {
        permute_for_rope(view, model.head_dim / 2, 1)
    } else {
        view
    }
}

fn from_ggml(model: &GgmlModel, place: &Place, mut view: View) -> View {
    view.offset -= norm_offset(model, place);
    let needed = model.shape(place.module);
    if place.module.shape[0] == Extent::One && *view.shape == needed[1..] {
        view = view.in_shape(needed, 1);
    } else if needs_rope_permutation(model, place)
        && *view.shape == needed[..2 - usize::from(place.is_bias)]
    {
        view = permute_for_rope(view, 1, model.head_dim / 2);
    }
    view.named(&*place.name)
}

/// Permutes the rows of a Q or K weight or bias between the two RoPE conventions: deinterleaves
/// chunks of `split_rows` into two parts, and interleaves those in chunks of `merged_rows`.
fn permute_for_rope(view: View, split_rows: usize, merged_rows: usize) -> View {
    let rows = view.along(1).expect("a bias is whole, and a weight has these rows already");
    let parts = [0, 1].map(|part| rows.deinterleave(part, 2, split_rows));
    View::interleave(&parts, merged_rows).in_shape(rows.shape.to_vec(), 1)
}

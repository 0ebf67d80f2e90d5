//! Converts a language model's tensors between transformers and GGUF, by its family's rules: finds
//! its layers among all tensors, stacks its experts, and adds or drops the head.

use std::iter::zip;

use super::operations::{per_head, select};
use super::rules::{Place, place_of};
use super::{Fusion, Ggml, GgmlModel, Head, ties_head};
use crate::error::{Locate, Result, ensure, error};
use crate::family::decoder::HEAD;
use crate::family::modules::{as_decoder, is_stale_buffer, without_movable_prefix};
use crate::family::{CONFIG_FILE, Config, ExpertForm, Family, Role, View, is_mtp_layer, reform};

/// The tensors of RoPE frequency factors, which [`Settings`](super::Settings) derives from a
/// config.
pub(super) const ROPE_TABLES: [&str; 3] =
    ["rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight"];
/// transformers saves the layers of Kimi K2.5 as blocks.
const LAYERS: [&str; 2] = ["layers.", "blocks."];

/// The modules that llama.cpp uses in matrix products and nothing else, in any architecture.
#[rustfmt::skip]
const MULTIPLIED: [&str; 50] = [
    "attn_q", "attn_k", "attn_v", "attn_qkv", "attn_output", "attn_gate", "attn_q_a", "attn_q_b",
    "attn_kv_a_mqa", "attn_kv_b", "attn_o", "cross_attn_q", "cross_attn_k",
    "cross_attn_v", "cross_attn_o", "ffn_gate", "ffn_up", "ffn_down", "ffn_gate_exps", "ffn_up_exps",
    "ffn_down_exps", "ffn_gate_up_exps", "ffn_gate_shexp", "ffn_up_shexp", "ffn_down_shexp",
    "ssm_in", "ssm_out", "ssm_x", "ssm_dt", "shortconv.in_proj", "shortconv.out_proj",
    "time_mix_key", "time_mix_value", "time_mix_receptance", "time_mix_gate", "time_mix_output",
    "channel_mix_key", "channel_mix_value", "channel_mix_receptance", "token_embd", "output",
    "per_layer_token_embd", "inp_gate", "proj", "ffn_latent_down", "ffn_latent_up", "nextn.eh_proj",
    "nextn.embed_tokens", "nextn.shared_head_head", "attn_qkv_gate",
];

/// Whether a tensor with llama.cpp's name may be of a quantized type.
pub(crate) fn is_matmul_weight(name: &str) -> bool {
    let in_layer = name.split_once("blk.").and_then(|(_, numbered)| numbered.split_once('.'));
    let module = in_layer.map_or(name, |(_, rest)| rest).strip_suffix(".weight");
    module.is_some_and(|module| MULTIPLIED.contains(&module))
}

/// Whether a matrix under transformers' name stays dense in any GGUF: if it is sensitive, or
/// belongs to a tower.
pub(crate) fn stays_dense(config: &Config, name: &str) -> bool {
    Ggml::of(config).is_some_and(|ggml| match ggml.place(name, 0) {
        place @ (Some(_), _) => ggml.names.rule_of(&place).is_some_and(|rule| rule.is_sensitive),
        place => {
            ggml.names.rule_of(&place).map_or(config.is_multimodal(), |rule| rule.is_sensitive)
        }
    })
}

impl Ggml {
    /// The place of a tensor, in a model of so many layers.
    fn place(&self, name: &str, layers: usize) -> Place {
        let bare = without_movable_prefix(name);
        let mut mtp = self.mtp.unwrap_or_default().iter();
        mtp.find_map(|(stored, usual)| Some(format!("{usual}{}", bare.strip_prefix(stored)?)))
            .map_or_else(|| place_of(bare, &LAYERS), |name| (Some(layers), name))
    }
}

impl GgmlModel {
    /// The inverse of [`Ggml::place`].
    fn name_of(&self, (layer, name): &Place) -> String {
        let mut mtp =
            self.ggml.mtp.unwrap_or_default().iter().filter(|_| *layer == Some(self.layers));
        let stored =
            mtp.find_map(|(stored, usual)| Some(format!("{stored}{}", name.strip_prefix(usual)?)));
        stored.unwrap_or_else(|| match layer {
            Some(layer) => format!("model.layers.{layer}.{name}"),
            None if name == HEAD.name => name.clone(),
            None => format!("model.{name}"),
        })
    }

    fn check_shapes(&self, config: &Config, views: &[View]) -> Result<()> {
        let Some(decoder) = &self.decoder else { return Ok(()) };
        decoder.check_tensors(&as_decoder(config, views.to_vec())?)
    }
}

/// Selects the language model's tensors, and converts them from transformers' conventions to
/// GGUF's.
pub(crate) fn arrange(config: &Config, views: Vec<View>, is_dense: bool) -> Result<Vec<View>> {
    let model @ GgmlModel { ggml, layers, .. } = &GgmlModel::new(config)?;
    let views = reform(config, views, |_, _| Some(ExpertForm::STACKED))?;
    model.check_shapes(config, &views)?;

    let placed = views.into_iter().map(|view| (ggml.place(&view.name, *layers), view));
    let mut placed: Vec<_> = placed.collect();
    let has_mtp = ggml.mtp.is_some()
        && placed
            .iter()
            .any(|((layer, name), _)| *layer == Some(*layers) && name == "eh_proj.weight");
    let blocks = layers + usize::from(has_mtp);
    placed.retain(|(place, view)| match place.0 {
        _ if is_stale_buffer(&view.name) => false,
        Some(layer) => layer < blocks,
        None => {
            ggml.names.rule_of(place).is_some()
                || !config.is_multimodal() && !is_mtp_layer(&view.name)
        }
    });
    let mut views =
        ggml.names.export(placed, &model.settings, blocks, |place| model.name_of(place))?;
    settle_head(model, ties_head(config), &mut views)?;
    for fusion in ggml.fusions.iter().filter(|fusion| fusion.is_written && is_dense) {
        (0..*layers).for_each(|layer| fusion.join(layer, &mut views));
    }
    reform(config, views, |_, _| ggml.fuses_experts.then_some(ExpertForm::GGML_FUSED))
}

/// The inverse of [`arrange`], with experts as their family is published.
pub(crate) fn restore_names(config: &Config, mut views: Vec<View>) -> Result<Vec<View>> {
    let model @ GgmlModel { ggml, .. } = &GgmlModel::new(config)?;
    views.retain(|view| !ROPE_TABLES.contains(&&*view.name));
    for fusion in ggml.fusions {
        views = views
            .into_iter()
            .flat_map(|view| fusion.split(model, &view).unwrap_or_else(|| vec![view]))
            .collect();
    }
    let views = reform(config, views, |_, _| Some(ExpertForm::GGML))?;
    let placed = views.into_iter().map(|view| (place_of(&view.name, &["blk."]), view)).collect();
    let views =
        ggml.names.restore(placed, &model.settings, model.layers, |place| model.name_of(place))?;
    model.check_shapes(config, &views)?;
    reform(config, views, |_, _| Some(Family::of_text(config).experts))
}

impl Fusion {
    /// `None` for any other tensor.
    fn split(&self, model: &GgmlModel, view: &View) -> Option<Vec<View>> {
        let (layer, ending) = view.name.split_once(&format!(".{}.", self.whole))?;
        let selection = per_head(*view.shape.first()?, 1, &(self.rows)(model)?)?;
        let parts = zip(select(view.clone(), selection)?, self.parts);
        Some(parts.map(|(part, name)| part.named(format!("{layer}.{name}.{ending}"))).collect())
    }

    fn join(&self, layer: usize, views: &mut Vec<View>) {
        let name = |module| format!("blk.{layer}.{module}.weight");
        let take =
            |&part| Some(views.remove(views.iter().position(|view| *view.name == name(part))?));
        let parts: Vec<_> = self.parts.iter().filter_map(take).collect();
        let pieces: Vec<_> = parts.iter().map(|part| (part, 0..part.shape[0])).collect();
        views.extend((!pieces.is_empty()).then(|| View::splice(&pieces).named(name(self.whole))));
    }
}

fn settle_head(model: &GgmlModel, is_tied: bool, views: &mut Vec<View>) -> Result<()> {
    let find = |name: &str| views.iter().position(|view| *view.name == *name);
    let embedding = &views[find("token_embd.weight").expect("no model is without it")];
    let needed = [model.size("vocab_size")?, model.size("hidden_size")?];
    let found = &embedding.shape;
    ensure!(
        **found == needed,
        Shape,
        "its embedding has shape {found:?}, but {CONFIG_FILE} implies {needed:?}"
    );
    match (find("output.weight"), model.ggml.head) {
        (None, _) if !is_tied => {
            return Err(error!(NotFound, "is missing, but {CONFIG_FILE} implies it"))
                .in_tensor(HEAD.name);
        }
        (None, Head::Always) => {
            let mut head = embedding.clone().named("output.weight");
            head.role = Role::Head;
            views.push(head);
        }
        (Some(head), Head::Never) => {
            ensure!(
                is_tied,
                Unsupported,
                "llama.cpp would ignore this model's untied output head, and use the embedding instead"
            );
            views.remove(head);
        }
        _ => {}
    }
    Ok(())
}

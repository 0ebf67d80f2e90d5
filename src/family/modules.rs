//! Maps module names between checkpoints, transformers and vLLM, which add prefixes and rename some
//! modules on load. Also builds the regular expressions that match them in a quantization config.

use regex::escape;

use super::decoder::{EMBEDDING, HEAD};
use super::description::{rename, rename_back};
use super::{Config, ExpertForm, Family, Role, View, reform};
use crate::error::Result;

/// Prefixes that loaders add, drop or reorder at the start of a language model's tensor names.
const MOVABLE: [&str; 7] =
    ["model", "language_model", "text_model", "backbone", "thinker", "llm", "transformer"];

/// Name segments that `torch.compile`, FSDP, activation checkpointing and Lightning insert.
const WRAPPERS: [&str; 4] =
    ["_orig_mod.", "_fsdp_wrapped_module.", "_checkpoint_wrapped_module.", "_forward_module."];
/// Name suffixes of linear layers that engines build dense, whatever a config says.
const BUILT_DENSE: [&str; 5] =
    ["eh_proj", "shared_head.head", "indexer.weights_proj", "compressor.wkv", "compressor.wgate"];

pub(crate) fn without_movable_prefix(mut name: &str) -> &str {
    while let Some((_, rest)) = name.split_once('.').filter(|(first, _)| MOVABLE.contains(first)) {
        name = rest;
    }
    name
}

/// A tensor of a multimodal model, as its language model alone would name it.
pub(crate) fn as_language_model(view: View) -> Option<View> {
    let bare = without_movable_prefix(&view.name);
    let name = if bare.starts_with("lm_head.") { bare.to_owned() } else { format!("model.{bare}") };
    is_of_language_model(&view.name).then(|| view.named(name))
}

/// Whether a tensor of a multimodal model is outside its towers and projectors.
pub(crate) fn is_of_language_model(name: &str) -> bool {
    let top = without_movable_prefix(name).split('.').next().unwrap_or_default();
    ["lm_head", "embed_tokens", "layers", "norm"].contains(&top)
}

/// The config of a multimodal model's language model alone, if its family can stand alone.
pub(crate) fn language_model_config(config: &Config) -> Option<Config> {
    let family = Family::of_text(config);
    let decoder = family.decoder.as_ref().filter(|decoder| decoder.stands_alone)?;
    let mut text = config.text();
    text.set("architectures", [decoder.class].into());
    text.set("model_type", family.model_types[0].into());
    for key in ["dtype", "torch_dtype", "bos_token_id", "eos_token_id", "pad_token_id"] {
        if !config.get(key).is_null() {
            text.set(key, config.get(key).clone());
        }
    }
    Some(text)
}

/// The prefix that a decoder's tensor names lack if it was saved without its head, as embedding
/// models are.
pub(crate) fn omitted_prefix(has: impl Fn(&str) -> bool) -> &'static str {
    if has("embed_tokens.weight") && !has(EMBEDDING.name) { "model." } else { "" }
}

/// The tensors of a decoder as its `ForCausalLM` class names them: with the `model.` prefix, and
/// without the multi-token prediction layers past `num_hidden_layers`.
pub(super) fn as_generator(config: &Config, mut views: Vec<View>) -> Vec<View> {
    if !omitted_prefix(|name| views.iter().any(|view| *view.name == *name)).is_empty() {
        let prefixed = |view: View| match view.role {
            Role::Head => view,
            _ => view.clone().named(format!("model.{}", view.name)),
        };
        views = views.into_iter().map(prefixed).collect();
    }
    let layer = |view: &View| {
        view.name.strip_prefix("model.layers.")?.split('.').next()?.parse::<usize>().ok()
    };
    if let Ok(layers) = config.size("num_hidden_layers", None) {
        views.retain(|view| layer(view).is_none_or(|layer| layer < layers));
    }
    views
}

/// The tensors of the language model, under the names that its [`Decoder`](super::decoder::Decoder)
/// has for them.
pub(crate) fn as_decoder(config: &Config, mut views: Vec<View>) -> Result<Vec<View>> {
    views.retain(|view| !is_stale_buffer(&view.name));
    if config.is_multimodal() {
        views = views.into_iter().filter_map(as_language_model).collect();
    }
    reform(config, as_generator(config, views), |_, _| Some(ExpertForm::STACKED))
}

/// The modules that a tied `head` may be, in a model whose tensors have these names.
pub(crate) fn places_of_head<'a>(
    head: &str,
    mut names: impl Iterator<Item = &'a str>,
) -> Vec<String> {
    let is_nested = names.any(|name| name.starts_with("language_model."));
    [head.to_owned()]
        .into_iter()
        .chain(is_nested.then(|| format!("language_model.{head}")))
        .collect()
}

pub(crate) fn is_built_dense(module: &str) -> bool {
    BUILT_DENSE.iter().any(|end| module.ends_with(end))
}

/// Whether a tensor is a RoPE buffer that old checkpoints store and every engine recomputes.
pub(super) fn is_stale_buffer(name: &str) -> bool {
    name.ends_with(".inv_freq")
}

/// Tensors under the names that their family is published with, which all engines know.
/// transformers can save its in-memory names instead, and a training script those of its wrappers.
pub(crate) fn as_published(config: &Config, views: Vec<View>) -> Vec<View> {
    let renames = Family::of_text(config).renames;
    let prefix = wrapper_prefix(&views);
    let rename = |view: View| {
        let name = rename_back(&unwrapped(&view.name[prefix.len()..]), renames);
        let is_tied_table = view.role == Role::Embedding && name == HEAD.name;
        view.named(if is_tied_table { EMBEDDING.name } else { &name })
    };
    views.into_iter().map(rename).collect()
}

/// The prefix or segment that a training wrapper left in the tensor names, if any.
pub(crate) fn wrapper_of(views: &[View]) -> Option<&'static str> {
    let within =
        || WRAPPERS.into_iter().find(|part| views.iter().any(|view| view.name.contains(part)));
    Some(wrapper_prefix(views)).filter(|prefix| !prefix.is_empty()).or_else(within)
}

/// The name prefix of `DistributedDataParallel`, of PEFT, or of a Lightning module around a whole
/// model.
fn wrapper_prefix(views: &[View]) -> &'static str {
    let starts_all = |prefix: &&str| views.iter().all(|view| view.name.starts_with(prefix));
    let is_nested = views.iter().any(|view| view.name.starts_with("model.model."));
    ["module.", "base_model.model."]
        .into_iter()
        .chain(is_nested.then_some("model."))
        .find(starts_all)
        .unwrap_or_default()
}

fn unwrapped(name: &str) -> String {
    name.split_inclusive('.').filter(|part| !WRAPPERS.contains(part)).collect()
}

/// The class of transformers that loads a model as it was saved.
pub(crate) fn loading_class(config: &Config) -> &str {
    let saved = config.get("architectures")[0].as_str().unwrap_or_default();
    let is_name = saved.starts_with(char::is_alphabetic)
        && saved.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
    if saved.ends_with("ForCausalLM")
        || saved.is_empty()
            && !config.get("num_key_value_heads").is_null()
            && !config.is_multimodal()
    {
        "AutoModelForCausalLM"
    } else if is_name {
        saved
    } else {
        "AutoModel"
    }
}

/// Makes the Python regular expressions that find modules after any renaming.
pub(crate) struct Finder {
    family: &'static Family,
    is_multimodal: bool,
}

impl Finder {
    pub fn new(config: &Config) -> Self {
        Self { family: Family::of_text(config), is_multimodal: config.is_multimodal() }
    }

    /// Patterns for a module that its stored name may not match after loading.
    pub fn renamed(&self, module: &str) -> Vec<String> {
        let bare = without_movable_prefix(module);
        let has_usual_start = match &module[..module.len() - bare.len()] {
            "" => !bare.starts_with("layers."),
            start => start == "model.",
        };
        let of_vllm = self.family.vllm.map_or(&[][..], |vllm| vllm.renames);
        let of_sglang = self.family.sglang.map_or(&[][..], |sglang| sglang.renames);
        let [own, in_vllm, fused] = [self.family.renames, of_vllm, of_sglang].map(|renames| {
            let weight = rename(&format!("{bare}.weight"), renames);
            weight.strip_suffix(".weight").filter(|&name| name != bare).map(escape)
        });
        let moved = (self.is_multimodal || !has_usual_start).then(|| escape(bare));
        // transformers warns of a pattern that matches nothing.
        let fused = fused.map(|fused| format!("({fused}|{})", escape(bare)));
        let names = [moved, own, in_vllm, fused].into_iter().flatten();
        names.map(|name| format!("{}{name}$", any_prefix())).collect()
    }

    /// A pattern for all experts of the block whose tensors start with `prefix`.
    pub fn experts(&self, prefix: &str) -> String {
        let parts: Vec<_> = without_movable_prefix(prefix).split_inclusive('.').collect();
        let is_number = |part: &&str| part.trim_end_matches('.').parse::<u32>().is_ok();
        let layer = parts.iter().rposition(is_number).map_or(parts.len(), |last| last + 1);
        format!(r"{}{}(.*\.)?experts\..*", any_prefix(), escape(&parts[..layer].concat()))
    }

    /// A pattern for everything outside the parts of a multimodal model that hold `modules`: its
    /// vision and audio towers, under any name.
    pub fn beside<'a>(&self, modules: impl Iterator<Item = &'a str>) -> Option<String> {
        let root = |module| without_movable_prefix(module).split('.').next().map(escape);
        let mut roots: Vec<_> = modules.filter_map(root).collect();
        roots.sort();
        roots.dedup();
        let is_needed = self.is_multimodal && self.family.is_known();
        is_needed.then(|| format!(r"(?!{}({})(\.|$))", any_prefix(), roots.join("|")))
    }
}

fn any_prefix() -> String {
    format!(r"(({})\.)*", MOVABLE.join("|"))
}

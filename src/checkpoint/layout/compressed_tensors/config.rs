//! Building compressed-tensors' `quantization_config`: the `config_groups`, `targets` and `ignore`
//! list that tell transformers and vLLM which modules are quantized, and how.

use std::collections::BTreeSet;

use serde_json::{Map, Value, json};

use super::{FORMATS, METHOD, fp8_scheme, input_scheme, scheme};
use crate::checkpoint::layout::{Item, Model};
use crate::encoding::Encoding;
use crate::error::Result;
use crate::family::modules::{Finder, places_of_head};
use crate::family::{
    Config, ExpertBlock, Family, Role, SplitExperts, is_surely_embedding, tower_of,
};
use crate::tensor::Format;

pub(super) fn quantization(model: &Model, items: &[Item]) -> Result<Value> {
    let modules = Targets::new(model.config()?, items);
    let is_used = |format| items.iter().any(|item| item.encoding() == Some(format));
    let mut used: Vec<_> = FORMATS.into_iter().filter(|&(format, _)| is_used(format)).collect();
    // transformers decodes all experts by the first group with a pattern that mentions any.
    used.sort_by_key(|&(format, _)| {
        !modules.blocks.iter().any(|block| modules.format_of(block) == Some(format))
    });

    let mut groups: Vec<_> = modules.group_for_dense_experts().into_iter().collect();
    for &(format, name) in &used {
        let targets = if used.len() == 1 { modules.all_targets() } else { modules.targets(format) };
        let mut group = json!({"targets": targets, "format": name, "weights": scheme(format)});
        if model.rounds_inputs(format) {
            group["input_activations"] = input_scheme(format);
        }
        groups.push(group);
    }
    let groups =
        groups.into_iter().enumerate().map(|(number, group)| (format!("group_{number}"), group));
    let mut quantization = json!({
        "quant_method": METHOD,
        "format": if let [(_, name)] = used[..] { name } else { "mixed-precision" },
        "quantization_status": "compressed",
        "config_groups": groups.collect::<Map<_, _>>(),
        "ignore": modules.ignored(),
    });
    if !model.scales.cache.is_empty() {
        quantization["kv_cache_scheme"] = fp8_scheme("tensor");
    }
    Ok(quantization)
}

/// The modules of a model, for listing in `targets` and `ignore`.
struct Targets<'a> {
    config: &'a Config,
    items: &'a [Item],
    blocks: Vec<ExpertBlock>,
    /// The matrices outside the MoE expert blocks that may be a Linear's weight.
    linears: Vec<&'a Item>,
    finder: Finder,
}

impl<'a> Targets<'a> {
    fn new(config: &'a Config, items: &'a [Item]) -> Self {
        let blocks = Item::expert_blocks(items, Family::of_text(config).experts);
        let is_linear = |item: &&Item| {
            item.shape.len() == 2
                && !matches!(item.role, Role::Expert { .. })
                && item.module().is_some_and(|module| !is_surely_embedding(module))
        };
        let linears = items.iter().filter(is_linear).collect();
        Self { config, items, blocks, linears, finder: Finder::new(config) }
    }

    fn format_of(&self, block: &ExpertBlock) -> Option<Encoding> {
        block.tensors().find_map(|tensor| self.items[tensor].encoding())
    }

    /// The names and patterns of an item's module.
    fn names(&self, item: &Item) -> Vec<String> {
        let Some(module) = item.module() else { return Vec::new() };
        [module.to_owned()]
            .into_iter()
            .chain(self.finder.renamed(module).into_iter().map(pattern))
            .collect()
    }

    /// The names and patterns of every module in a format or, for `None`, of every dense module.
    fn targets(&self, format: impl Into<Option<Encoding>> + Copy) -> Vec<String> {
        let linears = self.linears.iter().filter(|item| item.encoding() == format.into());
        let blocks = self.blocks.iter().filter(|block| self.format_of(block) == format.into());
        let blocks = blocks.map(|block| pattern(self.finder.experts(&block.prefix)));
        linears.flat_map(|item| self.names(item)).chain(blocks).collect()
    }

    /// The targets when one format is used. vLLM's output head is not a Linear, so it is named if
    /// it is quantized.
    fn all_targets(&self) -> Vec<String> {
        let heads =
            self.linears.iter().filter(|item| item.role == Role::Head && item.is_quantized());
        ["Linear".to_owned()].into_iter().chain(heads.flat_map(|item| self.names(item))).collect()
    }

    /// An MXFP8 config group for dense per-expert tensors. transformers fuses those with its
    /// decompressor, which passes dense ones through only if it takes them for FP8. Other engines
    /// follow `ignore`.
    fn group_for_dense_experts(&self) -> Option<Value> {
        let is_needed = Family::of_text(self.config).split_experts() == Some(SplitExperts::Joined)
            && self.blocks.iter().any(|block| block.form.is_one_by_one())
            && self.blocks.iter().all(|block| self.format_of(block).is_none());
        let (format, name) =
            FORMATS.into_iter().find(|&(format, _)| format == Format::MXFP8_E4M3)?;
        let targets = [pattern(self.finder.experts(""))];
        is_needed.then(|| json!({"targets": targets, "format": name, "weights": scheme(format)}))
    }

    /// The `ignore` list: every module that may be a dense Linear. One that is left out silently
    /// loads as garbage.
    fn ignored(&self) -> BTreeSet<String> {
        let mut ignored: BTreeSet<_> = self.targets(None).into_iter().collect();
        let quantized =
            || self.items.iter().filter(|item| item.is_quantized()).filter_map(Item::module);

        // Loaders move a vision or audio tower to another prefix, so match it under any.
        let mut towers: BTreeSet<_> =
            self.linears.iter().filter_map(|item| tower_of(&item.name)).collect();
        quantized().filter_map(tower_of).for_each(|tower| _ = towers.remove(tower));
        ignored.extend(towers.iter().map(|tower| pattern(format!(r"(.*\.)?{tower}\..*"))));
        ignored.extend(self.finder.beside(quantized()).map(pattern));

        // A tied head is a Linear, but has no tensor.
        let head = Family::of(self.config).head;
        let has_vocabulary = !self.config.get("vocab_size").is_null()
            || self.items.iter().any(|item| item.role == Role::Embedding && item.shape.len() == 2);
        if has_vocabulary && !quantized().any(|module| module.ends_with(head)) {
            ignored.extend(places_of_head(head, self.items.iter().map(|item| &*item.name)));
        }
        ignored
    }
}

fn pattern(expression: String) -> String {
    format!("re:{expression}")
}

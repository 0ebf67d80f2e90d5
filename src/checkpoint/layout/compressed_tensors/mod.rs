//! compressed-tensors, as llm-compressor writes it and transformers and vLLM load it.

use std::collections::BTreeSet;

use serde_json::{Map, Value, json};

use super::description::{Description, Evidence};
use super::item::Item;
use super::pool::Pool;
use super::spelling::Spelling;
use super::writable::{Activations, Labels, Model, Writable, misfit};
use crate::checkpoint::read::blocks::FactorRole;
use crate::container::Scalar;
use crate::error::{Result, ensure};
use crate::family::{Config, pair_of_sizes};
use crate::family::{Role, View, is_surely_embedding, tower_of};
use crate::tensor::Format;

const METHOD: &str = "compressed-tensors";

const FORMATS: [(Format, &str); 4] = [
    (Format::MXFP4, "mxfp4-pack-quantized"),
    (Format::MXFP6_E2M3, "mxfp6-pack-quantized"),
    (Format::MXFP8_E4M3, "mxfp8-quantized"),
    (Format::NVFP4, "nvfp4-pack-quantized"),
];

/// The output heads that are not called `lm_head`, by model type.
const HEADS: [(&[&str], &str); 7] = [
    (&["bert"], "cls.predictions.decoder"),
    (&["roberta", "xlm-roberta", "camembert", "mpnet"], "lm_head.decoder"),
    (&["distilbert"], "vocab_projector"),
    (&["albert"], "predictions.decoder"),
    (&["modernbert"], "decoder"),
    (&["whisper"], "proj_out"),
    (&["gpt_neox"], "embed_out"),
];

pub(super) struct CompressedTensors;

impl Description for CompressedTensors {
    fn name(&self) -> &'static str {
        METHOD
    }

    fn claims(&self, evidence: &Evidence<'_>, pool: &Pool) -> bool {
        let by_names = || pool.parts().any(|part| part.name.ends_with("weight_packed"));
        evidence.config.quant_method().map_or_else(by_names, |method| method == METHOD)
    }

    fn spellings(&self) -> Vec<Spelling> {
        let spell = |format| match format {
            Format::MXFP8_E4M3 => Spelling::usual(format),
            _ => Spelling {
                elements: ("weight_packed", Scalar::U8),
                factor: (format == Format::NVFP4)
                    .then_some(("weight_global_scale", FactorRole::Divide)),
                ..Spelling::usual(format)
            },
        };
        [Format::MXFP4, Format::MXFP6_E2M3, Format::NVFP4, Format::MXFP8_E4M3].map(spell).into()
    }

    fn gather(&self, evidence: &Evidence<'_>, pool: &mut Pool) -> Result<()> {
        let quantization = evidence.config.quantization();
        let transforms = quantization["transform_config"]["config_groups"].as_object();
        if transforms.is_some_and(|groups| !groups.is_empty()) {
            // The blocks are rotated weights, so they are left to be listed as another scheme.
            return Ok(());
        }
        let groups = quantization["config_groups"].as_object().into_iter().flat_map(Map::values);
        let schemes: Vec<_> = groups.map(|group| &group["weights"]).collect();
        let is_declared = |format: &Format| {
            let wanted = scheme(*format);
            let keys = ["num_bits", "type", "group_size"];
            schemes.iter().any(|found| keys.iter().all(|&key| found[key] == wanted[key]))
        };
        let declared: Vec<_> =
            FORMATS.iter().map(|(format, _)| *format).filter(is_declared).collect();
        let mut spellings = self.spellings();
        // Without a config, FP8 under these names could be several other layouts.
        spellings
            .retain(|spelling| !quantization.is_null() || spelling.format != Format::MXFP8_E4M3);
        pool.gather(&spellings, |_| declared.clone())?;
        let tile = schemes.iter().find_map(|scheme| pair_of_sizes(&scheme["block_structure"]));
        tile.map_or(Ok(()), |tile| pool.gather_tiles(["weight", "weight_scale"], tile))
    }

    fn writable(&self) -> Option<&dyn Writable> {
        Some(self)
    }
}

impl Writable for CompressedTensors {
    fn loaded_by(&self) -> &[&str] {
        &["transformers", "vLLM"]
    }

    fn spelling(&self, format: Format) -> Option<Spelling> {
        self.spellings().into_iter().find(|spelling| spelling.format == format)
    }

    fn declares_activations(&self) -> bool {
        true
    }

    fn fuses_layers(&self) -> bool {
        true
    }

    fn check_model(&self, model: &Model<'_>, views: &[View]) -> Result<()> {
        model.config()?;
        ensure!(
            views.iter().all(|view| view.role != Role::Conv1d),
            Unsupported,
            "its loaders quantize only Linear layers, and this model has GPT-2's Conv1D layers, \
             whose weights are [in, out]"
        );
        Ok(())
    }

    fn objection(&self, model: &Model<'_>, view: &View, format: Format) -> Option<String> {
        let is_tied = model.config.is_some_and(|config| config.get("tie_word_embeddings") == true);
        match view.role {
            Role::Experts(_) => Some("fused experts, which this layout cannot hold".into()),
            Role::Head if is_tied => Some("the output head is tied to the embeddings".into()),
            _ if view.role == Role::Embedding || view.shape.len() != 2 => {
                Some("this layout holds only linear layers".into())
            }
            _ => misfit(view, &self.spelling(format)?, format.block_len()),
        }
    }

    fn label(&self, model: &Model<'_>, items: &[Item], labels: &mut Labels) -> Result<()> {
        let in_format = |format| items.iter().filter(move |item| item.format() == Some(format));
        let used: Vec<_> =
            FORMATS.into_iter().filter(|(format, _)| in_format(*format).next().is_some()).collect();
        let mut groups = Map::new();
        for &(format, name) in &used {
            let targets = match used.len() {
                1 => vec!["Linear"],
                _ => in_format(format).filter_map(Item::module).collect(),
            };
            let mut group = json!({"targets": targets, "format": name, "weights": scheme(format)});
            if model.activations == Activations::Dynamic {
                ensure!(
                    format.0.is_mx(),
                    Unsupported,
                    "{format} activations need calibrated scales"
                );
                group["input_activations"] = scheme(format);
                group["input_activations"]["dynamic"] = true.into();
            }
            groups.insert(format!("group_{}", groups.len()), group);
        }
        let quantization = json!({
            "quant_method": METHOD,
            "format": if let [(_, name)] = used[..] { name } else { "mixed-precision" },
            "quantization_status": "compressed",
            "config_groups": groups,
            "ignore": ignored(model.config()?, items),
        });
        labels.config.set("quantization_config", quantization);
        if used.len() > 1 {
            labels.warnings.push(
                "transformers runs mixed formats, but fails on them with `dequantize=True`".into(),
            );
        }
        // Its initializer reaches for each dense weight, even when none is missing.
        if model.config()?.model_type().ends_with("t5") {
            labels.warnings.push(
                "transformers loads T5 only with `CompressedTensorsConfig(dequantize=True)`".into(),
            );
        }
        Ok(())
    }
}

fn scheme(format: Format) -> Value {
    let (strategy, scale_dtype) = if format.0.is_mx() {
        ("group", "torch.uint8")
    } else {
        ("tensor_group", "torch.float8_e4m3fn")
    };
    json!({
        "num_bits": format.element_type().bits(),
        "type": "float",
        "strategy": strategy,
        "group_size": format.block_len(),
        "symmetric": true,
        "dynamic": false,
        "scale_dtype": scale_dtype,
    })
}

/// Every module that may be a dense Linear. One that is left out loads as garbage, silently.
fn ignored(config: &Config, items: &[Item]) -> BTreeSet<String> {
    let (quantized, dense): (Vec<_>, Vec<_>) =
        items.iter().filter(|item| item.shape.len() == 2).partition(|item| item.format().is_some());
    let modules = dense.iter().filter_map(|item| item.module());
    let mut ignored: BTreeSet<_> =
        modules.filter(|module| !is_surely_embedding(module)).map(str::to_owned).collect();

    // Loaders move a tower to another prefix, so it is also named wherever it may be.
    let towers = |items: &[&Item]| -> BTreeSet<_> {
        items.iter().filter_map(|item| tower_of(&item.name)).collect()
    };
    let dense_towers = &towers(&dense) - &towers(&quantized);
    ignored.extend(dense_towers.iter().map(|tower| format!(r"re:(.*\.)?{tower}\..*")));

    // A tied head is a Linear, but has no tensor.
    let named = HEADS.iter().find(|(types, _)| types.contains(&config.model_type()));
    let head = named.map_or("lm_head", |(_, head)| head);
    let has_vocabulary = !config.get("vocab_size").is_null()
        || items.iter().any(|item| item.role == Role::Embedding && item.shape.len() == 2);
    if has_vocabulary
        && !quantized.iter().any(|item| item.module().is_some_and(|module| module.ends_with(head)))
    {
        ignored.insert(head.to_owned());
        if items.iter().any(|item| item.name.starts_with("language_model.")) {
            ignored.insert(format!("language_model.{head}"));
        }
    }
    ignored
}

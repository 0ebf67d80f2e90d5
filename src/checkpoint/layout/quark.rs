//! AMD Quark's layout (`quant_method: quark`). Only the config tells MXFP6 E2M3 from E3M2. Read and
//! written.

use globset::Glob;
use serde_json::{Map, Value, json};

use super::description::{Description, LayoutHints};
use super::fp8;
use super::item::Item;
use super::model::Model;
use super::pool::Pool;
use super::schema::StorageSchema;
use super::server::{ServerLayout, modules};
use super::writable::{OutputMetadata, Writable};
use crate::checkpoint::decode::blocks::GlobalScaleForm;
use crate::encoding::Encoding;
use crate::encoding::fp8::{Fp8Format, TILE_LEN};
use crate::error::Result;
use crate::family::{Role, pair_of_sizes, short_name};
use crate::tensor::Format;

/// Each format, and its `dtype` in the config.
const DTYPES: [(Format, &str); 6] = [
    (Format::MXFP4, "fp4"),
    (Format::NVFP4, "fp4"),
    (Format::MXFP6_E2M3, "fp6_e2m3"),
    (Format::MXFP6_E3M2, "fp6_e3m2"),
    (Format::MXFP8_E4M3, "fp8_e4m3"),
    (Format::MXFP8_E5M2, "fp8_e5m2"),
];

pub(super) struct Quark;

impl Description for Quark {
    fn name(&self) -> &'static str {
        "quark"
    }

    fn claims(&self, hints: &LayoutHints<'_>, _: &Pool) -> bool {
        hints.config.quant_method() == Some("quark")
    }

    fn schemas(&self) -> Vec<StorageSchema> {
        DTYPES.map(|(format, _)| StorageSchema::usual(format)).into()
    }

    fn mixes_in_fp8(&self) -> bool {
        true
    }

    fn gather(&self, hints: &LayoutHints<'_>, pool: &mut Pool) -> Result<()> {
        let quantization = hints.config.quantization();
        let by_name = quantization["layer_quant_config"].as_object().into_iter().flatten();
        let by_name: Vec<_> = by_name
            .filter_map(|(glob, settings)| {
                Some((Glob::new(glob).ok()?.compile_matcher(), settings))
            })
            .collect();
        let by_type = &quantization["layer_type_quant_config"]["Linear"];
        let general =
            if by_type.is_null() { &quantization["global_quant_config"] } else { by_type };
        pool.gather(&self.schemas(), |name| {
            let module = short_name(name);
            formats(
                by_name
                    .iter()
                    .find(|(glob, _)| glob.is_match(module))
                    .map_or(general, |(_, settings)| settings),
            )
        })?;
        let mut all = by_name.iter().map(|(_, settings)| *settings).chain([general]);
        let tile = all.find_map(|settings| pair_of_sizes(&settings["weight"]["block_size"]));
        tile.map_or(Ok(()), |tile| fp8::gather_tiles(pool, ["weight", "weight_scale"], tile))
    }

    fn writable(&self) -> Option<&dyn Writable> {
        Some(self)
    }
}

impl ServerLayout for Quark {
    const INPUT_GLOBAL_SCALE: (&str, GlobalScaleForm) =
        ("input_scale_2", GlobalScaleForm::Multiply);
    const CACHE_SCALES: [&str; 2] = ["k_proj.output_scale", "v_proj.output_scale"];
    const SCALAR: &[usize] = &[];
    const USUAL_FORMAT: Format = Format::MXFP4;

    fn schema_for(format: Format) -> Option<StorageSchema> {
        Self.schema_of(format)
    }

    fn fp8_scales(format: Fp8Format, _: Role, tiles: [usize; 2]) -> (&'static str, Vec<usize>) {
        ("_scale", tiles[..if format == Fp8Format::Block { 2 } else { 1 }].into())
    }

    fn describe(model: &Model, items: &[Item], labels: &mut OutputMetadata) -> Result<()> {
        let mut modules = modules(model, items)?;
        // Some of SGLang's models look for a fused module only under its own name.
        for (first, fused) in [(".q_proj", ".qkv_proj"), (".gate_proj", ".gate_up_proj")] {
            let aliases = modules.iter().filter_map(|(module, &encoding)| {
                Some((format!("{}{fused}", module.strip_suffix(first)?), encoding))
            });
            modules.extend(aliases.collect::<Vec<_>>());
        }
        let count = |&encoding: &Encoding| {
            items.iter().filter(|item| item.encoding() == Some(encoding)).count()
        };
        let usual = Encoding::all().max_by_key(count).expect("there are some");
        // The star takes in a layer's experts, and keeps engines from taking a key for the cache's.
        let unusual = modules.iter().filter_map(|(module, &encoding)| {
            Some((
                format!("{module}*"),
                layer(model, encoding.filter(|&encoding| encoding != usual)?),
            ))
        });
        let mut cached = layer(model, usual);
        cached["output_tensors"] = fp8_tensor("per_tensor", Value::Null, false);
        let cache = ["*k_proj", "*v_proj"].into_iter().filter(|_| !model.scales.cache.is_empty());
        let cache: Map<_, _> = cache.map(|glob| (glob.into(), cached.clone())).collect();
        let dense =
            modules.iter().filter(|(_, encoding)| encoding.is_none()).map(|(module, _)| module);
        labels.config.set(
            "quantization_config",
            json!({
                "quant_method": Self.name(),
                "quant_mode": "eager_mode",
                "global_quant_config": layer(model, usual),
                "layer_type_quant_config": {},
                "layer_quant_config": unusual.chain(cache.clone()).collect::<Map<_, _>>(),
                "exclude": Vec::from_iter(dense),
                "kv_cache_quant_config": cache,
                "kv_cache_post_rope": !cache.is_empty(),
                "export": {
                    "kv_cache_group": Vec::from_iter(cache.keys()),
                    "min_kv_scale": 0.0,
                    "pack_method": "reorder",
                    "weight_format": "real_quantized",
                    "weight_merge_groups": null,
                },
            }),
        );
        Ok(())
    }
}

/// The settings of a layer in an encoding.
fn layer(model: &Model, encoding: Encoding) -> Value {
    let [weight, inputs] = match encoding {
        Encoding::Fp8(Fp8Format::Block) => {
            let mut both = [
                fp8_tensor("per_block", Value::Null, false),
                fp8_tensor("per_group", (-1).into(), true),
            ];
            both[0]["block_size"] = json!([TILE_LEN, TILE_LEN]);
            both[0]["observer_cls"] = "PerBlock2DMinMaxObserver".into();
            both[1]["group_size"] = TILE_LEN.into();
            both
        }
        Encoding::Mx(format) => [false, true].map(|is_dynamic| blocks(format, is_dynamic)),
        _ => {
            [fp8_tensor("per_channel", 0.into(), false), fp8_tensor("per_channel", 1.into(), true)]
        }
    };
    let inputs = model.rounds_inputs(encoding).then_some(inputs);
    json!({"weight": weight, "input_tensors": inputs, "output_tensors": null, "bias": null})
}

fn fp8_tensor(scheme: &str, axis: Value, is_dynamic: bool) -> Value {
    let observer = match scheme {
        "per_tensor" => "PerTensorMinMaxObserver",
        "per_channel" => "PerChannelMinMaxObserver",
        _ => "PerGroupMinMaxObserver",
    };
    json!({
        "dtype": "fp8_e4m3", "qscheme": scheme, "ch_axis": axis, "group_size": null,
        "is_dynamic": is_dynamic, "symmetric": true, "round_method": "half_even",
        "scale_type": "float32", "observer_cls": observer,
    })
}

/// The settings of MX blocks, or NVFP4's two stages.
fn blocks(format: Format, is_dynamic: bool) -> Value {
    let (_, dtype) =
        DTYPES.into_iter().find(|(known, _)| *known == format).expect("the layout holds it");
    let mut blocks = json!({
        "dtype": dtype, "qscheme": "per_group", "ch_axis": -1, "group_size": format.block_len(),
        "is_dynamic": is_dynamic, "symmetric": null, "round_method": "half_even",
        "scale_type": "float", "scale_format": "e8m0", "scale_calculation_mode": "even",
        "observer_cls": "PerBlockMXObserver",
    });
    if format.is_mx() {
        return blocks;
    }
    blocks["scale_type"] = "float32".into();
    blocks["scale_format"] = "float32".into();
    blocks["scale_calculation_mode"].take();
    let mut scales = fp8_tensor("per_tensor", Value::Null, false);
    scales["is_scale_quant"] = true.into();
    json!([blocks, scales])
}

fn formats(settings: &Value) -> Vec<Format> {
    // NVFP4 is a list of two stages, of which the first describes the elements.
    let weight = settings["weight"].get(0).unwrap_or(&settings["weight"]);
    DTYPES
        .iter()
        .filter(|(_, dtype)| weight["dtype"] == *dtype)
        .map(|(format, _)| *format)
        .collect()
}

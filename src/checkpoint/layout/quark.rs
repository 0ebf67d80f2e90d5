//! Reading AMD Quark checkpoints (`quant_method: quark`). Only the config tells MXFP6 E2M3 from
//! E3M2.

use globset::Glob;
use serde_json::Value;

use super::description::{Description, LayoutHints};
use super::pool::Pool;
use super::schema::StorageSchema;
use crate::error::Result;
use crate::family::short_name;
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
        })
    }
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

//! The gpt-oss layouts, in which only the stacked MoE experts are quantized, to MXFP4: Hugging
//! Face's tensor names (`_blocks`, `_scales`; read and written) and OpenAI's original ones (read
//! only).

use std::collections::BTreeSet;

use serde_json::json;

use super::description::{Description, LayoutHints};
use super::item::Item;
use super::model::Model;
use super::pool::Pool;
use super::schema::{Arrangement, PartSchema, StorageSchema};
use super::writable::{IsQuantized, OutputMetadata, Writable};
use crate::container::Scalar;
use crate::error::{Result, ensure};
use crate::family::{Config, ExpertForm, Family, Reason, Role, View, mlx, openai, reform};
use crate::tensor::Format;

const METHOD: &str = "mxfp4";

fn schema(elements: &'static str, scales: &'static str, arrangement: Arrangement) -> StorageSchema {
    let elements = PartSchema::new(elements, Scalar::U8);
    let scales = PartSchema::new(scales, Scalar::U8);
    StorageSchema {
        dense: "",
        elements,
        scales,
        arrangement,
        ..StorageSchema::usual(Format::MXFP4)
    }
}

pub(super) struct GptOss;

impl Description for GptOss {
    fn name(&self) -> &'static str {
        "gpt-oss"
    }

    fn claims(&self, hints: &LayoutHints<'_>, pool: &Pool) -> bool {
        let by_names = || pool.has_any(&self.schemas());
        hints.config.quant_method().map_or_else(by_names, |method| method == METHOD)
    }

    fn schemas(&self) -> Vec<StorageSchema> {
        vec![schema("_blocks", "_scales", Arrangement::TransposedBlocks)]
    }

    fn writable(&self) -> Option<&dyn Writable> {
        Some(self)
    }
}

impl Writable for GptOss {
    fn schema(&self, format: Format) -> Option<StorageSchema> {
        self.schema_of(format)
    }

    fn is_usual_for(&self, config: &Config) -> bool {
        Family::of(config).experts == ExpertForm::INTERLEAVED
    }

    fn is_for_servers(&self) -> bool {
        true
    }

    fn check_model(&self, model: &Model, _: &[View]) -> Result<()> {
        let config = model.config()?;
        let found = config.model_type();
        ensure!(
            self.is_usual_for(config),
            Unsupported,
            "the layout is only for gpt-oss, not for model type `{found}`"
        );
        Ok(())
    }

    fn unsupported_reason(&self, _: &Model, view: &View, format: Format) -> Option<Reason> {
        match view.role {
            Role::Expert { .. } | Role::Stack(_) => self.check_name_and_width(view, format),
            _ => Some(Reason::of_layout("this layout quantizes only experts")),
        }
    }

    fn arrange(&self, model: &Model, views: Vec<View>, _: IsQuantized<'_>) -> Result<Vec<View>> {
        reform(model.config()?, views, |_, _| Some(ExpertForm::INTERLEAVED))
    }

    fn label(&self, _: &Model, items: &[Item], labels: &mut OutputMetadata) -> Result<()> {
        let kept = items.iter().filter(|item| item.role.is_expert() && item.format().is_none());
        let kept: BTreeSet<_> =
            kept.filter_map(|item| Some(item.name.rsplit_once('.')?.0)).collect();
        let dense: Vec<_> = openai::ALWAYS_DENSE.into_iter().chain(kept).collect();
        let quantization = json!({"quant_method": METHOD, "modules_to_not_convert": dense});
        mlx::complete_config(&mut labels.config, items.iter().any(|item| item.role == Role::Head));
        labels.config.set("quantization_config", quantization);
        Ok(())
    }
}

pub(super) struct GptOssOriginal;

impl Description for GptOssOriginal {
    fn name(&self) -> &'static str {
        "gpt-oss-original"
    }

    fn claims(&self, _: &LayoutHints<'_>, pool: &Pool) -> bool {
        pool.parts().any(|part| part.name.ends_with(".blocks") && part.dtype == Scalar::U8)
    }

    fn schemas(&self) -> Vec<StorageSchema> {
        vec![schema(".blocks", ".scales", Arrangement::Blocks)]
    }
}

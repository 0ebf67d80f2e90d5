//! gpt-oss, whose stacked experts are MXFP4, under Hugging Face's names and under OpenAI's.

use std::collections::BTreeSet;

use serde_json::json;

use super::description::{Description, Evidence};
use super::item::Item;
use super::model::Model;
use super::pool::Pool;
use super::schema::{Arrangement, Spelled, Spelling};
use super::writable::{IsPacked, Labels, Writable};
use crate::container::Scalar;
use crate::error::{Result, ensure};
use crate::family::{Config, Family, Form, Reason, Role, View, mlx, openai, reform};
use crate::tensor::Format;

const METHOD: &str = "mxfp4";

fn spelling(elements: &'static str, scales: &'static str, arrangement: Arrangement) -> Spelling {
    let elements = Spelled::new(elements, Scalar::U8);
    let scales = Spelled::new(scales, Scalar::U8);
    Spelling { dense: "", elements, scales, arrangement, ..Spelling::usual(Format::MXFP4) }
}

pub(super) struct GptOss;

impl Description for GptOss {
    fn name(&self) -> &'static str {
        "gpt-oss"
    }

    fn claims(&self, evidence: &Evidence<'_>, pool: &Pool) -> bool {
        let by_names = || pool.has_any(&self.spellings());
        evidence.config.quant_method().map_or_else(by_names, |method| method == METHOD)
    }

    fn spellings(&self) -> Vec<Spelling> {
        vec![spelling("_blocks", "_scales", Arrangement::TransposedBlocks)]
    }

    fn writable(&self) -> Option<&dyn Writable> {
        Some(self)
    }
}

impl Writable for GptOss {
    fn spelling(&self, format: Format) -> Option<Spelling> {
        self.spelling_of(format)
    }

    fn is_usual_for(&self, config: &Config) -> bool {
        Family::of(config).experts == Form::INTERLEAVED
    }

    fn fuses_layers(&self) -> bool {
        true
    }

    fn check_model(&self, model: &Model, _: &[View]) -> Result<()> {
        let config = model.config()?;
        let found = config.model_type();
        ensure!(
            self.is_usual_for(config),
            Unsupported,
            "it is for gpt-oss, not for model type `{found}`"
        );
        Ok(())
    }

    fn objection(&self, _: &Model, view: &View, format: Format) -> Option<Reason> {
        match view.role {
            Role::Expert { .. } | Role::Stack(_) => self.misspelling(view, format),
            _ => Some(Reason::of_layout("this layout quantizes only experts")),
        }
    }

    fn arrange(&self, model: &Model, views: Vec<View>, _: IsPacked<'_>) -> Result<Vec<View>> {
        reform(model.config()?, views, |_, _| Some(Form::INTERLEAVED))
    }

    fn label(&self, _: &Model, items: &[Item], labels: &mut Labels) -> Result<()> {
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

    fn claims(&self, _: &Evidence<'_>, pool: &Pool) -> bool {
        pool.parts().any(|part| part.name.ends_with(".blocks") && part.dtype == Scalar::U8)
    }

    fn spellings(&self) -> Vec<Spelling> {
        vec![spelling(".blocks", ".scales", Arrangement::Blocks)]
    }
}

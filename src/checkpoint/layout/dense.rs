//! The dense layout: checkpoints in which nothing is quantized. Detection falls back to it, and
//! dequantizing writes it.

use super::description::{Description, LayoutHints};
use super::model::{Model, Naming};
use super::pool::Pool;
use super::writable::{Container, IsQuantized, Writable};
use crate::error::Result;
use crate::family::{ExpertBlock, Family, View, reform};

pub(super) struct Dense;

impl Description for Dense {
    fn name(&self) -> &'static str {
        "dense"
    }

    fn claims(&self, _: &LayoutHints<'_>, _: &Pool) -> bool {
        true
    }

    fn writable(&self) -> Option<&dyn Writable> {
        Some(self)
    }
}

impl Writable for Dense {
    fn naming(&self) -> Option<Naming> {
        None
    }

    fn container(&self) -> Container {
        Container::FolderOrFile
    }

    fn holds_dense_models(&self) -> bool {
        true
    }

    /// Restores MoE experts that were split for an engine to the form of the model's class.
    fn arrange(&self, model: &Model, views: Vec<View>, _: IsQuantized<'_>) -> Result<Vec<View>> {
        let Some(config) = &model.config else { return Ok(views) };
        let published = model.published_form();
        let is_split =
            ExpertBlock::among(&views, published).iter().any(|block| block.form.is_one_by_one());
        let implied = (is_split && Family::of(config).is_known()).then_some(published);
        let form = model.first_form.or(implied);
        reform(config, views, |block, _| {
            form.filter(|form| !(form.is_one_by_one() && block.form.is_one_by_one()))
        })
    }
}

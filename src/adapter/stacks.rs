//! Merges LoRA updates of MoE experts (`target_parameters`). PEFT trains experts fused and stacked,
//! as transformers holds them, while the base checkpoint may store them one by one.

use std::collections::HashMap;

use super::config::{BY_PEFT, common_name};
use super::merger::{Merger, fitting_axes};
use super::pieces::Update;
use crate::checkpoint::decode::lora::{LoraParams, Start};
use crate::error::{Result, error};
use crate::family::{ExpertBlock, View, reform};

struct Stacked {
    /// The parameter's name in the adapter's config.
    parameter: String,
    view: View,
}

impl Merger<'_> {
    pub(super) fn update_stack(&mut self, update: &Update) -> Result<()> {
        if self.lora.parameters().is_empty() {
            return Err(self.missing(&update.weight));
        }
        let Some(Stacked { parameter, view }) = self.find_stack(update)? else {
            let base = self.base.path().display();
            return Err(error!(
                Unsupported,
                "updates experts in a form that {base} does not store{BY_PEFT}"
            ));
        };
        let rank = update.total_rank() / view.shape[0];
        let portion = LoraParams {
            input_axis: self.input_axis(&view.shape, view.role, update)?,
            rank,
            scale: self.lora.scale(&parameter, rank)?,
            start: Start::default(),
        };
        if let Some(tensor) = view.whole() {
            return self.attach(tensor, update, portion);
        }
        // Each run is all of one expert's gate, up or down.
        let mut row = 0;
        for run in view.runs(0..view.geometry().rows()) {
            let start = Start { matrix: row / view.shape[1], row: row % view.shape[1] };
            let of_matrix = LoraParams { input_axis: portion.input_axis - 1, start, ..portion };
            self.attach(run.source.tensor, update, of_matrix)?;
            row += run.rows.len();
        }
        Ok(())
    }

    /// The stack of experts that an update is for. The update is named after the experts' module,
    /// so only its shape tells which projection it belongs to.
    fn find_stack(&mut self, update: &Update) -> Result<Option<Stacked>> {
        if self.stacks.is_none() {
            self.stacks = Some(self.stacks_in_memory()?);
        }
        let fitting = |leaf: &str| {
            let parameter = format!("{}.{leaf}", update.site.module);
            let view = self.stacks.as_ref()?.get(&common_name(&self.config, &parameter))?;
            let fits = !fitting_axes(&view.shape, update).is_empty();
            fits.then(|| Stacked { parameter, view: view.clone() })
        };
        let mut found = self.lora.parameters().into_iter().filter_map(fitting);
        Ok(found.next().filter(|_| found.next().is_none()))
    }

    fn stacks_in_memory(&self) -> Result<HashMap<String, View>> {
        let fuse = |block: &ExpertBlock, _: &[View]| {
            (block.form.is_one_by_one() && !block.form.is_transposed()).then(|| block.fused_form())
        };
        let views = reform(&self.config, self.base.views(), fuse)?;
        let stacks = views.into_iter().filter(|view| view.shape.len() == 3);
        Ok(stacks.map(|view| (common_name(&self.config, &view.name), view)).collect())
    }
}

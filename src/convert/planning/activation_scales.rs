//! Static activation scales (NVFP4 input global scales) and KV cache scales: carries them into the
//! output, or reserves them for calibration, and warns of those that are dropped.

use std::collections::BTreeSet;

use super::draft::Draft;
use crate::block::{TensorFactor, nvfp4_global_scale};
use crate::checkpoint::decode::blocks::GlobalScaleForm;
use crate::checkpoint::layout::{InputSummary, Item, Naming, cache_scale_of};
use crate::checkpoint::{Activations, Checkpoint, KvCache};
use crate::convert::Recipe;
use crate::convert::report::summary::first_and_more;
use crate::convert::task::Task;
use crate::encoding::Encoding;
use crate::error::{Result, ensure, error};
use crate::family::{Role, View, attention_of};
use crate::region::cut;
use crate::tensor::Format;
use crate::warning::{Warning, warning};

/// The indices of the source's scale tensors that the output stores.
type Placed = BTreeSet<usize>;

impl Draft<'_> {
    /// Decides the output's activation and KV cache scales. `tasks` are in the order of `items`.
    pub(in crate::convert) fn settle_scales(
        &mut self,
        items: &[Item],
        tasks: &[Task],
    ) -> Result<()> {
        let mut placed = Placed::new();
        if self.keeps_codes {
            self.carry_scales(items, tasks, &mut placed)?;
        } else if self.model.activations == Activations::Dynamic
            && self.writable.needs_input_global_scales()
        {
            self.leave_room_for_input_global_scales(items, tasks)?;
        }
        self.warn_of_dropped_scales(items, &placed);
        Ok(())
    }

    fn carry_scales(&mut self, items: &[Item], tasks: &[Task], placed: &mut Placed) -> Result<()> {
        let input_global_scales = self.input_global_scales(items, tasks, placed)?;
        let is_served = !input_global_scales.is_empty() || !items.iter().any(is_nvfp4);
        let declared = self.source.activations().declarations.summary();
        if declared == Some(InputSummary::LikeWeights)
            && self.writable.carries_activations()
            && is_served
        {
            self.model.activations = Activations::Dynamic;
        }
        self.model.scales.input_global_scales = input_global_scales;
        if self.writable.carries_activations() && self.model.naming == Naming::Transformers {
            let layers = items.iter().filter(|item| item.role == Role::Linear);
            let cache = self
                .source
                .activations()
                .cache_scales(layers.filter_map(|item| attention_of(&item.name)))?;
            self.model.scales.cache =
                cache.into_iter().map(|(module, scales)| (module, Some(scales))).collect();
        }
        Ok(())
    }

    /// Leaves room for the KV cache scales of each attention that calibration runs.
    pub(in crate::convert) fn leave_room_for_cache_scales(
        &mut self,
        recipe: &Recipe,
    ) -> Result<()> {
        if recipe.kv_cache != Some(KvCache::Fp8) {
            return Ok(());
        }
        let reached = recipe.reached.as_ref().ok_or_else(|| {
            error!(
                Unsupported,
                "an FP8 cache needs calibrated scales; `Recipe::calibration` measures them"
            )
        })?;
        let run = self.loadable().iter().filter(|view| reached.contains(&view.first_tensor()));
        let attentions = run.filter_map(|view| attention_of(&view.name));
        self.model.scales.cache = attentions.map(|module| (module.to_owned(), None)).collect();
        ensure!(
            !self.model.scales.cache.is_empty(),
            Unsupported,
            "has no attention that engines take KV cache scales for: none with a `k_proj`, a `qkv_proj` or a latent"
        );
        Ok(())
    }

    /// Gives each NVFP4 weight the caller's input global scale, or room for calibration's.
    fn leave_room_for_input_global_scales(&mut self, items: &[Item], tasks: &[Task]) -> Result<()> {
        for (_, task) in items.iter().zip(tasks).filter(|(item, _)| is_nvfp4(item)) {
            let given = self
                .given
                .input_amax(&task.view)
                .map(nvfp4_global_scale)
                .map(TensorFactor::Multiply);
            if given.is_none() && !self.measures_inputs {
                let unmeasured = error!(
                    Unsupported,
                    "nvfp4 activations need calibrated scales; `Recipe::calibration` measures them"
                );
                return self.source.tensor_of(&task.view).locate_error(Err(unmeasured));
            }
            self.model.scales.input_global_scales.push((task.item, Vec::from_iter(given)));
        }
        Ok(())
    }

    /// Whether a tensor in this format would need an input global scale that calibration cannot give.
    pub(in crate::convert) fn lacks_input_global_scale(
        &self,
        recipe: &Recipe,
        view: &View,
        format: Encoding,
    ) -> bool {
        format == Format::NVFP4
            && self.model.activations == Activations::Dynamic
            && self.writable.needs_input_global_scales()
            && recipe
                .reached
                .as_ref()
                .is_some_and(|reached| !reached.contains(&view.first_tensor()))
    }

    fn warn_of_dropped_scales(&mut self, items: &[Item], placed: &Placed) {
        let activations = self.source.activations();
        let dropped =
            activations.tensors.iter().enumerate().filter(|(index, _)| !placed.contains(index));
        let (mut of_cache, of_inputs): (Vec<_>, Vec<_>) = dropped
            .map(|(_, stored)| &*stored.part.name)
            .partition(|name| cache_scale_of(name).is_some());
        let cache = &self.model.scales.cache;
        of_cache.retain(|_| cache.is_empty());
        let is_dense = !items
            .iter()
            .filter_map(Item::encoding)
            .any(|encoding| self.model.rounds_inputs(encoding));
        let loses_inputs = is_dense
            && activations
                .declarations
                .summary()
                .is_some_and(|inputs| inputs != InputSummary::Dense);
        let loses_kv_cache = activations.cache.is_some() && cache.is_empty();
        // A dequantized output has nothing left that a quantization config could apply to.
        let is_quantized = items.iter().any(Item::is_quantized);
        self.warnings.extend(drop_warning("activations", of_inputs, loses_inputs && is_quantized));
        self.warnings.extend(drop_warning(
            "the KV cache",
            of_cache,
            loses_kv_cache && is_quantized,
        ));
    }

    /// The input global scales by item. Engines want them for every NVFP4 weight, or for none.
    fn input_global_scales(
        &self,
        items: &[Item],
        tasks: &[Task],
        placed: &mut Placed,
    ) -> Result<Vec<(usize, Vec<TensorFactor>)>> {
        let declared = self.source.activations().declarations.summary();
        if declared.is_some_and(|inputs| inputs != InputSummary::LikeWeights) {
            return Ok(Vec::new());
        }
        let mut all = Vec::new();
        let mut used = Placed::new();
        for (item, task) in items.iter().zip(tasks).filter(|(item, _)| is_nvfp4(item)) {
            let place =
                self.writable.input_global_scale(&self.model, item, GlobalScaleForm::Multiply);
            match read_input_global_scales(self.source, &task.view, &mut used)? {
                Some(global_scales) if place.and(item.module()).is_some() => {
                    all.push((task.item, global_scales))
                }
                _ => return Ok(Vec::new()),
            }
        }
        placed.append(&mut used);
        Ok(all)
    }
}

fn is_nvfp4(item: &Item) -> bool {
    item.format() == Some(Format::NVFP4)
}

/// Reads one input global scale per matrix of a view. Fused rows take the largest, as in engines.
fn read_input_global_scales(
    source: &Checkpoint,
    view: &View,
    used: &mut Placed,
) -> Result<Option<Vec<TensorFactor>>> {
    let rows = view.geometry().rows();
    let mut global_scales = Vec::new();
    for matrix in cut(0..rows, (rows / view.matrices().max(1)).max(1)) {
        let mut runs = view.runs(matrix);
        runs.dedup_by_key(|run| run.source);
        let mut of_runs = Vec::new();
        for run in runs {
            let weight = &source.tensors()[run.source.tensor];
            let row = run.rows.start;
            let rows = run.source.geometry.rows();
            let Some(found) = source.activations().input_global_scale(weight, row, rows)? else {
                return Ok(None);
            };
            of_runs.push(found.global_scale);
            used.insert(found.tensor);
        }
        global_scales
            .extend(of_runs.into_iter().max_by(|a, b| a.apply(1.0).total_cmp(&b.apply(1.0))));
    }
    Ok(Some(global_scales).filter(|global_scales| !global_scales.is_empty()))
}

fn drop_warning(subject: &str, dropped: Vec<&str>, loses_declaration: bool) -> Option<Warning> {
    match first_and_more(dropped.into_iter()) {
        Some(names) => {
            Some(warning!(ScalesDropped, "the output drops scales of {subject}: {names}"))
        }
        None => loses_declaration.then(|| {
            warning!(
                ScalesDropped,
                "the source tells engines to quantize {subject}, and the output does not"
            )
        }),
    }
}

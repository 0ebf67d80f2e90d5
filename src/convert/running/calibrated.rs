//! Runs calibration (GPTQ and smoothing, in `crate::model`) for a plan, layer by layer. Writes each
//! layer's weights, and records it so that a run can be resumed.

use std::fs::{self, File};
use std::io::Write;
use std::path::Path;
use std::time::Duration;

use bytemuck::Pod;

use super::step::Loss;
use super::substitutes::Substitutes;
use super::tally::Tally;
use crate::checkpoint::Layout;
use crate::checkpoint::write::transaction::Transaction;
use crate::convert::plan::Plan;
use crate::convert::recipe::{Recipe, SizeLimit};
use crate::convert::report::summary::first_and_more;
use crate::convert::task::{Action, Task, groups};
use crate::error::{ErrorKind, Locate, Result};
use crate::family::modules::loading_class;
use crate::family::{Config, Role, attention_of};
use crate::model::{Calibrator, Estimate, INSTALL, LayerResult, Treatment, has_transformers};
use crate::progress::Monitor;
use crate::warning::warning;

const TOKENS_FILE: &str = "tokens";
const SENSITIVITIES_FILE: &str = "sensitivities";

impl Plan<'_> {
    /// The memory and the time that running the plan will take, if it calibrates.
    pub fn estimate(&self) -> Option<Estimate> {
        self.calibrator.as_ref()?.estimate(1).ok()
    }

    pub(in crate::convert) fn prepare_calibration(&mut self, calibrator: Calibrator) {
        self.summary.warn(calibrator.short_text_warning());
        self.summary.warn([warning!(
            Rescaled,
            "calibration rescales norms and weights together and lowers their SNR on purpose, so judge the result with `eval`"
        )]);
        let (projections, mut rounded) = (calibrator.projections(), Vec::new());
        for task in &mut self.tasks {
            let Action::Quantize(method) = &mut task.action else { continue };
            let tensor = self.source.tensor_of(&task.view);
            if projections.contains(&task.view.first_tensor()) {
                method.rule = None;
            } else if task.view.role != Role::Embedding {
                // An embedding is looked up, so it has no inputs to calibrate on.
                rounded.push(tensor.name());
            }
        }
        rounded.dedup();
        if let Some(names) = first_and_more(rounded.into_iter()) {
            self.summary.warn([warning!(
                NotCalibrated,
                "calibration reaches only the layers that the model runs; it leaves {names} to rounding"
            )]);
        }
        (self.summary.calibrated, self.calibrator) = (true, Some(calibrator));
    }

    /// Tells in the summary of a narrow, rounded model how it could lose less.
    pub(in crate::convert) fn suggest_calibration(&mut self, recipe: &Recipe) {
        let is_wide = |limit: &SizeLimit| matches!(limit, SizeLimit::Bits(8.0..));
        if recipe.format.bits_per_weight() >= 6.0
            || !recipe.tensors.is_empty()
            || recipe.limits.iter().any(is_wide)
        {
            return;
        }
        let may_take_matrix =
            self.source.layout() == Layout::GGUF && self.summary.layout == Layout::GGUF;
        // With a size of the user's, a GGUF is free of MXFP4 too.
        let is_held = self.summary.layout == Layout::GGUF && recipe.limits == [SizeLimit::Usual];
        let size = if is_held {
            format!("--bits {:.2} ", self.report().bits_per_weight)
        } else {
            String::new()
        };
        self.report.take();
        let instead =
            if recipe.importance_matrix.is_some() { " in place of --imatrix" } else { "" };
        self.summary.tip = match Calibrator::estimate_self_sampled(&self.source, recipe.is_mix) {
            Ok(Estimate { time, .. }) => Some(format!(
                "{size}--self-calibrate{instead} loses far less, and takes about {} here",
                roughly(time)
            )),
            Err(_) if may_take_matrix && recipe.importance_matrix.is_none() => Some(format!(
                "{size}--imatrix FILE, with llama-imatrix's file, loses far less in about the same time"
            )),
            Err(error)
                if error.kind() == ErrorKind::Unsupported
                    && self.source.config().is_some_and(is_language_model) =>
            {
                let place = if has_transformers() {
                    String::new()
                } else {
                    format!(", in the Python package's command; {INSTALL}")
                };
                Some(format!("{size}--self-calibrate{instead} loses far less{place}"))
            }
            Err(_) => None,
        };
    }

    /// The sensitivities that the mix of an interrupted run was chosen by. On another device, or on a
    /// GPU, they would come out a little different, and could give another mix.
    pub(in crate::convert) fn kept_sensitivities(&self) -> Option<Vec<f64>> {
        let kept = read_kept(&self.output.resume_folder()?.join(SENSITIVITIES_FILE)).ok()?;
        (kept.len() == self.source.tensors().len()).then_some(kept)
    }

    /// Calibrates and writes the layers that are not finished yet.
    pub(in crate::convert) fn calibrate(
        &self,
        transaction: &Transaction<'_>,
        monitor: &Monitor<'_>,
        tally: &mut Tally,
    ) -> Result<()> {
        let Some(calibrator) = self.calibrator.as_ref().filter(|_| !tally.finished.is_calibrated)
        else {
            return Ok(());
        };
        let folder = self.work_folder();
        let tokens = match folder.as_ref().filter(|_| tally.finished.layers.is_some()) {
            Some(folder) => read_kept(&folder.join(TOKENS_FILE))?,
            None => {
                let tokens = calibrator.tokens(monitor).in_file(self.source.path())?;
                folder.iter().try_for_each(|folder| keep(&folder.join(TOKENS_FILE), &tokens))?;
                tally.finished.layers = Some(0);
                transaction.record(&tally.take_record())?;
                if let Some((folder, measured)) =
                    folder.as_ref().zip(calibrator.measured_sensitivities())
                {
                    keep(&folder.join(SENSITIVITIES_FILE), measured)?;
                }
                tokens
            }
        };
        let finished = tally.finished.layers.unwrap_or_default();

        let measures_cache = !self.output.manifest.model.scales.cache.is_empty();
        let finish_layer = &mut |result| {
            self.write_layer(&result, transaction, monitor, tally)?;
            tally.finished.layers = tally.finished.layers.map(|layers| layers + 1);
            transaction.record(&tally.take_record())
        };
        calibrator
            .run(
                &tokens,
                (&self.treatments(), measures_cache),
                (finished, folder),
                finish_layer,
                monitor,
            )
            .in_file(self.source.path())?;
        tally.finished.is_calibrated = true;
        transaction.record(&tally.take_record())
    }

    pub(super) fn treatments(&self) -> Vec<Treatment> {
        let mut treatments = vec![Treatment::Fixed; self.source.tensors().len()];
        for tasks in groups(&self.tasks) {
            let group = tasks[0].view.first_tensor();
            for task in tasks {
                let dtype = self.slots(task).dtype();
                let treatment = match task.action {
                    Action::Quantize(method) => {
                        let quantizes_activations =
                            self.output.manifest.model.rounds_inputs(method.encoding);
                        Treatment::Quantize {
                            method,
                            quantizes_activations,
                            group,
                            shuffle: task.view.shuffle,
                        }
                    }
                    _ if dtype.is_dense_float() => Treatment::Dense(dtype),
                    _ => Treatment::Fixed,
                };
                task.view.sources().iter().for_each(|source| treatments[source.tensor] = treatment);
            }
        }
        treatments
    }

    fn write_layer(
        &self,
        result: &LayerResult,
        transaction: &Transaction<'_>,
        monitor: &Monitor<'_>,
        tally: &mut Tally,
    ) -> Result<()> {
        let substitutes = Substitutes::new(result);
        let tensors = substitutes.tensors();
        let draws_on = |task: &&Task| {
            task.view.sources().iter().any(|source| tensors.contains(&source.tensor))
        };
        for task in self.tasks.iter().filter(draws_on) {
            monitor.advance(0)?;
            self.source.tensor_of(&task.view).locate_error(substitutes.write(
                self,
                task,
                &transaction.writer,
            ))?;
            tally.replace(task);
        }
        for (keys, scales) in &result.cache_scales {
            let tasks = self.tasks.iter().filter(|task| task.view.first_tensor() == *keys);
            let attention = tasks.filter_map(|task| attention_of(&task.view.name));
            let members =
                attention.filter_map(|module| self.output.manifest.cache_scales_of(module));
            for (member, scale) in members.flatten().zip(scales) {
                transaction.writer.write_bytes(
                    &self.output.slots[member],
                    0,
                    &scale.to_le_bytes(),
                )?;
            }
        }
        for fitted in &result.fitted {
            tally.add(Loss { tensor: fitted.runs[0].source.tensor, error: fitted.error });
        }
        tally.finished.undersampled += result.undersampled;
        Ok(())
    }
}

fn keep<T: Pod>(path: &Path, values: &[T]) -> Result<()> {
    let mut file = File::create(path).in_file(path)?;
    file.write_all(bytemuck::cast_slice(values)).and_then(|()| file.sync_all()).in_file(path)
}

fn read_kept<T: Pod>(path: &Path) -> Result<Vec<T>> {
    Ok(bytemuck::pod_collect_to_vec(&fs::read(path).in_file(path)?))
}

fn is_language_model(config: &Config) -> bool {
    loading_class(config) == "AutoModelForCausalLM"
        || config.is_multimodal() && loading_class(config).ends_with("ForConditionalGeneration")
}

fn roughly(time: Duration) -> String {
    match time.as_secs() {
        ..90 => "a minute".into(),
        seconds @ ..5400 => format!("{} minutes", (seconds + 30) / 60),
        seconds => format!("{} hours", seconds.saturating_add(1800) / 3600),
    }
}

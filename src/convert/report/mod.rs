//! [`Report`]: what a conversion wrote or would write, with sizes, per-tensor formats and errors,
//! warnings, and the engines that load it.

pub(super) mod mix_table;
pub(super) mod summary;

use std::collections::BTreeMap;

use serde::Serialize;

use super::side_files::SideFiles;
use super::task::{Action, Task};
use super::{Gpu, GpuSupport};
use crate::block::ScaleRule;
use crate::checkpoint::write::output::Output;
use crate::checkpoint::{Checkpoint, Layout, TensorInfo};
use crate::encoding::Encoding;
use crate::error::Result;
use crate::family::{KeepCode, Reason, Source};
use crate::tensor::{ErrorStats, Format};
use crate::warning::{Warning, WarningCode};

/// The outcome of a [`Plan`](crate::Plan). It displays as a summary for people, and serializes as
/// the command line's JSON.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Report {
    /// The output's path, as text. For a split GGUF, the path of its first shard.
    pub output: String,
    /// The path of the file beside a GGUF that holds the vision tower. Only the sizes count it.
    pub mmproj: Option<String>,
    /// The layout that is written.
    pub layout: Layout,
    /// The programs that run this output correctly. The warnings say why a usual one is left out.
    pub loaded_by: Vec<String>,
    /// Details of the inference engines among `loaded_by`.
    pub engines: Vec<EngineReport>,
    /// The most GPUs that a server may split the output among by tensor parallelism, if 8 would cut
    /// a block.
    pub max_tensor_parallelism: Option<usize>,
    /// The command's flags that the recipe's [GPU](crate::Recipe::gpu) stands for.
    pub gpu_flags: Option<String>,
    /// A POSIX shell command that loads the output in the first of `loaded_by`, or in the first
    /// server if the recipe names a GPU.
    pub next_command: String,
    /// The size of the source's weight files.
    pub source_bytes: u64,
    /// The size of the output's weight files.
    pub output_bytes: u64,
    /// The size of the whole output, with its config, tokenizer and other files.
    pub total_bytes: u64,
    /// The recipe's [target size](crate::Recipe::target_size).
    pub target_bytes: Option<u64>,
    /// The bits stored for each weight of the whole model, with scales, padding and dense tensors.
    pub bits_per_weight: f64,
    /// The share of all weights that is quantized, from 0 to 1.
    pub quantized_share: f64,
    /// Whether codes and scales are chosen by calibration.
    pub calibrated: bool,
    /// The error over all tensors that were quantized by this run.
    pub error: Option<ErrorStats>,
    /// What the user should know, in words that may change.
    pub warnings: Vec<String>,
    /// The code of each of `warnings`.
    pub warning_codes: Vec<WarningCode>,
    /// The side files, such as the tokenizer, that are copied from the source.
    pub copied_files: Vec<String>,
    /// The files and folders of the source that no loader or reader needs, and that stay behind.
    pub skipped_files: Vec<String>,
    /// The models of a pipeline that are copied as they are. Only the total size counts them.
    pub copied_components: Vec<String>,
    /// Every tensor of the source that the output holds, in order of their names.
    pub tensors: Vec<TensorReport>,
    /// How to lose less. It has a measured time, so only the summary shows it.
    #[serde(skip)]
    pub(in crate::convert) tip: Option<String>,
}

/// An inference engine that runs the output of a [`Report`] correctly.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct EngineReport {
    /// The engine's name.
    pub name: String,
    /// Whether the engine was run on this family, layout and format. If not, the claim was only
    /// checked against its code.
    pub was_run: bool,
    /// The Python argument, or the flags, with which the engine runs the output as it is declared.
    pub load_option: Option<String>,
    /// A POSIX shell command that loads the output in the engine.
    pub command: String,
    /// How the engine runs the output on each GPU, if it is a server.
    pub gpus: BTreeMap<Gpu, GpuSupport>,
}

/// One tensor of a [`Report`].
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct TensorReport {
    /// The tensor's name in the source.
    pub name: String,
    /// The logical shape.
    pub shape: Vec<usize>,
    /// The encoding in the output, or `None` if the tensor is dense. In JSON it is `format`.
    #[serde(rename = "format")]
    pub encoding: Option<Encoding>,
    /// The encoding, if it is an MX format or NVFP4.
    #[serde(skip)]
    pub format: Option<Format>,
    /// The scale rule, or `None` if calibration or NVFP4's default formula chose the scales.
    pub scale_rule: Option<ScaleRule>,
    /// The size in the output.
    pub bytes: u64,
    /// Why the tensor was kept dense, or in the source's FP8, in words that may change.
    pub kept: Option<String>,
    /// The code of the reason in `kept`.
    pub kept_code: Option<KeepCode>,
    /// The quantization error, once the plan has run.
    pub error: Option<ErrorStats>,
}

impl TensorReport {
    pub(in crate::convert) fn weights(&self) -> f64 {
        self.shape.iter().product::<usize>() as f64
    }
}

/// What becomes of a tensor of the source, however it is split or joined.
#[derive(Clone, Copy, Default)]
pub(in crate::convert) struct Outcome {
    encoding: Option<Encoding>,
    scale_rule: Option<ScaleRule>,
    bytes: u64,
}

/// The outcome of each source tensor; `None` for one that is left out.
pub(in crate::convert) fn outcomes(
    source: &Checkpoint,
    tasks: &[Task],
    output: &Output,
) -> Vec<Option<Outcome>> {
    let mut outcomes = vec![None::<Outcome>; source.tensors().len()];
    for task in tasks.iter().filter(|task| !output.manifest.is_of_mmproj(task.item)) {
        let sources = task.view.sources();
        let slots = &output.slots[task.item];
        for &Source { tensor, .. } in sources {
            let outcome = outcomes[tensor].get_or_insert_default();
            outcome.encoding = output.manifest.items[task.item].encoding();
            outcome.bytes += slots.bytes() / sources.len() as u64;
            if let Action::Quantize(method) = task.action {
                outcome.scale_rule = method.rule;
            }
        }
    }
    outcomes
}

impl Report {
    pub(in crate::convert) fn new(
        source: &Checkpoint,
        output: &Output,
        side_files: &SideFiles,
    ) -> Result<Self> {
        let skipped = side_files.skipped.iter();
        Ok(Self {
            output: output.entry().display().to_string(),
            mmproj: output.mmproj().map(|path| path.display().to_string()),
            layout: output.manifest.layout,
            loaded_by: Vec::new(),
            engines: Vec::new(),
            max_tensor_parallelism: None,
            gpu_flags: None,
            next_command: String::new(),
            source_bytes: source.files().bytes,
            output_bytes: output.weight_bytes(),
            total_bytes: output.total_bytes()?,
            target_bytes: None,
            bits_per_weight: 0.0,
            quantized_share: 0.0,
            calibrated: false,
            error: None,
            warnings: Vec::new(),
            warning_codes: Vec::new(),
            copied_files: output.copied_files().map(|path| path.display().to_string()).collect(),
            skipped_files: skipped.map(|path| path.display().to_string()).collect(),
            copied_components: source.copied_components(),
            tensors: Vec::new(),
            tip: None,
        })
    }

    pub(in crate::convert) fn warn(&mut self, warnings: impl IntoIterator<Item = Warning>) {
        for Warning { code, text } in warnings {
            self.warnings.push(text);
            self.warning_codes.push(code);
        }
    }

    /// Adds the per-tensor list and its totals. The slices are per source tensor; `errors` is empty
    /// before a run.
    pub(in crate::convert) fn with_tensors(
        self,
        source: &Checkpoint,
        outcomes: &[Option<Outcome>],
        reasons: &[Option<Reason>],
        errors: &[Option<ErrorStats>],
    ) -> Self {
        let report = |(index, info): (usize, &TensorInfo)| {
            let Outcome { encoding, scale_rule, bytes } = outcomes[index]?;
            Some(TensorReport {
                name: info.name().into(),
                shape: info.shape().into(),
                encoding,
                format: encoding.and_then(Encoding::format),
                scale_rule,
                bytes,
                kept: reasons[index].as_ref().map(|reason| reason.text.to_string()),
                kept_code: reasons[index].as_ref().map(|reason| reason.code),
                error: errors.get(index).copied().flatten(),
            })
        };
        let tensors: Vec<_> = source.tensors().iter().enumerate().filter_map(report).collect();
        let weights = tensors.iter().map(TensorReport::weights).sum::<f64>().max(1.0);
        let bits: f64 = tensors.iter().map(|tensor| 8.0 * tensor.bytes as f64).sum();
        let quantized = tensors.iter().filter(|tensor| tensor.encoding.is_some());
        let quantized = quantized.fold(0.0, |sum, tensor| sum + tensor.weights());
        Self {
            bits_per_weight: bits / weights,
            quantized_share: quantized / weights,
            error: errors.iter().flatten().copied().reduce(|a, b| a + b),
            tensors,
            ..self
        }
    }
}

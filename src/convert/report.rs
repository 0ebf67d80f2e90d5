//! What a conversion wrote, or would write.

use std::collections::BTreeMap;
use std::fmt;

use serde::Serialize;

use super::mix_table::mix_table;
use super::task::{Action, Task};
use crate::block::ScaleRule;
use crate::checkpoint::{Checkpoint, Layout, Output, Slots, Target, TensorInfo};
use crate::error::{Printable, Result};
use crate::family::{KeepCode, Reason, Source};
use crate::tensor::{ErrorStats, Format};
use crate::warning::{Warning, WarningCode};

/// The outcome of a [`Plan`](crate::Plan). It displays as a summary for people, and serializes as
/// the command line's JSON.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Report {
    /// The output's path, as text.
    pub output: String,
    /// The layout that is written.
    pub layout: Layout,
    /// The programs that run this output right. The warnings say why a usual one is left out.
    pub loaded_by: Vec<String>,
    /// More about those of them that are inference engines.
    pub engines: Vec<EngineReport>,
    /// A line for a POSIX shell that loads the output in the first of them.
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
    /// What each of those is about.
    pub warning_codes: Vec<WarningCode>,
    /// Second copies of the weights in the source's folder, which are neither read nor copied.
    pub skipped_files: Vec<String>,
    /// The models of a pipeline that are copied as they are. Only the total size counts them.
    pub copied_components: Vec<String>,
    /// Every tensor of the source that the output holds, in order of their names.
    pub tensors: Vec<TensorReport>,
}

/// An engine that runs the output of a [`Report`] right.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct EngineReport {
    /// Its name.
    pub name: String,
    /// Whether it was run on this family, layout and format. If not, the claim rests on its source.
    pub was_run: bool,
    /// The argument that it needs in order to load the output, in Python.
    pub load_option: Option<String>,
}

impl fmt::Display for EngineReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({}", self.name, if self.was_run { "was run" } else { "by its source" })?;
        self.load_option.iter().try_for_each(|option| write!(f, ", with {option}"))?;
        f.write_str(")")
    }
}

/// One tensor of a [`Report`].
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct TensorReport {
    /// Its name in the source.
    pub name: String,
    /// Its logical shape.
    pub shape: Vec<usize>,
    /// Its format in the output, unless it is dense.
    pub format: Option<Format>,
    /// The rule that chose its scales, unless that was calibration or NVFP4's own.
    pub scale_rule: Option<ScaleRule>,
    /// Its size in the output.
    pub bytes: u64,
    /// Why quantizing left it dense, in words that may change.
    pub kept: Option<String>,
    /// The kind of that reason.
    pub kept_code: Option<KeepCode>,
    /// Its error, once it has been quantized.
    pub error: Option<ErrorStats>,
}

impl TensorReport {
    fn weights(&self) -> f64 {
        self.shape.iter().product::<usize>() as f64
    }
}

/// What becomes of a tensor of the source, however it is split or joined.
#[derive(Clone, Copy, Default)]
pub(super) struct Outcome {
    format: Option<Format>,
    scale_rule: Option<ScaleRule>,
    bytes: u64,
}

/// One for each tensor of the source; `None` for one that is left out.
pub(super) fn outcomes(
    source: &Checkpoint,
    tasks: &[Task],
    slots: &[Slots],
) -> Vec<Option<Outcome>> {
    let mut outcomes = vec![None::<Outcome>; source.tensors().len()];
    for task in tasks {
        let sources = task.view.sources();
        let slots = &slots[task.item];
        for &Source { tensor, .. } in sources {
            let outcome = outcomes[tensor].get_or_insert_default();
            outcome.format = slots.format();
            outcome.bytes += slots.bytes() / sources.len() as u64;
            if let Action::Quantize(method) = task.action {
                outcome.scale_rule = method.rule;
            }
        }
    }
    outcomes
}

impl Report {
    pub(super) fn new(source: &Checkpoint, target: &Target, output: &Output) -> Result<Self> {
        Ok(Self {
            output: target.path().display().to_string(),
            layout: output.manifest.layout,
            loaded_by: Vec::new(),
            engines: Vec::new(),
            next_command: String::new(),
            source_bytes: source.files.bytes,
            output_bytes: output.weight_bytes(),
            total_bytes: output.total_bytes()?,
            target_bytes: None,
            bits_per_weight: 0.0,
            quantized_share: 0.0,
            calibrated: false,
            error: None,
            warnings: Vec::new(),
            warning_codes: Vec::new(),
            skipped_files: Vec::new(),
            copied_components: source.copied_components(),
            tensors: Vec::new(),
        })
    }

    pub(super) fn warn(&mut self, warnings: impl IntoIterator<Item = Warning>) {
        for Warning { code, text } in warnings {
            self.warnings.push(text);
            self.warning_codes.push(code);
        }
    }

    /// The lists go by the tensors of the source. That of errors is empty before a run.
    pub(super) fn with_tensors(
        self,
        source: &Checkpoint,
        outcomes: &[Option<Outcome>],
        reasons: &[Option<Reason>],
        errors: &[Option<ErrorStats>],
    ) -> Self {
        let report = |(index, info): (usize, &TensorInfo)| {
            let Outcome { format, scale_rule, bytes } = outcomes[index]?;
            Some(TensorReport {
                name: info.name().into(),
                shape: info.shape().into(),
                format,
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
        let quantized = tensors.iter().filter(|tensor| tensor.format.is_some());
        let quantized = quantized.fold(0.0, |sum, tensor| sum + tensor.weights());
        Self {
            bits_per_weight: bits / weights,
            quantized_share: quantized / weights,
            error: errors.iter().flatten().copied().reduce(|a, b| a + b),
            tensors,
            ..self
        }
    }

    /// One line for each group of tensors that `key` gives the same text, the largest first.
    fn groups(&self, key: impl Fn(&TensorReport) -> Option<String>) -> Vec<String> {
        let mut groups = BTreeMap::<_, Vec<_>>::new();
        for tensor in &self.tensors {
            if let Some(key) = key(tensor) {
                groups.entry(key).or_default().push(tensor);
            }
        }
        let all = self.tensors.iter().map(TensorReport::weights).sum::<f64>().max(1.0);
        let line = |(key, members): (String, Vec<&TensorReport>)| {
            let share = 100.0 * members.iter().map(|tensor| tensor.weights()).sum::<f64>() / all;
            let which = if let [only] = members[..] {
                only.name.clone()
            } else {
                format!("{} tensors", members.len())
            };
            (share, format!("{key}: {which}, {share:.1}% of weights"))
        };
        let mut lines: Vec<_> = groups.into_iter().map(line).collect();
        lines.sort_by(|a, b| b.0.total_cmp(&a.0));
        lines.into_iter().map(|(_, line)| line).collect()
    }

    fn programs(&self) -> String {
        match (&self.engines[..], &self.loaded_by[..]) {
            ([], []) => "no engine that is known to run it".into(),
            ([], others) => others.join(", "),
            (engines, _) => {
                engines.iter().map(EngineReport::to_string).collect::<Vec<_>>().join(", ")
            }
        }
    }

    fn sizes(&self) -> Vec<String> {
        let before = size(self.source_bytes);
        let after = size(self.output_bytes);
        let of_weights =
            format!("{before} -> {after}, {:.2} bits per weight", self.bits_per_weight);
        let of_all = |target| format!("{} in all, of {}", size(self.total_bytes), size(target));
        [of_weights].into_iter().chain(self.target_bytes.map(of_all)).collect()
    }

    fn noise(&self) -> Vec<String> {
        let mut worst: Vec<_> =
            self.tensors.iter().filter_map(|t| Some((t.error?.snr_db(), &t.name))).collect();
        worst.sort_by(|a, b| a.0.total_cmp(&b.0));
        let overall =
            self.error.map(|error| format!("{:.1} dB overall; the worst:", error.snr_db()));
        overall
            .into_iter()
            .chain(worst.iter().take(3).map(|(snr, name)| format!("{snr:.1} dB {name}")))
            .collect()
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let method = |tensor: &TensorReport| {
            let format = tensor.format?;
            let bits = tensor.format?.bits_per_weight();
            let rule = tensor.scale_rule.map(|rule| format!(", scale rule {rule}"));
            let how =
                rule.unwrap_or_else(|| if self.calibrated { ", calibrated" } else { "" }.into());
            Some(format!("{format} ({bits} bits{how})"))
        };
        let sections = [
            ("Output", vec![self.output.clone()]),
            ("Layout", vec![format!("{}, for {}", self.layout, self.programs())]),
            ("Size", self.sizes()),
            ("Quantized", self.groups(method)),
            ("Mix", mix_table(&self.tensors)),
            ("SNR", self.noise()),
            ("Kept", self.groups(|tensor| tensor.kept.clone())),
            ("Copied", self.copied_components.clone()),
            (
                "Skipped",
                self.skipped_files
                    .iter()
                    .map(|file| format!("{file}, a second copy of the weights or training state"))
                    .collect(),
            ),
            ("Warning", self.warnings.clone()),
            ("Next", vec![self.next_command.clone()]),
        ];
        let mut separator = "";
        for (title, lines) in sections {
            for (index, line) in lines.iter().enumerate() {
                write!(
                    f,
                    "{separator}{:<11}{}",
                    if index == 0 { title } else { "" },
                    Printable(line)
                )?;
                separator = "\n";
            }
        }
        Ok(())
    }
}

/// Some tensors, for a warning.
pub(super) fn first_and_more<'a>(mut names: impl Iterator<Item = &'a str>) -> Option<String> {
    let first = names.next()?;
    Some(match names.count() {
        0 => format!("`{first}`"),
        more => format!("`{first}` and {more} more"),
    })
}

pub(super) fn size(bytes: u64) -> String {
    let power = unit_power(bytes);
    let unit = ["B", "kB", "MB", "GB", "TB"][power as usize];
    let decimals = usize::from(power > 0);
    format!("{:.decimals$} {unit}", bytes as f64 / 1000_f64.powi(power as i32))
}

/// A size that is enough to hold `bytes`.
pub(super) fn size_rounded_up(bytes: u64) -> String {
    size(bytes.next_multiple_of(1000_u64.pow(unit_power(bytes)).div_ceil(10)))
}

fn unit_power(bytes: u64) -> u32 {
    (bytes.max(1).ilog10() / 3).min(4)
}

//! The text summary of a [`Report`], which the command line prints after a conversion.

use std::collections::BTreeMap;
use std::fmt;

use bytesize::ByteSize;
use std::path::Path;

use super::mix_table::mix_table;
use super::{EngineReport, Report, TensorReport};
use crate::convert::GpuSupport;
use crate::error::Printable;

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut separator = "";
        for (mut title, lines) in self.sections() {
            for line in lines {
                write!(f, "{separator}{title:<11}{}", Printable(&line))?;
                title = "";
                separator = "\n";
            }
        }
        Ok(())
    }
}

impl fmt::Display for EngineReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let basis = if self.was_run { "tested" } else { "checked against its code, not run" };
        write!(f, "{} ({basis}", self.name)?;
        self.load_option.iter().try_for_each(|option| write!(f, ", with {option}"))?;
        f.write_str(")")
    }
}

impl Report {
    /// Each title, with its lines.
    fn sections(&self) -> Vec<(&'static str, Vec<String>)> {
        vec![
            ("Output", vec![self.output.clone()]),
            (
                "Vision",
                self.mmproj
                    .iter()
                    .map(|path| {
                        format!("{path}, for llama.cpp's --mmproj; the sizes in bytes count it")
                    })
                    .collect(),
            ),
            ("Layout", vec![format!("{}, for {}", self.layout, self.programs())]),
            ("GPUs", self.gpu_lines()),
            ("Flags", self.gpu_flags.iter().cloned().collect()),
            ("Size", self.sizes()),
            ("Quantized", self.groups(|tensor| self.method(tensor))),
            ("Mix", mix_table(&self.tensors)),
            ("SNR", self.snr_lines()),
            ("Kept", self.groups(|tensor| tensor.kept.clone())),
            ("Copied", self.copied()),
            ("Skipped", file_list(self.skipped_files.iter())),
            ("Warning", self.warnings.clone()),
            ("Tip", self.tip.iter().cloned().collect()),
            ("Next", vec![self.next_command.clone()]),
        ]
    }

    /// The copied files. A pipeline component that is copied whole is listed in place of its files.
    fn copied(&self) -> Vec<String> {
        let components = &self.copied_components;
        let is_apart =
            |file: &&String| !components.iter().any(|dir| Path::new(file).starts_with(dir));
        file_list(components.iter().chain(self.copied_files.iter().filter(is_apart)))
    }

    fn method(&self, tensor: &TensorReport) -> Option<String> {
        let format = tensor.encoding.filter(|_| tensor.kept.is_none())?;
        let how = match tensor.scale_rule {
            Some(rule) => format!(", scale rule {rule}"),
            // What has passed through has no error.
            None if self.calibrated && (self.error.is_none() || tensor.error.is_some()) => {
                ", calibrated".into()
            }
            None => String::new(),
        };
        Some(format!("{format} ({} bits{how})", (format.bits_per_weight() * 100.0).round() / 100.0))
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
        if !self.engines.is_empty() {
            return self.engines.iter().map(EngineReport::to_string).collect::<Vec<_>>().join(", ");
        }
        if self.loaded_by.is_empty() {
            return "no engine that is known to run it".into();
        }
        self.loaded_by.join(", ")
    }

    /// A line for each server, or one for servers that run the output alike.
    fn gpu_lines(&self) -> Vec<String> {
        let servers: Vec<_> =
            self.engines.iter().filter(|engine| !engine.gpus.is_empty()).collect();
        let limit =
            self.max_tensor_parallelism.map(|gpus| format!("tensor parallelism up to {gpus}"));
        let line = |alike: &[&EngineReport]| {
            let mut by_support = BTreeMap::<_, Vec<_>>::new();
            for (gpu, support) in &alike[0].gpus {
                by_support.entry(support).or_default().push(gpu.name());
            }
            let clauses = by_support.into_iter().map(|(support, gpus)| {
                let how = match support {
                    GpuSupport::AsDeclared => "as declared",
                    GpuSupport::Emulated => "emulated",
                    GpuSupport::WideInputs => "with 16-bit inputs",
                    GpuSupport::RoundedInputs => "by default rounds inputs and loses more",
                    GpuSupport::Unsupported => "does not load",
                };
                format!("{how} on {}", gpus.join(", "))
            });
            let names: Vec<_> = alike.iter().map(|engine| &*engine.name).collect();
            format!(
                "{}: {}",
                names.join(", "),
                clauses.chain(limit.clone()).collect::<Vec<_>>().join("; ")
            )
        };
        servers.chunk_by(|a, b| a.gpus == b.gpus).map(line).collect()
    }

    fn sizes(&self) -> Vec<String> {
        let before = size(self.source_bytes);
        let after = size(self.output_bytes);
        let of_weights =
            format!("{before} -> {after}, {:.2} bits per weight", self.bits_per_weight);
        let all = size(self.total_bytes);
        let of_all = match self.target_bytes {
            Some(target) => Some(format!("{all} in all, of {}", size(target))),
            None if self.copied_components.is_empty() => None,
            None => Some(format!("{all} in all, with what is copied")),
        };
        [of_weights].into_iter().chain(of_all).collect()
    }

    fn snr_lines(&self) -> Vec<String> {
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

/// Lists file names, a few to a line. The JSON report has those that a screen would not hold.
fn file_list<'a>(mut names: impl Iterator<Item = &'a String>) -> Vec<String> {
    let mut shown: Vec<_> = names.by_ref().take(40).cloned().collect();
    if let more @ 1.. = names.count() {
        shown.push(format!("and {more} more"));
    }
    shown.chunks(4).map(|line| line.join(", ")).collect()
}

/// Names the first tensor and counts the others, for a warning.
pub(in crate::convert) fn first_and_more<'a>(
    mut names: impl Iterator<Item = &'a str>,
) -> Option<String> {
    let first = names.next()?;
    Some(match names.count() {
        0 => format!("`{first}`"),
        more => format!("`{first}` and {more} more"),
    })
}

pub(in crate::convert) fn size(bytes: u64) -> String {
    ByteSize(bytes).display().si().to_string()
}

/// Formats `bytes` rounded up, so that the printed size is enough to hold them.
pub(in crate::convert) fn size_rounded_up(bytes: u64) -> String {
    size(bytes.next_multiple_of(1000_u64.pow(bytes.max(1).ilog10() / 3).div_ceil(10)))
}

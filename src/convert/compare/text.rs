//! The text table that `microscale compare` prints.

use std::fmt;

use bytesize::ByteSize;

use crate::convert::listing::{Fold, fold};
use crate::table::{printable, table};
use crate::{Comparison, ErrorStats, TensorComparison};

/// A row for each kind of tensor that differs, or with `{:#}` for each tensor.
impl fmt::Display for Comparison {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&text(self, f.alternate()))
    }
}

fn text(comparison: &Comparison, lists_all: bool) -> String {
    let differing: Vec<_> =
        comparison.tensors.iter().filter(|tensor| tensor.error.max_error() != 0.0).collect();
    let mut lines = Vec::new();
    if !differing.is_empty() {
        lines.push(if lists_all { by_tensor(&differing) } else { by_kind(&differing) });
    }
    lines.extend(unmatched("reference", &comparison.only_in_reference, lists_all));
    lines.extend(unmatched("candidate", &comparison.only_in_candidate, lists_all));
    let equal = comparison.tensors.len() - differing.len();
    let snr = comparison.error.snr_db();
    lines.push(match differing.len() {
        0 => format!("All {equal} tensors in common are equal."),
        count => format!("{count} tensors differ, with an SNR of {snr:.2} dB; {equal} are equal."),
    });
    lines.join("\n")
}

fn by_tensor(tensors: &[&TensorComparison]) -> String {
    let rows = tensors.iter().map(|tensor| {
        vec![
            tensor.name.clone(),
            tensor.encoding.clone(),
            format!("{:.2}", tensor.error.snr_db()),
            format!("{:.3e}", tensor.error.rmse()),
            format!("{:.3e}", tensor.error.max_error()),
            format!("{:.2}%", 100.0 * tensor.clipped_share),
        ]
    });
    table(&["Tensor", "Format", "SNR dB", "RMSE", "Max error", "Clipped"], rows).to_string()
}

fn by_kind(tensors: &[&TensorComparison]) -> String {
    let folds = fold(tensors.iter().copied(), |tensor| &tensor.name);
    let header = ["Tensor", "Count", "Format", "Size", "SNR dB", "Worst", "At", "Max error"];
    table(&header, folds.iter().map(row_of_kind)).to_string()
}

fn row_of_kind(fold: &Fold<'_, TensorComparison>) -> Vec<String> {
    let members = || fold.members.iter();
    let error: ErrorStats = members().map(|tensor| tensor.error).sum();
    // An error of NaN is the worst, whatever its sign.
    let rank = |tensor: &TensorComparison| tensor.error.snr_db().max(f64::NEG_INFINITY);
    let worst = members().min_by(|a, b| rank(a).total_cmp(&rank(b))).expect("a fold has members");
    let stars = fold.title.split('.').zip(worst.name.split('.')).filter(|(part, _)| *part == "*");
    vec![
        fold.title.clone(),
        fold.members.len().to_string(),
        fold.tally(|tensor| tensor.encoding.clone()),
        ByteSize(members().map(|tensor| tensor.bytes).sum()).display().si().to_string(),
        format!("{:.2}", error.snr_db()),
        format!("{:.2}", worst.error.snr_db()),
        stars.map(|(_, number)| number).collect::<Vec<_>>().join(", "),
        format!("{:.3e}", error.max_error()),
    ]
}

fn unmatched(side: &str, names: &[String], lists_all: bool) -> Vec<String> {
    let line = |what: &str| format!("Only in the {side}: {}", printable(what));
    if lists_all {
        return names.iter().map(|name| line(name)).collect();
    }
    let of_fold = |fold: Fold<'_, String>| match fold.members.len() {
        1 => line(&fold.title),
        count => line(&format!("{} ({count} tensors)", fold.title)),
    };
    fold(names, |name| name).into_iter().map(of_fold).collect()
}

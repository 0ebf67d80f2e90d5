//! The page that `compare --html` writes: an SNR heat map by layer, the worst tensors, and
//! histograms of codes and scales. It has no scripts and loads nothing.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use crate::family::{kind_of, layer_of};
use crate::table::printable;
use crate::{CodeUsage, Comparison, ErrorStats, Format, TensorComparison};

const WORST_SHOWN: usize = 10;

impl Comparison {
    /// A self-contained page of charts, whose title names the two checkpoints by these paths.
    pub fn to_html(&self, reference: &Path, candidate: &Path) -> String {
        page(reference, candidate, self)
    }
}

fn page(reference: &Path, candidate: &Path, comparison: &Comparison) -> String {
    let mut differing: Vec<_> =
        comparison.tensors.iter().filter(|tensor| tensor.error.max_error() != 0.0).collect();
    differing.sort_by(|a, b| a.error.snr_db().total_cmp(&b.error.snr_db()));
    let [reference, candidate] =
        [reference, candidate].map(|path| escape(&path.display().to_string()));
    let count = differing.len();
    let all = comparison.tensors.len();
    let snr = comparison.error.snr_db();
    let unmatched = comparison.only_in_reference.len() + comparison.only_in_candidate.len();
    let errors = if differing.is_empty() {
        String::new()
    } else {
        heat_map(&differing) + &worst(&differing)
    };
    let usage: String = comparison
        .usage
        .iter()
        .filter_map(|(name, counts)| Some(usage(name.parse().ok()?, counts)))
        .collect();
    format!(
        "<!doctype html>\n<html lang=en><meta charset=utf-8><meta name=viewport content=\"width=device-width\">\n\
         <title>{candidate} against {reference}</title>\n<style>{}</style>\n\
         <h1>{candidate}</h1>\n<p>Against {reference}, {count} of {all} tensors differ, with a signal-to-noise \
         ratio (SNR) of <b>{snr:.2} dB</b>. Higher is better, and one more bit gives about 6 dB. \
         Tensors that only one side has: {unmatched}.</p>\n{errors}{usage}</html>\n",
        include_str!("report.css")
    )
}

fn escape(text: &str) -> String {
    printable(text)
        .replace('&', "&amp;")
        .replace('<', "&lt;")
        .replace('>', "&gt;")
        .replace('"', "&quot;")
}

fn heat_map(tensors: &[&TensorComparison]) -> String {
    let mut rows = BTreeMap::<String, BTreeMap<usize, ErrorStats>>::new();
    for tensor in tensors {
        if let Some(layer) = layer_of(&tensor.name) {
            let cell = rows.entry(kind_of(&tensor.name)).or_default().entry(layer).or_default();
            *cell = *cell + tensor.error;
        }
    }
    let layers: BTreeSet<_> = rows.values().flat_map(BTreeMap::keys).collect();
    let ratios = || {
        rows.values()
            .flat_map(BTreeMap::values)
            .map(ErrorStats::snr_db)
            .filter(|snr| snr.is_finite())
    };
    let Some((low, high)) = ratios().reduce(f64::min).zip(ratios().reduce(f64::max)) else {
        return String::new();
    };
    let cell = |error: Option<&ErrorStats>| {
        error.map_or("<td>".into(), |error| {
            let heat = ((high - error.snr_db()) / (high - low).max(1.0)).clamp(0.0, 1.0);
            format!(
                "<td style=\"background:hsl(20 90% {:.0}%)\">{:.1}",
                96.0 - 42.0 * heat,
                error.snr_db()
            )
        })
    };
    let header: String = layers.iter().map(|layer| format!("<th>{layer}")).collect();
    let row = |(kind, by_layer): (&String, &BTreeMap<_, _>)| {
        format!(
            "<tr><th>{}{}\n",
            escape(kind),
            layers.iter().map(|layer| cell(by_layer.get(*layer))).collect::<String>()
        )
    };
    format!(
        "<h2>SNR by layer and projection</h2>\n<p>In dB, from {low:.1} (dark, worst) to {high:.1}.</p>\n\
         <div class=scroll><table class=heat><tr><th>Layer{header}\n{}</table></div>\n",
        rows.iter().map(row).collect::<String>()
    )
}

fn worst(tensors: &[&TensorComparison]) -> String {
    let row = |tensor: &&TensorComparison| {
        let name = escape(&tensor.name);
        let error = tensor.error;
        let clipped = 100.0 * tensor.clipped_share;
        let format = escape(&tensor.encoding);
        let snr = error.snr_db();
        let rmse = error.rmse();
        let max = error.max_error();
        format!(
            "<tr><th>{name}<td>{format}<td>{snr:.2}<td>{rmse:.2e}<td>{max:.2e}<td>{clipped:.2}%\n"
        )
    };
    format!(
        "<h2>The worst tensors</h2>\n<div class=scroll><table><tr><th>Tensor<th>Format<th>SNR dB<th>RMSE<th>Max error<th>Clipped\n{}</table></div>\n",
        tensors.iter().take(WORST_SHOWN).map(row).collect::<String>()
    )
}

fn usage(format: Format, usage: &CodeUsage) -> String {
    let clipped = 100.0 * usage.clipped as f64 / usage.elements.iter().sum::<u64>().max(1) as f64;
    let by_value = |ty: crate::element::NumberType, counts: &[u64]| {
        let mut bars: Vec<_> = (0..)
            .zip(counts)
            .filter_map(|(code, &count)| Some((ty.decode(code)?, count)))
            .collect();
        bars.retain(|(value, _)| value.is_finite());
        bars.sort_by(|a, b| a.0.total_cmp(&b.0));
        bars
    };
    let elements = histogram(&by_value(format.element_type(), &usage.elements), |value| {
        format!("{}", value as f32)
    });
    let scales = histogram(&by_value(format.scale_type(), &usage.scales), |value| {
        format!("{}", (value.log2() * 10.0).round() / 10.0)
    });
    format!(
        "<h2>{format}</h2>\n<p><b>{clipped:.2}%</b> of the reference's values exceed what their block can hold.</p>\n\
         <h3>Elements, by value</h3>\n{elements}<h3>Scales, by their power of two</h3>\n{scales}"
    )
}

/// Bars from the first value that occurs to the last, with as many labels as fit.
fn histogram(bars: &[(f64, u64)], label: impl Fn(f64) -> String) -> String {
    let is_used = |&(_, count): &(f64, u64)| count > 0;
    let Some((first, last)) = bars.iter().position(is_used).zip(bars.iter().rposition(is_used))
    else {
        return String::new();
    };
    let counts = || bars.iter().map(|&(_, count)| count as f64);
    let total = counts().sum::<f64>();
    let tallest = counts().fold(0.0, f64::max);
    let stride = (last - first) / 16 + 1;
    let bar = |(index, &(value, count)): (usize, &(f64, u64))| {
        let label = label(value);
        let share = 100.0 * count as f64 / total;
        let height = 100.0 * count as f64 / tallest;
        let shown = if index % stride == 0 { &*label } else { "" };
        format!(
            "<div title=\"{label}: {share:.3}%\"><i style=\"height:{height:.1}%\"></i><span>{shown}</span></div>"
        )
    };
    format!(
        "<div class=bars>{}</div>\n",
        bars[first..=last].iter().enumerate().map(bar).collect::<String>()
    )
}

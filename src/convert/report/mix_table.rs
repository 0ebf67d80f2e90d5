//! The summary's table of mixed-precision formats: a row for each kind of tensor, and a letter for
//! each layer.

use std::collections::{BTreeMap, BTreeSet};

use crate::convert::TensorReport;
use crate::element::NumberType;
use crate::encoding::Encoding;
use crate::encoding::fp8::Fp8Format;
use crate::family::{kind_of, layer_of};
use crate::ggml::GgmlFormat;
use crate::tensor::Format;

const MOST_KINDS: usize = 32;
const MOST_LAYERS: usize = 130;
/// The number of layers between two spaces in a row.
const RUN_LEN: usize = 10;
const DENSE: char = '.';
const SEVERAL: char = '+';

/// The letter of each layer.
type Row = BTreeMap<Option<usize>, char>;

/// The table's lines, or none unless there are several formats.
pub(in crate::convert) fn mix_table(tensors: &[TensorReport]) -> Vec<String> {
    let formats = tensors.iter().filter_map(|tensor| tensor.encoding);
    let mut legend: BTreeMap<_, _> =
        formats.map(|format| (letter(format), format.to_string())).collect();
    if legend.len() < 2 {
        return Vec::new();
    }
    let rows = rows(tensors);
    for (letter, meaning) in [(DENSE, "dense"), (SEVERAL, "several")] {
        if rows.values().flat_map(Row::values).any(|&cell| cell == letter) {
            legend.insert(letter, meaning.into());
        }
    }
    let layers: BTreeSet<_> = rows.values().flat_map(Row::keys).flatten().copied().collect();
    let layers: Vec<_> = layers.into_iter().take(MOST_LAYERS).collect();
    let width = rows.keys().map(|kind| kind.chars().count()).max().unwrap_or(0);
    let line = |title: &str, cells: String| format!("{title:width$}  {cells}").trim_end().into();

    let explained = legend.iter().map(|(letter, meaning)| format!("{letter} = {meaning}"));
    let mut lines = vec![explained.collect::<Vec<_>>().join(", ")];
    if !layers.is_empty() {
        let firsts = layers.chunks(RUN_LEN).map(|run| format!("{:<RUN_LEN$} ", run[0]));
        lines.push(line("layer", firsts.collect()));
    }
    for (kind, row) in rows.iter().take(MOST_KINDS) {
        let cells =
            row.get(&None).map_or_else(|| letters(row, &layers), |cell| legend[cell].clone());
        lines.push(line(kind, cells));
    }
    if rows.len() > MOST_KINDS {
        lines.push(format!("and {} more kinds", rows.len() - MOST_KINDS));
    }
    lines
}

/// A row for each kind of tensor that is quantized in some layer.
fn rows(tensors: &[TensorReport]) -> BTreeMap<String, Row> {
    let mut rows = BTreeMap::<_, Row>::new();
    for tensor in tensors {
        let symbol = tensor.encoding.map_or(DENSE, letter);
        let row = rows.entry(kind_of(&tensor.name)).or_default();
        let cell = row.entry(layer_of(&tensor.name)).or_insert(symbol);
        if *cell != symbol {
            *cell = SEVERAL;
        }
    }
    rows.retain(|_, row| row.values().any(|&letter| letter != DENSE));
    rows
}

fn letters(row: &Row, layers: &[usize]) -> String {
    let of_layer = |&layer: &usize| row.get(&Some(layer)).unwrap_or(&' ');
    layers.chunks(RUN_LEN).flat_map(|run| run.iter().map(of_layer).chain([&' '])).collect()
}

/// K-quants and Q8_0 go by their bits, and the others by a letter.
fn letter(encoding: Encoding) -> char {
    let format = match encoding {
        Encoding::Mx(format) => format,
        Encoding::Fp8(Fp8Format::PerChannel) => return 'f',
        Encoding::Fp8(Fp8Format::Block) => return 'b',
        Encoding::Ggml(GgmlFormat::IQ4_XS) => return 'i',
        Encoding::Ggml(GgmlFormat::IQ4_NL) => return 'j',
        Encoding::Ggml(GgmlFormat::Q5_0) => return 'q',
        Encoding::Ggml(format) => return char::from(b'0' + format.bits_per_weight() as u8),
    };
    match format.element_type() {
        _ if format == Format::NVFP4 => 'n',
        _ if format == Format::NVFP4_E5M3 => 'u',
        NumberType::E2M1 => 'm',
        NumberType::E2M3 => 's',
        NumberType::E3M2 => 'x',
        NumberType::E4M3 => 'e',
        NumberType::E5M2 => 'y',
        _ => 'I',
    }
}

//! What `inspect` shows.

use std::collections::BTreeMap;
use std::fmt;

use indicatif::DecimalBytes;
use microscale::{Checkpoint, Format, Layout, TensorInfo};
use serde::{Serialize, Serializer};

use crate::terminal::table;

#[derive(Serialize)]
pub struct Inspection<'a> {
    layout: Layout,
    #[serde(flatten)]
    total: Size,
    tensors: Tensors<'a>,
}

/// They are described as they are shown, as there may be too many to hold.
struct Tensors<'a> {
    infos: &'a [TensorInfo],
    /// One count for each, or none at all.
    nan_scales: Vec<usize>,
}

#[derive(Serialize)]
struct Tensor<'a> {
    name: &'a str,
    shape: &'a [usize],
    encoding: String,
    format: Option<Format>,
    block_axis: Option<usize>,
    #[serde(flatten)]
    size: Size,
    #[serde(skip_serializing_if = "Option::is_none")]
    nan_scales: Option<usize>,
}

#[derive(Clone, Copy, Default, Serialize)]
struct Size {
    weights: u64,
    bytes: u64,
    bits_per_weight: f64,
}

impl Size {
    fn new(weights: u64, bytes: u64) -> Self {
        Self { weights, bytes, bits_per_weight: 8.0 * bytes as f64 / weights.max(1) as f64 }
    }

    fn of(info: &TensorInfo) -> Self {
        Self::new(info.shape().iter().product::<usize>() as u64, info.stored_bytes())
    }

    fn and(self, other: Self) -> Self {
        Self::new(self.weights + other.weights, self.bytes + other.bytes)
    }

    fn cells(self) -> Vec<String> {
        vec![DecimalBytes(self.bytes).to_string(), format!("{:.2}", self.bits_per_weight)]
    }
}

impl Tensors<'_> {
    fn iter(&self) -> impl Iterator<Item = Tensor<'_>> + Clone {
        self.infos.iter().enumerate().map(|(index, info)| Tensor {
            name: info.name(),
            shape: info.shape(),
            encoding: info.encoding(),
            format: info.format(),
            block_axis: info.block_axis().map(|axis| axis.index()),
            size: Size::of(info),
            nan_scales: self.nan_scales.get(index).copied(),
        })
    }
}

impl Serialize for Tensors<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(self.iter())
    }
}

impl<'a> Inspection<'a> {
    pub fn new(checkpoint: &'a Checkpoint, count_nans: bool) -> microscale::Result<Self> {
        let infos = checkpoint.tensors();
        let counted = infos.iter().filter(|_| count_nans);
        let nan_scales = counted.map(|info| checkpoint.count_nan_scales(info.name()));
        let tensors = Tensors { infos, nan_scales: nan_scales.collect::<Result<_, _>>()? };
        let total = infos.iter().map(Size::of).fold(Size::default(), Size::and);
        Ok(Self { layout: checkpoint.layout(), total, tensors })
    }
}

impl fmt::Display for Inspection<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Tensors { infos, nan_scales } = &self.tensors;
        let header = ["Tensor", "Shape", "Encoding", "Size", "Bits", "NaN scales"];
        let rows = self.tensors.iter().map(|tensor| {
            let mut row = vec![tensor.name.into(), format!("{:?}", tensor.shape), tensor.encoding];
            row.extend(tensor.size.cells());
            row.extend(tensor.nan_scales.map(|count| count.to_string()));
            row
        });
        let columns = header.len() - usize::from(nan_scales.is_empty());
        writeln!(f, "{}\n", table(&header[..columns], rows))?;

        let mut by_encoding = BTreeMap::<_, (usize, Size)>::new();
        for tensor in self.tensors.iter() {
            let (count, size) = by_encoding.entry(tensor.encoding).or_default();
            *count += 1;
            *size = size.and(tensor.size);
        }
        let groups = by_encoding.iter().map(|(name, &sum)| (name.as_str(), sum));
        let rows =
            groups.chain([("all", (infos.len(), self.total))]).map(|(name, (count, size))| {
                [vec![name.into(), count.to_string(), size.weights.to_string()], size.cells()]
                    .concat()
            });
        let totals = table(&["Encoding", "Tensors", "Weights", "Size", "Bits per weight"], rows);
        write!(f, "{totals}\n\nLayout: {}", self.layout)?;
        if !nan_scales.is_empty() {
            write!(f, "\nNaN scales: {}", nan_scales.iter().sum::<usize>())?;
        }
        Ok(())
    }
}

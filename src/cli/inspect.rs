//! What `inspect` shows.

use std::collections::BTreeMap;
use std::fmt;

use anyhow::Result;
use indicatif::DecimalBytes;
use serde::{Serialize, Serializer};

use super::listing::{Fold, Listing, fold};
use super::terminal::table;
use crate::{Checkpoint, Format, Layout, TensorInfo};

#[derive(Debug, Serialize)]
pub struct Inspection<'a> {
    layout: Layout,
    #[serde(flatten)]
    total: Size,
    tensors: Vec<Tensor<'a>>,
    #[serde(skip)]
    listing: &'a Listing,
}

/// It is described as it is shown, as there may be too many descriptions to hold.
#[derive(Debug)]
struct Tensor<'a> {
    info: &'a TensorInfo,
    nan_scales: Option<usize>,
}

#[derive(Serialize)]
struct TensorJson<'a> {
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

#[derive(Clone, Copy, Debug, Default, Serialize)]
struct Size {
    weights: u64,
    bytes: u64,
    bits_per_weight: f64,
}

impl Size {
    fn of<'a>(tensors: impl IntoIterator<Item = &'a Tensor<'a>>) -> Self {
        let mut weights = 0;
        let mut bytes = 0;
        for Tensor { info, .. } in tensors {
            weights += info.shape().iter().product::<usize>() as u64;
            bytes += info.stored_bytes();
        }
        Self { weights, bytes, bits_per_weight: 8.0 * bytes as f64 / weights.max(1) as f64 }
    }

    fn cells(self) -> [String; 2] {
        [DecimalBytes(self.bytes).to_string(), format!("{:.2}", self.bits_per_weight)]
    }
}

impl Serialize for Tensor<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let description = TensorJson {
            name: self.info.name(),
            shape: self.info.shape(),
            encoding: self.info.encoding(),
            format: self.info.format(),
            block_axis: self.info.block_axis().map(|axis| axis.index()),
            size: Size::of([self]),
            nan_scales: self.nan_scales,
        };
        description.serialize(serializer)
    }
}

impl<'a> Inspection<'a> {
    pub fn new(checkpoint: &'a Checkpoint, count_nans: bool, listing: &'a Listing) -> Result<Self> {
        let mut tensors = Vec::new();
        for info in checkpoint.tensors().iter().filter(|info| listing.takes(info.name())) {
            let nan_scales = count_nans.then(|| checkpoint.count_nan_scales(info.name()));
            tensors.push(Tensor { info, nan_scales: nan_scales.transpose()? });
        }
        listing.check_taken(tensors.len())?;
        Ok(Self { layout: checkpoint.layout(), total: Size::of(&tensors), tensors, listing })
    }

    fn by_encoding(&self) -> String {
        let mut groups = BTreeMap::<_, Vec<_>>::new();
        for tensor in &self.tensors {
            groups.entry(tensor.info.encoding()).or_default().push(tensor);
        }
        let row = |name: &str, count: usize, size: Size| {
            [&[name.into(), count.to_string(), size.weights.to_string()], &size.cells()[..]]
                .concat()
        };
        let rows = groups.iter().map(|(name, own)| row(name, own.len(), Size::of(own.clone())));
        let rows = rows.chain([row("all", self.tensors.len(), self.total)]);
        table(&["Encoding", "Tensors", "Weights", "Size", "Bits per weight"], rows).to_string()
    }
}

impl fmt::Display for Inspection<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let nan_scales = count_nan_scales(&self.tensors);
        let mut header = vec!["Tensor", "Count", "Shape", "Encoding", "Size", "Bits"];
        header.extend(nan_scales.map(|_| "NaN scales"));
        if self.listing.all {
            let alone = |tensor| Fold { title: Tensor::name(tensor).into(), members: vec![tensor] };
            write!(f, "{}", table(&header, self.tensors.iter().map(|own| row(&alone(own)))))?;
        } else {
            write!(f, "{}", table(&header, fold(&self.tensors, Tensor::name).iter().map(row)))?;
        }
        write!(f, "\n\n{}\n\nLayout: {}", self.by_encoding(), self.layout)?;
        nan_scales.map_or(Ok(()), |count| write!(f, "\nNaN scales: {count}"))
    }
}

impl Tensor<'_> {
    fn name(&self) -> &str {
        self.info.name()
    }
}

fn row(fold: &Fold<'_, Tensor<'_>>) -> Vec<String> {
    let mut row = vec![
        fold.title.clone(),
        fold.members.len().to_string(),
        fold.tally(|tensor| format!("{:?}", tensor.info.shape())),
        fold.tally(|tensor| tensor.info.encoding()),
    ];
    row.extend(Size::of(fold.members.iter().copied()).cells());
    row.extend(count_nan_scales(fold.members.iter().copied()).map(|count| count.to_string()));
    row
}

/// `None` if they were not counted.
fn count_nan_scales<'a>(tensors: impl IntoIterator<Item = &'a Tensor<'a>>) -> Option<usize> {
    tensors.into_iter().filter_map(|tensor| tensor.nan_scales).reduce(|a, b| a + b)
}

//! What `inspect` shows.

use std::collections::BTreeMap;
use std::fmt;

use indicatif::DecimalBytes;
use microscale::{Checkpoint, Format, Layout, TensorInfo};
use serde::Serialize;

use crate::terminal::table;

#[derive(Serialize)]
pub struct Inspection<'a> {
    layout: Layout,
    #[serde(flatten)]
    total: Size,
    tensors: Vec<Tensor<'a>>,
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

#[derive(Clone, Copy, Serialize)]
struct Size {
    weights: u64,
    bytes: u64,
    bits_per_weight: f64,
}

impl Size {
    fn new(weights: u64, bytes: u64) -> Self {
        Self { weights, bytes, bits_per_weight: 8.0 * bytes as f64 / weights.max(1) as f64 }
    }

    fn of<'a>(tensors: impl IntoIterator<Item = &'a Tensor<'a>>) -> Self {
        let add = |sum: Self, own: &Tensor<'_>| {
            Self::new(sum.weights + own.size.weights, sum.bytes + own.size.bytes)
        };
        tensors.into_iter().fold(Self::new(0, 0), add)
    }

    fn cells(self) -> Vec<String> {
        vec![DecimalBytes(self.bytes).to_string(), format!("{:.2}", self.bits_per_weight)]
    }
}

impl<'a> Inspection<'a> {
    pub fn new(checkpoint: &'a Checkpoint, count_nans: bool) -> microscale::Result<Self> {
        let describe = |info: &'a TensorInfo| {
            Ok(Tensor {
                name: info.name(),
                shape: info.shape(),
                encoding: info.encoding(),
                format: info.format(),
                block_axis: info.block_axis().map(|axis| axis.index()),
                size: Size::new(info.shape().iter().product::<usize>() as u64, info.stored_bytes()),
                nan_scales: count_nans
                    .then(|| checkpoint.count_nan_scales(info.name()))
                    .transpose()?,
            })
        };
        let tensors =
            checkpoint.tensors().iter().map(describe).collect::<microscale::Result<Vec<_>>>()?;
        Ok(Self { layout: checkpoint.layout(), total: Size::of(&tensors), tensors })
    }
}

impl fmt::Display for Inspection<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let nan_scales = self.tensors.iter().map(|tensor| tensor.nan_scales).sum::<Option<usize>>();
        let header = ["Tensor", "Shape", "Encoding", "Size", "Bits", "NaN scales"];
        let rows = self.tensors.iter().map(|tensor| {
            let what =
                vec![tensor.name.into(), format!("{:?}", tensor.shape), tensor.encoding.clone()];
            [what, tensor.size.cells(), tensor.nan_scales.iter().map(usize::to_string).collect()]
                .concat()
        });
        let tensors = table(&header[..header.len() - usize::from(nan_scales.is_none())], rows);

        let mut by_encoding = BTreeMap::<_, Vec<_>>::new();
        self.tensors
            .iter()
            .for_each(|tensor| by_encoding.entry(&*tensor.encoding).or_default().push(tensor));
        let groups =
            by_encoding.iter().map(|(&name, own)| (name, own.len(), Size::of(own.iter().copied())));
        let rows =
            groups.chain([("all", self.tensors.len(), self.total)]).map(|(name, count, size)| {
                [vec![name.into(), count.to_string(), size.weights.to_string()], size.cells()]
                    .concat()
            });
        let totals = table(&["Encoding", "Tensors", "Weights", "Size", "Bits per weight"], rows);
        let nan_scales =
            nan_scales.map(|count| format!("\nNaN scales: {count}")).unwrap_or_default();
        write!(f, "{tensors}\n\n{totals}\n\nLayout: {}{nan_scales}", self.layout)
    }
}

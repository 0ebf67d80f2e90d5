//! `microscale inspect`: a checkpoint's layout, formats, shapes and sizes, from its safetensors or
//! GGUF headers alone.

use std::collections::BTreeMap;
use std::fmt;

use bytesize::ByteSize;
use serde::{Serialize, Serializer};

use super::listing::{Filter, Fold, fold};
use crate::checkpoint::{Checkpoint, Layout, TensorInfo};
use crate::error::Result;
use crate::table::table;
use crate::tensor::Format;

/// What [`inspect`] found. It prints as a table with a row for each kind of tensor, or with `{:#}`
/// for each tensor.
#[derive(Debug, Serialize)]
#[non_exhaustive]
pub struct Inspection<'a> {
    /// The layout that was detected.
    pub layout: Layout,
    /// The size of all of `tensors`.
    #[serde(flatten)]
    pub total: Size,
    /// The tensors that match the filter, sorted by name.
    #[serde(serialize_with = "describe")]
    pub tensors: Vec<&'a TensorInfo>,
}

/// The size of some tensors.
#[derive(Clone, Copy, Debug, Serialize)]
#[non_exhaustive]
pub struct Size {
    /// The number of values.
    pub weights: u64,
    /// The bytes in the files, scales included.
    pub bytes: u64,
    /// The stored bits per weight, scales included.
    pub bits_per_weight: f64,
}

/// Summarizes the tensors of a checkpoint, as `microscale inspect` does.
///
/// ```
/// use microscale::{Checkpoint, Filter, inspect};
///
/// let checkpoint = Checkpoint::open("fixtures/layouts/ct-mxfp4/model")?;
/// assert_eq!(inspect(&checkpoint, &Filter::new(["*.up_proj"])?)?.total.bits_per_weight, 4.25);
/// # Ok::<(), microscale::Error>(())
/// ```
///
/// # Errors
///
/// If the filter matches no tensor.
pub fn inspect<'a>(checkpoint: &'a Checkpoint, filter: &Filter) -> Result<Inspection<'a>> {
    let tensors: Vec<_> =
        checkpoint.tensors().iter().filter(|info| filter.takes(info.name())).collect();
    filter.check_taken(tensors.len())?;
    Ok(Inspection { layout: checkpoint.layout(), total: Size::of(&tensors), tensors })
}

impl Size {
    fn of(tensors: &[&TensorInfo]) -> Self {
        let weights: u64 =
            tensors.iter().map(|info| info.shape().iter().product::<usize>() as u64).sum();
        let bytes = tensors.iter().map(|info| info.stored_bytes()).sum();
        Self { weights, bytes, bits_per_weight: 8.0 * bytes as f64 / weights.max(1) as f64 }
    }

    fn cells(self) -> [String; 2] {
        [ByteSize(self.bytes).display().si().to_string(), format!("{:.2}", self.bits_per_weight)]
    }
}

/// Serializes the tensors one at a time, as there may be too many descriptions to hold in memory.
fn describe<S: Serializer>(tensors: &[&TensorInfo], serializer: S) -> Result<S::Ok, S::Error> {
    #[derive(Serialize)]
    struct Description<'a> {
        name: &'a str,
        shape: &'a [usize],
        encoding: String,
        format: Option<Format>,
        block_axis: Option<usize>,
        #[serde(flatten)]
        size: Size,
    }
    serializer.collect_seq(tensors.iter().map(|&info| Description {
        name: info.name(),
        shape: info.shape(),
        encoding: info.encoding(),
        format: info.format(),
        block_axis: info.block_axis().map(|axis| axis.index()),
        size: Size::of(&[info]),
    }))
}

impl Inspection<'_> {
    fn by_encoding(&self) -> String {
        let mut groups = BTreeMap::<_, Vec<_>>::new();
        for &info in &self.tensors {
            groups.entry(info.encoding()).or_default().push(info);
        }
        let row = |name: &str, tensors: &[&TensorInfo]| {
            let size = Size::of(tensors);
            [&[name.into(), tensors.len().to_string(), size.weights.to_string()], &size.cells()[..]]
                .concat()
        };
        let rows = groups.iter().map(|(name, tensors)| row(name, tensors));
        let rows = rows.chain([row("all", &self.tensors)]);
        table(&["Encoding", "Tensors", "Weights", "Size", "Bits per weight"], rows).to_string()
    }
}

impl fmt::Display for Inspection<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let header = ["Tensor", "Count", "Shape", "Encoding", "Size", "Bits"];
        let tensors = self.tensors.iter().copied();
        if f.alternate() {
            let rows =
                tensors.map(|info| row(&Fold { title: info.name().into(), members: vec![info] }));
            write!(f, "{}", table(&header, rows))?;
        } else {
            write!(f, "{}", table(&header, fold(tensors, TensorInfo::name).iter().map(row)))?;
        }
        write!(f, "\n\n{}\n\nLayout: {}", self.by_encoding(), self.layout)
    }
}

fn row(fold: &Fold<'_, TensorInfo>) -> Vec<String> {
    let mut row = vec![
        fold.title.clone(),
        fold.members.len().to_string(),
        fold.tally(|info| format!("{:?}", info.shape())),
        fold.tally(TensorInfo::encoding),
    ];
    row.extend(Size::of(&fold.members).cells());
    row
}

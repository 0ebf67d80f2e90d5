//! What the Python package needs to bring transformers as a second [`Runner`].
//!
//! Nothing in it is for other programs, and all of it may change.

pub use super::calibration::{
    ENOUGH_TOKENS, FISHER_BLOCK_LEN, Fisher, HEADROOM, INPUT_HEADROOM, LayerResult, OUTPUT_RANGE,
    Quantized, Sensitivity, TiledRounding, Treatment, act_order, channel_scales, dampings,
    fisher_windows, weigh_tokens,
};
pub use super::gemm::Precision;
pub use super::inputs::InputRounding;
pub use super::loading::{INSTALL, RunnerOptions, register};
pub use super::matrix::Matrix;
pub use super::memory::memory_limit;
pub use super::reader::{Reader, Slice};
pub use super::runner::{Job, Outline, Runner, Tile, Tiles, Workload};
pub use super::sampling::{PASSAGE_LEN, Passage};
pub use crate::convert::{MeasuredWeight, mix_formats};

pub use crate::progress::Monitor;

use crate::checkpoint::Checkpoint;
use crate::checkpoint::TransformersModel;
use crate::error::{Error, ErrorKind, Result};
use crate::family::{Role, Run, View};
use crate::region::{Geometry, cut};

/// The error of a runner that has failed.
pub fn failure(kind: ErrorKind, cause: &str) -> Error {
    Error::new(kind, cause)
}

/// A tensor that a model may multiply by: a matrix, or a stack of them.
pub struct Matrices {
    /// The axis of each matrix that its inputs run along.
    pub axis: usize,
    /// The rows of each matrix, cut where they pass to another stored tensor.
    pub slices: Vec<Vec<Slice>>,
}

impl Matrices {
    /// `None` for any other tensor.
    pub fn of(model: &TransformersModel, name: &str) -> Result<Option<Self>> {
        let view = model.find(name)?;
        let rank = view.shape.len();
        if !(2..=3).contains(&rank)
            || matches!(view.role, Role::Small | Role::Data | Role::Convolution)
        {
            return Ok(None);
        }
        let along_inputs = view.role.input_axis(rank).and_then(|axis| view.clone().along(axis));
        let view = along_inputs.as_ref().unwrap_or(view);
        let is_plain = (rank - 2..rank).contains(&view.axis)
            && view.geometry() == Geometry::new(&view.shape, view.axis);
        Ok(is_plain.then(|| Self { axis: view.axis + 2 - rank, slices: slices_of(view) }))
    }

    /// How the checkpoint declares that the inputs of each matrix are rounded.
    pub fn input_roundings(&self, checkpoint: &Checkpoint) -> Result<Vec<Option<InputRounding>>> {
        self.slices.iter().map(|slices| InputRounding::declared(checkpoint, &slices[0])).collect()
    }
}

fn slices_of(view: &View) -> Vec<Vec<Slice>> {
    let rows = view.geometry().rows();
    let count: usize = view.shape[..view.shape.len() - 2].iter().product();
    let of_matrix = |rows: std::ops::Range<usize>| {
        let mut end = rows.start;
        let slice = |runs: &[Run]| {
            let start = end;
            end += runs.iter().map(|run| run.rows.len()).sum::<usize>();
            Slice { view: view.clone(), rows: start..end }
        };
        view.runs(rows).chunk_by(|a, b| a.source.tensor == b.source.tensor).map(slice).collect()
    };
    cut(0..rows, rows / count).map(of_matrix).collect()
}

impl Slice {
    /// All of a tensor, such as a norm's weight.
    pub fn whole(model: &TransformersModel, name: &str) -> Result<Self> {
        Ok(Self::of(model.find(name)?.clone()))
    }

    /// Whether it is a router, or one of the few rows that gate linear attention.
    pub fn is_gate(&self) -> bool {
        let gates = ["in_proj_a.weight", "in_proj_b.weight", "in_proj_ba.weight"];
        self.view.role == Role::Router || gates.iter().any(|gate| self.view.name.ends_with(gate))
    }

    /// The number of rows that its stored tensor has.
    pub fn stored_rows(&self) -> usize {
        self.first_run().source.geometry.rows()
    }
}

//! Tensors that the caller has already quantized (`Recipe::tensor`), which are written in place of
//! the source's.

use std::collections::BTreeMap;
use std::hash::{Hash, Hasher};
use std::ops::Range;

use super::selection::Choice;
use crate::block::TensorFactor;
use crate::checkpoint::read::view::matrix_of;
use crate::checkpoint::{Checkpoint, TensorInfo};
use crate::convert::Recipe;
use crate::convert::report::summary::first_and_more;
use crate::error::{Result, ensure, error};
use crate::family::{KeepCode, Reason, Run, View};
use crate::region::{Geometry, Region};
use crate::tensor::{Format, MxTensor};
use crate::warning::{Warning, warning};

/// The caller's quantized ("given") tensors, keyed by source tensor index.
#[derive(Debug, Default)]
pub(in crate::convert) struct Prequantized {
    tensors: BTreeMap<usize, MxTensor>,
    input_amaxes: BTreeMap<usize, f32>,
}

impl Prequantized {
    pub fn of(recipe: &Recipe, source: &Checkpoint) -> Result<Self> {
        ensure!(
            recipe.tensors.is_empty() || !recipe.calibrates(),
            InvalidArgument,
            "calibration rescales weights, so it cannot be combined with tensors that are quantized already"
        );
        let mut given = Self::default();
        for (name, tensor) in &recipe.tensors {
            let index = source.index_of(name)?;
            let info = &source.tensors()[index];
            info.locate_error(check_shape(info, tensor))?;
            given.tensors.insert(index, tensor.clone());
        }
        for (name, &amax) in &recipe.input_amaxes {
            ensure!(
                (0.0..f32::INFINITY).contains(&amax),
                InvalidArgument,
                "the largest input of `{name}` cannot be {amax}"
            );
            given.input_amaxes.insert(source.index_of(name)?, amax);
        }
        Ok(given)
    }

    /// The largest input of a view's layer, if the caller has given that of all its sources.
    pub fn input_amax(&self, view: &View) -> Option<f32> {
        view.sources()
            .iter()
            .try_fold(0.0, |amax, source| Some(self.input_amaxes.get(&source.tensor)?.max(amax)))
    }

    fn has(&self, tensor: usize) -> bool {
        self.tensors.contains_key(&tensor)
    }

    /// Checks that each given tensor will be written unchanged. `choices` is per source tensor.
    pub fn check(&self, source: &Checkpoint, choices: &[Choice]) -> Result<()> {
        self.tensors.iter().try_for_each(|(&index, tensor)| {
            source.tensors()[index].locate_error(check_choice(&choices[index], tensor))
        })
    }

    /// Warns of tensors left to round-to-nearest, since the caller may have meant to give all.
    pub fn rounding_warning(&self, source: &Checkpoint, choices: &[Choice]) -> Option<Warning> {
        if self.tensors.is_empty() {
            return None;
        }
        let rounded =
            (0..choices.len()).filter(|&index| choices[index].quantizes() && !self.has(index));
        let names = first_and_more(rounded.map(|index| source.tensors()[index].name()))?;
        Some(warning!(NotCalibrated, "the given tensors leave {names} to rounding"))
    }

    /// The global scales of a view made of given tensors: the tensor's, if the view is one whole
    /// tensor, or else one per matrix.
    pub fn global_scales(&self, view: &View) -> Result<Option<Vec<TensorFactor>>> {
        if view.sources().iter().all(|source| !self.has(source.tensor)) {
            return Ok(None);
        }
        for source in view.sources() {
            let geometry = self.tensors.get(&source.tensor).map(geometry_of);
            ensure!(
                geometry == Some(source.geometry),
                Unsupported,
                "would be written in `{}`, whose rows do not all come from given tensors",
                view.name
            );
        }
        let block_len = self.tensors[&view.first_tensor()].format().block_len();
        ensure!(
            view.keeps_blocks(block_len),
            Unsupported,
            "has blocks that `{}` would cut",
            view.name
        );
        if let Some(tensor) = view.whole() {
            return Ok(Some(self.tensors[&tensor].factors().to_vec()));
        }
        let of_rows = |rows| Ok(self.rows(view, rows).map(|row| row.global_scale()).collect());
        view.matrix_global_scales(of_rows).map(Some)
    }

    /// Reads a region of a view made of given tensors, as a matrix.
    pub fn read(&self, view: &View, region: &Region) -> Result<MxTensor> {
        let format = self.tensors[&view.first_tensor()].format();
        let mut elements = Vec::new();
        let mut scales = Vec::new();
        let mut global_scales = Vec::new();
        for row in self.rows(view, region.rows.clone()) {
            let (row_elements, row_scales) = row.planes(format, region);
            elements.extend_from_slice(row_elements);
            scales.extend_from_slice(row_scales);
            global_scales.push(row.global_scale());
        }
        matrix_of(view, region, format, [elements, scales], global_scales)
    }

    fn rows(&self, view: &View, rows: Range<usize>) -> impl Iterator<Item = GivenRow<'_>> {
        view.runs(rows).into_iter().flat_map(move |Run { source, rows }| {
            let tensor = &self.tensors[&source.tensor];
            rows.map(move |index| GivenRow { tensor, geometry: source.geometry, index })
        })
    }
}

impl Hash for Prequantized {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        for tensor in self.tensors.values() {
            (tensor.element_bytes(), tensor.scale_bytes()).hash(hasher);
        }
    }
}

struct GivenRow<'a> {
    tensor: &'a MxTensor,
    geometry: Geometry,
    index: usize,
}

impl<'a> GivenRow<'a> {
    fn global_scale(&self) -> TensorFactor {
        let global_scales = self.tensor.factors();
        global_scales[self.index / (self.geometry.rows() / global_scales.len())]
    }

    /// The row's element bytes and scale bytes within the columns of a region.
    fn planes(&self, format: Format, region: &Region) -> (&'a [u8], &'a [u8]) {
        let row_blocks = self.geometry.row_len.div_ceil(format.block_len());
        let first = self.index * row_blocks + region.columns.start / format.block_len();
        let (bytes, blocks) = format.plane_sizes(region.columns.len());
        let elements = &self.tensor.element_bytes()[first * format.0.element_bytes()..][..bytes];
        (elements, &self.tensor.scale_bytes()[first..][..blocks])
    }
}

fn geometry_of(tensor: &MxTensor) -> Geometry {
    Geometry::new(tensor.shape(), tensor.block_axis().index())
}

fn check_shape(info: &TensorInfo, tensor: &MxTensor) -> Result<()> {
    let stored = info.shape();
    let given = tensor.shape();
    ensure!(stored == given, Shape, "has shape {stored:?}, but was given with shape {given:?}");
    Ok(())
}

fn check_choice(choice: &Choice, tensor: &MxTensor) -> Result<()> {
    let given_axis = tensor.block_axis().index();
    let why = match choice {
        Choice::Quantize { method, .. } if method.encoding != tensor.format() => {
            format!(
                "a later pattern, or a weight that it is fused with, makes it {}",
                method.encoding
            )
        }
        Choice::Quantize { axis, .. } if *axis != given_axis => {
            format!("its blocks must run along axis {axis}, not {given_axis}")
        }
        Choice::Keep(Reason { code: KeepCode::Layout | KeepCode::RaggedRows, text }) => {
            format!("{text}; leave it out, or write the native layout")
        }
        Choice::Keep(reason) => format!("it stays dense: {}", reason.text),
        _ => return Ok(()),
    };
    Err(error!(InvalidArgument, "cannot be written as it was given: {why}"))
}

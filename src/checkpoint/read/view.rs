//! Reading a [`View`] (a tensor made of rows of stored tensors, such as split or stacked MoE
//! experts) as floats or as quantized codes. Conversion and evaluation read their weights through
//! this.

use std::ops::Range;

use super::checkpoint::Checkpoint;
use super::pipeline::Component;
use crate::block::TensorFactor;
use crate::checkpoint::decode::other_schemes::Tiles;
use crate::checkpoint::decode::scalars::cast_floats;
use crate::checkpoint::decode::tensor_info::TensorInfo;
use crate::container::{Dtype, Scalar};
use crate::element::Float;
use crate::encoding::fp8::{Fp8Format, Fp8Rows};
use crate::error::Result;
use crate::family::{Role, Run, Source, TensorHeader, View, roles, roles_in_pipeline};
use crate::region::Region;
use crate::tensor::{Format, MxTensor, times};

/// The rows that a view's region needs from one stored tensor, combined into one read.
struct Fetch {
    source: Source,
    region: Region,
    /// Ranges of stored rows, each with its destination row in the view's region.
    moves: Vec<(Range<usize>, usize)>,
}

impl Fetch {
    fn all(view: &View, region: &Region) -> Vec<Self> {
        let mut fetches = Vec::<Self>::new();
        let mut destination = 0;
        for run in view.runs(region.rows.clone()) {
            let moved = (run.rows.clone(), destination);
            destination += run.rows.len();
            // Strided rows are read from one matrix at a time.
            let inner = run.source.geometry.inner;
            let can_join = |fetch: &&mut Self| {
                fetch.source == run.source
                    && (inner == 1 || fetch.region.rows.start / inner == run.rows.start / inner)
            };
            let Some(fetch) = fetches.iter_mut().find(can_join) else {
                let region = Region { rows: run.rows, columns: region.columns.clone() };
                fetches.push(Self { source: run.source, region, moves: vec![moved] });
                continue;
            };
            let covered = &mut fetch.region.rows;
            *covered = covered.start.min(run.rows.start)..covered.end.max(run.rows.end);
            fetch.moves.push(moved);
        }
        fetches
    }

    /// The only fetch, if it is exactly the view's region and so needs no scatter.
    fn direct(fetches: &[Self]) -> Option<&Self> {
        fetches.first().filter(|fetch| fetches.len() == 1 && fetch.moves.len() == 1)
    }

    fn scatter<T: Copy>(&self, read: &[T], gathered: &mut [T]) {
        let first = self.region.rows.start;
        let width = read.len() / self.region.rows.len();
        for (rows, destination) in &self.moves {
            let rows_read = &read[times(rows.start - first..rows.end - first, width)];
            gathered[destination * width..][..rows_read.len()].copy_from_slice(rows_read);
        }
    }
}

impl Checkpoint {
    /// One view of each whole tensor as it is stored, with its role.
    pub(crate) fn views(&self) -> Vec<View> {
        let roles = self.roles();
        let view = |(index, tensor): (usize, &TensorInfo)| {
            View::new(index, tensor.name.clone(), &tensor.shape, tensor.row_axis(), roles[index])
        };
        self.tensors().iter().enumerate().map(view).collect()
    }

    pub(crate) fn roles(&self) -> Vec<Role> {
        let outlines = || self.tensors().iter().map(TensorInfo::outline);
        if self.components.is_empty() {
            return roles(&outlines().collect::<Vec<_>>(), self.config.as_ref());
        }
        let of_component = |component: &Component| {
            let in_component = outlines().filter_map(|outline| {
                Some(TensorHeader { name: component.local_name(outline.name)?, ..outline })
            });
            roles_in_pipeline(&in_component.collect::<Vec<_>>(), component.config.as_ref())
        };
        self.components().flat_map(of_component).collect()
    }

    /// The view's first source tensor, which represents it in errors and for its dtype.
    pub(crate) fn tensor_of(&self, view: &View) -> &TensorInfo {
        &self.tensors()[view.first_tensor()]
    }

    /// A view's share of the bytes of the tensors that it draws on.
    pub(crate) fn stored_bytes_of(&self, view: &View) -> u64 {
        let tensors = || view.sources().iter().map(|source| &self.tensors()[source.tensor]);
        let len: usize = tensors().map(|tensor| tensor.shape.iter().product::<usize>()).sum();
        let bytes: u64 = tensors().map(TensorInfo::stored_bytes).sum();
        (u128::from(bytes) * view.len() as u128 / len.max(1) as u128) as u64
    }

    /// The number of equal parts of a view that no region may cross: one per global scale or, if
    /// rows have been rearranged, one per matrix, since matrices may be stored far apart.
    pub(crate) fn equal_parts(&self, view: &View) -> usize {
        view.whole().map_or(view.matrices(), |tensor| self.tensors()[tensor].global_scale_count())
    }

    /// Reads a region into `values`, which is resized to fit.
    pub(crate) fn read_values<T: Float>(
        &self,
        view: &View,
        region: &Region,
        values: &mut Vec<T>,
    ) -> Result<()> {
        values.resize(region.len(), T::default());
        self.fill_values(view, region, values)
    }

    /// Reads a region into `values`, which must be as long as the region.
    pub(crate) fn fill_values<T: Float>(
        &self,
        view: &View,
        region: &Region,
        values: &mut [T],
    ) -> Result<()> {
        if view.keeps_values() {
            self.gather_values(view, region, values)?;
        } else {
            let mut stored = vec![0.0_f32; values.len()];
            self.gather_values(view, region, &mut stored)?;
            stored.iter_mut().for_each(|value| *value = view.value_of(*value));
            self.tensor_of(view).locate_error(cast_floats(&stored, values))?;
        }
        view.shuffle.inspect(|shuffle| shuffle.apply(values, region.rows.len()));
        Ok(())
    }

    fn gather_values<T: Float>(
        &self,
        view: &View,
        region: &Region,
        values: &mut [T],
    ) -> Result<()> {
        let read = |fetch: &Fetch, values: &mut [T]| {
            self.tensors()[fetch.source.tensor].read(fetch.source.geometry, &fetch.region, values)
        };
        let fetches = Fetch::all(view, region);
        if let Some(fetch) = Fetch::direct(&fetches) {
            return read(fetch, values);
        }
        let mut buffer = Vec::new();
        for fetch in &fetches {
            buffer.resize(fetch.region.len(), T::default());
            read(fetch, &mut buffer)?;
            fetch.scatter(&buffer, values);
        }
        Ok(())
    }

    /// The dtype of a view, if all of it is stored as plain values of one dtype.
    pub(crate) fn dtype_of(&self, view: &View) -> Option<Dtype> {
        let dtype = self.tensor_of(view).dtype()?;
        let agrees = |source: &Source| self.tensors()[source.tensor].dtype() == Some(dtype);
        view.sources().iter().all(agrees).then_some(dtype)
    }

    /// The narrowest dtype that holds every value of a view.
    pub(crate) fn value_type_of(&self, view: &View) -> Dtype {
        self.dtype_of(view).unwrap_or(Scalar::F32.into())
    }

    /// The format of a view, if all of it is stored in blocks of one format along its rows.
    pub(crate) fn format_of(&self, view: &View) -> Option<Format> {
        let format = self.tensor_of(view).format()?;
        let agrees = |source: &Source| {
            let tensor = &self.tensors()[source.tensor];
            tensor.format() == Some(format) && tensor.geometry() == source.geometry
        };
        (view.sources().iter().all(agrees) && view.keeps_blocks(format.block_len()))
            .then_some(format)
    }

    /// Reads the codes and scales of a region as a matrix. The view must have a
    /// [format](Self::format_of).
    pub(crate) fn read_codes(&self, view: &View, region: &Region) -> Result<MxTensor> {
        let read = |fetch: &Fetch| {
            let tensor = &self.tensors()[fetch.source.tensor];
            let blocks = tensor.blocks().expect("the view has a format");
            tensor.locate_error(blocks.read(fetch.source.geometry, &fetch.region))
        };
        let fetches = Fetch::all(view, region);
        if let Some(fetch) = Fetch::direct(&fetches).filter(|_| view.shuffle.is_none()) {
            return read(fetch);
        }
        let format = self.tensor_of(view).format().expect("the view has a format");
        let (row_bytes, row_blocks) = format.plane_sizes(region.columns.len());
        let mut elements = vec![0; region.rows.len() * row_bytes];
        let mut scales = vec![0; region.rows.len() * row_blocks];
        let mut global_scales = vec![TensorFactor::ONE; region.rows.len()];
        for fetch in &fetches {
            let matrix = read(fetch)?;
            fetch.scatter(matrix.element_bytes(), &mut elements);
            fetch.scatter(matrix.scale_bytes(), &mut scales);
            let each_row = matrix.factors().iter().cycle().take(fetch.region.rows.len());
            fetch.scatter(&each_row.copied().collect::<Vec<_>>(), &mut global_scales);
        }
        matrix_of(view, region, format, [elements, scales], global_scales)
    }

    /// The format of a view, if all of it is stored in one FP8 format and it cuts no tile.
    pub(crate) fn fp8_format_of(&self, view: &View) -> Option<Fp8Format> {
        let format = self.tensor_of(view).tiles()?.format()?;
        let (height, mut first) = (format.tile().0, 0);
        let agrees = |Run { source, rows }: Run| {
            let tensor = &self.tensors()[source.tensor];
            let is_aligned = || {
                let matrix_rows = tensor.shape[tensor.shape.len() - 2];
                first % height == 0 && (rows.start % matrix_rows).is_multiple_of(height)
            };
            let agrees = tensor.tiles().and_then(Tiles::format) == Some(format)
                && tensor.geometry() == source.geometry
                && is_aligned();
            first += rows.len();
            agrees
        };
        view.runs(0..view.geometry().rows()).into_iter().all(agrees).then_some(format)
    }

    /// Reads the codes and scales of some rows of a view in its [FP8 format](Self::fp8_format_of).
    pub(crate) fn read_fp8(
        &self,
        view: &View,
        format: Fp8Format,
        rows: Range<usize>,
    ) -> Result<Fp8Rows> {
        let mut read = Fp8Rows::empty(format, view.geometry().row_len);
        for Run { source, rows } in view.runs(rows) {
            let tensor = &self.tensors()[source.tensor];
            tensor.locate_error(tensor.tiles().expect("it is FP8").read_rows(rows, &mut read))?;
        }
        Ok(read)
    }

    /// Reads a view's global scales: the stored ones for a whole tensor, or one per matrix if rows
    /// have been rearranged.
    pub(crate) fn read_global_scales(&self, view: &View) -> Result<Vec<TensorFactor>> {
        let stored = |source: Source, rows| {
            let tensor = &self.tensors()[source.tensor];
            let blocks = tensor.blocks().expect("the view has a format");
            tensor.locate_error(blocks.global_scales(source.geometry, rows))
        };
        let geometry = view.geometry();
        let first = self.tensor_of(view);
        if let Some(tensor) = view.whole() {
            return stored(Source { tensor, geometry }, 0..geometry.rows());
        } else if first.format().is_some_and(|format| !format.has_global_scale()) {
            return Ok(vec![TensorFactor::ONE]);
        }
        let of_rows = |rows| {
            let mut global_scales = Vec::new();
            for fetch in Fetch::all(view, &geometry.region_of(rows)) {
                global_scales.extend(stored(fetch.source, fetch.region.rows)?);
            }
            Ok(global_scales)
        };
        first.locate_error(view.matrix_global_scales(of_rows))
    }

    /// The stored tensor that holds an element of a region, and the element's index in it.
    pub(crate) fn locate(
        &self,
        view: &View,
        region: &Region,
        index: usize,
    ) -> (&TensorInfo, Vec<usize>) {
        let (row, mut column) = region.locate(index);
        if let Some(shuffle) = view.shuffle {
            column = shuffle.ranges(region.columns.len()).flatten().nth(column).unwrap_or(column);
        }
        let run = view.runs(row..row + 1).remove(0);
        let tensor = &self.tensors()[run.source.tensor];
        (tensor, tensor.coordinates(run.source.geometry.position(run.rows.start, column)))
    }
}

/// The matrix of a view's region, from the elements and the scales of its stored rows.
pub(crate) fn matrix_of(
    view: &View,
    region: &Region,
    format: Format,
    mut planes: [Vec<u8>; 2],
    global_scales: Vec<TensorFactor>,
) -> Result<MxTensor> {
    let shape = [region.rows.len(), region.columns.len()];
    if let Some(shuffle) = view.shuffle {
        planes.iter_mut().for_each(|plane| shuffle.apply(plane, shape[0]));
    }
    let [elements, scales] = planes;
    MxTensor::from_planes(format, &shape, elements, scales)?.with_factors(global_scales)
}

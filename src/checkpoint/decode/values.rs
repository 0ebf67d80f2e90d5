//! Reading any logical tensor as floats, a region at a time: dispatches on its [`Storage`] to the
//! right dequantizer, and rejects NaN and overflow in quantized tensors.

use std::ops::Range;

use ndarray::{ArrayD, ArrayView2, ArrayViewD, ArrayViewMut2, ArrayViewMut3, s};

use super::other_schemes::decode_ggml;
use super::scalars::{cast_floats, first_non_finite, read_plain, scalar_of};
use super::tensor_info::{Storage, TensorInfo};
use crate::container::{StoredTensor, zeroed};
use crate::element::Float;
use crate::error::{Result, ensure, error};
use crate::ggml::SUPER_BLOCK_LEN;
use crate::kernel::Backend;
use crate::region::{Geometry, Region, coordinates};

impl TensorInfo {
    /// Fills `values` with the rows of one of [`Self::regions`].
    ///
    /// Plain tensors may hold NaN and infinity. In a quantized tensor they are an error.
    pub(crate) fn read<T: Float>(
        &self,
        geometry: Geometry,
        region: &Region,
        values: &mut [T],
    ) -> Result<()> {
        self.locate_error(self.decode(geometry, region, values))?;
        if self.plain().is_some() {
            return Ok(());
        }
        let Some(index) = first_non_finite(values) else { return Ok(()) };
        let place = self.place(geometry, region, index);
        self.locate_error(Err(match values[index].widen().is_nan() {
            true => error!(NonFinite, "decodes to NaN at {place:?}"),
            false => error!(NonFinite, "the value at {place:?} is beyond the range of {}", T::NAME),
        }))
    }

    /// The index along each axis of a region's element.
    pub(crate) fn place(&self, geometry: Geometry, region: &Region, index: usize) -> Vec<usize> {
        let (row, column) = region.locate(index);
        self.coordinates(geometry.position(row, column))
    }

    pub(crate) fn coordinates(&self, position: usize) -> Vec<usize> {
        coordinates(&self.shape, position)
    }

    pub(crate) fn check_decodable(&self) -> Result<()> {
        let Storage::Foreign(foreign) = &self.storage else { return Ok(()) };
        let scheme = &foreign.scheme;
        self.locate_error(Err(error!(
            Unsupported,
            "is quantized as {scheme}, which microscale does not decode; \
             start from the original model"
        )))
    }

    fn decode<T: Float>(
        &self,
        geometry: Geometry,
        region: &Region,
        values: &mut [T],
    ) -> Result<()> {
        let reads_any_axis = matches!(self.storage, Storage::Plain(_) | Storage::Merged(_));
        if !reads_any_axis && geometry != self.geometry() {
            return self.decode_transposed(geometry, region, values);
        }
        let mut through_f32 = |decode: &dyn Fn(&mut [f32]) -> Result<()>| {
            let mut singles = vec![0.0; values.len()];
            decode(&mut singles).and_then(|()| cast_floats(&singles, values))
        };
        match &self.storage {
            Storage::Tiles(tiles) => through_f32(&|values| tiles.decode(region, values)),
            Storage::Affine(affine) => {
                through_f32(&|values| affine.decode(geometry.row_len, region, values))
            }
            Storage::Ggml(stored) => {
                through_f32(&|values| decode_ggml(stored, geometry.row_len, region, values))
            }
            Storage::Merged(merged) => {
                through_f32(&|values| merged.decode(geometry, region, values))
            }
            Storage::Scaled(scaled) => {
                through_f32(&|values| scaled.decode(geometry, region, values))
            }
            Storage::Foreign(_) => self.check_decodable(),
            Storage::Blocks(blocks) => {
                let shape = (region.rows.len(), region.columns.len());
                let mut view =
                    ArrayViewMut2::from_shape(shape, values).expect("sized for the region");
                blocks.read(geometry, region)?.dequantize_into(&mut view)
            }
            Storage::Plain(stored) => read_region(stored, geometry, region, values),
        }
    }

    /// Decodes a quantized tensor whose stored rows are the columns of the region.
    fn decode_transposed<T: Float>(
        &self,
        geometry: Geometry,
        region: &Region,
        values: &mut [T],
    ) -> Result<()> {
        let stored = self.geometry();
        ensure!(
            stored.inner == 1 && stored.row_len == geometry.inner,
            Unsupported,
            "is quantized along another axis than it is needed along; dequantize it first"
        );
        let matrix = region.rows.start / geometry.inner;
        let first = region.rows.start % geometry.inner;
        let skipped = first % SUPER_BLOCK_LEN;
        let end = (first + region.rows.len()).next_multiple_of(SUPER_BLOCK_LEN).min(stored.row_len);
        let mut decoded = vec![T::default(); end - (first - skipped)];
        let mut runs = Vec::with_capacity(values.len());
        for row in region.columns.clone().map(|column| matrix * geometry.row_len + column) {
            self.decode(
                stored,
                &Region { rows: row..row + 1, columns: first - skipped..end },
                &mut decoded,
            )?;
            runs.extend_from_slice(&decoded[skipped..][..region.rows.len()]);
        }
        transpose(&runs, region.rows.len(), values);
        Ok(())
    }

    /// A zero-copy view of the values, if they are memory-mapped and need no decoding.
    pub(crate) fn mapped_view<T: Float>(&self) -> Option<ArrayViewD<'_, T>> {
        let stored = self.plain().filter(|stored| stored.part.dtype == scalar_of::<T>())?;
        ArrayViewD::from_shape(&*self.shape, bytemuck::try_cast_slice(stored.mapped()?).ok()?).ok()
    }

    /// Decodes a range of rows, which together make up an array of `shape`.
    pub(crate) fn read_array<T: Float>(
        &self,
        rows: Range<usize>,
        shape: &[usize],
    ) -> Result<ArrayD<T>> {
        self.check_decodable()?;
        let axis = self.row_axis();
        let mut values = self.locate_error(zeroed(shape.iter().product()))?;
        let Geometry { outer, row_len, inner } = Geometry::new(shape, axis);
        let mut dense =
            ArrayViewMut3::from_shape((outer, row_len, inner), &mut values).expect("sized for it");
        let mut buffer = Vec::new();
        for mut region in self.regions(axis) {
            region.rows = region.rows.start.max(rows.start)..region.rows.end.min(rows.end);
            if region.rows.is_empty() {
                continue;
            }
            buffer.resize(region.len(), T::default());
            self.read(self.geometry(), &region, &mut buffer)?;
            let first = region.rows.start - rows.start;
            let count = region.rows.len();
            let read = ArrayView2::from_shape((count, region.columns.len()), &buffer)
                .expect("sized for it");
            match inner {
                1 => dense.slice_mut(s![first..first + count, region.columns, 0]).assign(&read),
                _ => {
                    let across = first % inner..first % inner + count;
                    dense.slice_mut(s![first / inner, region.columns, across]).assign(&read.t());
                }
            }
        }
        Ok(ArrayD::from_shape_vec(shape, values).expect("sized for it"))
    }
}

/// Reads a region of a plain tensor, with rows along any axis.
fn read_region<T: Float>(
    stored: &StoredTensor,
    geometry: Geometry,
    region: &Region,
    values: &mut [T],
) -> Result<()> {
    if geometry.inner == 1 {
        return read_plain(
            stored,
            geometry.position(region.rows.start, region.columns.start),
            values,
        );
    }
    let mut runs = vec![T::default(); values.len()];
    for (column, run) in region.columns.clone().zip(runs.chunks_mut(region.rows.len())) {
        read_plain(stored, geometry.position(region.rows.start, column), run)?;
    }
    transpose(&runs, region.rows.len(), values);
    Ok(())
}

/// Transposes a matrix whose rows have `row_len` values.
pub(crate) fn transpose<T: Float>(from: &[T], row_len: usize, to: &mut [T]) {
    let rows: Vec<_> = from.chunks(row_len).collect();
    Backend::current().transpose_from(&rows, 0..row_len, to, rows.len());
}

//! Reading the codes, scales and global scales of an MX or NVFP4 tensor into an [`MxTensor`], for
//! every layout. Undoes each layout's nibble order, padding, scale swizzling or ggml interleaving.

use std::borrow::Cow;

use super::ggml_blocks;
use super::scalars::read_plain;
use crate::block::{NVFP4_RANGE, TensorFactor, packing};
use crate::container::StoredTensor;
use crate::error::{Result, ensure};
use crate::region::{Geometry, Region};
use crate::tensor::{Format, MxTensor, Plane, SWIZZLE_ROWS, position_in_band, swizzled_len, times};

/// The stored tensors of a block-scaled tensor, and how they are packed.
#[derive(Clone, Debug)]
pub(crate) struct Blocks {
    pub format: Format,
    pub axis: usize,
    pub elements: StoredTensor,
    pub packing: Packing,
    pub scales: Scales,
    pub global_scales: Option<(StoredTensor, GlobalScaleForm)>,
}

/// How a row's codes are packed in the element tensor.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Packing {
    /// As in a plane: whole blocks of one bit stream.
    Blocks,
    /// As `Blocks`, but with the first of two 4-bit codes in the high nibble.
    HighFirst,
    /// As in a plane, but without the padding of a short last block.
    Unpadded,
    /// One code to a byte, without padding.
    Bytes,
    /// In ggml's blocks, each of which has its scales too.
    Ggml,
}

impl Packing {
    /// The bytes to store for whole blocks of the element and scale planes.
    pub fn store<'a>(
        self,
        format: Format,
        elements: &'a [u8],
        scales: &[u8],
    ) -> Result<Cow<'a, [u8]>> {
        Ok(match self {
            Self::Ggml => ggml_blocks::pack(format, elements, scales)?.into(),
            Self::HighFirst => swap_nibbles(elements).into(),
            Self::Blocks | Self::Unpadded | Self::Bytes => elements.into(),
        })
    }

    /// Rounds newly quantized blocks to the nearest that this packing can store.
    pub fn round_to_fit(self, format: Format, elements: &mut [u8], scales: &mut [u8]) {
        if self == Self::Ggml {
            ggml_blocks::round_to_fit(format, elements, scales);
        }
    }
}

/// Where the block scales are stored, and in what order.
#[derive(Clone, Debug)]
pub(crate) enum Scales {
    Rows(StoredTensor),
    /// Each matrix of this many rows is swizzled on its own.
    Swizzled(StoredTensor, usize),
    /// Among the elements, in ggml's blocks.
    Interleaved,
}

/// How a stored global scale is applied: ModelOpt's `weight_scale_2` multiplies, and
/// compressed-tensors' `weight_global_scale` divides.
#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum GlobalScaleForm {
    Multiply,
    Divide,
    /// The tensor's largest magnitude, as in MLX.
    #[serde(skip)]
    Amax,
}

impl GlobalScaleForm {
    pub(crate) fn load(self, stored: f32) -> TensorFactor {
        match self {
            Self::Multiply => TensorFactor::Multiply(stored),
            Self::Divide => TensorFactor::Divide(stored),
            Self::Amax => TensorFactor::Multiply(stored / NVFP4_RANGE),
        }
    }

    pub(crate) fn can_load(self, stored: f32) -> bool {
        stored.is_finite() && self.load(stored).apply(1.0).is_finite()
    }

    pub(crate) fn store(self, global_scale: TensorFactor) -> f32 {
        match (self, global_scale) {
            (Self::Divide, TensorFactor::Divide(divisor)) => divisor,
            (Self::Divide, _) => global_scale.apply(1.0).recip(),
            (Self::Multiply, _) => global_scale.apply(1.0),
            (Self::Amax, _) => global_scale.apply(NVFP4_RANGE),
        }
    }

    /// The form that stores these global scales exactly.
    pub fn fitting(global_scales: &[TensorFactor]) -> Self {
        let divide = global_scales
            .iter()
            .all(|global_scale| matches!(global_scale, TensorFactor::Divide(_)));
        if divide { Self::Divide } else { Self::Multiply }
    }
}

impl Blocks {
    pub(crate) fn parts(&self) -> Vec<&StoredTensor> {
        let scales = match &self.scales {
            Scales::Rows(scales) | Scales::Swizzled(scales, _) => Some(scales),
            Scales::Interleaved => None,
        };
        let global_scales = self.global_scales.as_ref().map(|(stored, _)| stored);
        [Some(&self.elements), scales, global_scales].into_iter().flatten().collect()
    }

    pub fn global_scale_count(&self) -> usize {
        self.global_scales.as_ref().map_or(1, |(stored, _)| stored.part.len())
    }

    /// Checks that there is one global scale, or one per index of the outermost stored axis.
    pub(crate) fn check_global_scales(&self, shape: &[usize]) -> Result<()> {
        let Some((StoredTensor { part, .. }, _)) = &self.global_scales else { return Ok(()) };
        let outermost = shape.get(usize::from(self.axis == 0)).filter(|&&len| len > 0);
        let fits =
            part.dtype.is_dense_float() && (part.len() == 1 || Some(&part.len()) == outermost);
        let name = &part.name;
        let dtype = part.dtype;
        let found = &part.shape;
        ensure!(
            fits,
            InvalidFile,
            "global scale factor `{name}` is {dtype} {found:?}, \
             which does not fit shape {shape:?}"
        );
        Ok(())
    }

    /// The global scales of a range of rows: at least one.
    pub fn global_scales(
        &self,
        geometry: Geometry,
        rows: std::ops::Range<usize>,
    ) -> Result<Vec<TensorFactor>> {
        let Some((stored, form)) = &self.global_scales else { return Ok(vec![TensorFactor::ONE]) };
        let rows_each = (geometry.rows() / self.global_scale_count()).max(1);
        let first = (rows.start / rows_each).min(self.global_scale_count() - 1);
        let mut values = vec![0.0_f32; rows.len().div_ceil(rows_each).max(1)];
        read_plain(stored, first, &mut values)?;
        let global_scales: Vec<_> = values.iter().map(|&value| form.load(value)).collect();
        let usable = values.iter().all(|&value| form.can_load(value));
        ensure!(
            usable,
            NonFinite,
            "global scale factor `{}` is NaN or infinite, or divides by zero",
            stored.part.name
        );
        Ok(global_scales)
    }

    /// Reads a region as a matrix. The region must not cross a boundary between global scales.
    pub fn read(&self, geometry: Geometry, region: &Region) -> Result<MxTensor> {
        let shape = [region.rows.len(), region.columns.len()];
        self.read_as(geometry, region, &shape)
    }

    /// Reads a region as `shape`, which has as many rows, and whose outermost axis indexes the
    /// global scales.
    pub(crate) fn read_as(
        &self,
        geometry: Geometry,
        region: &Region,
        shape: &[usize],
    ) -> Result<MxTensor> {
        let (elements, mut scales) = self.planes(geometry, region)?;
        if matches!(self.scales, Scales::Interleaved) && self.format == Format::NVFP4 {
            scales = ggml_blocks::nvfp4_scales_as_read(&scales).into();
        }
        check_scales(self.format, &scales)?;
        let global_scales = self.global_scales(geometry, region.rows.clone())?;
        MxTensor::with_planes(self.format, shape, elements, scales)?.with_factors(global_scales)
    }

    /// Reads a region's element and scale planes, with the stored codes unchanged and unchecked.
    pub fn planes(&self, geometry: Geometry, region: &Region) -> Result<(Plane, Plane)> {
        let blocks = region.units(geometry.row_len, self.format.block_len());
        if blocks.is_empty() {
            return Ok((Vec::new().into(), Vec::new().into()));
        }
        let scales = match &self.scales {
            Scales::Rows(scales) => scales.read(blocks.clone())?,
            Scales::Swizzled(scales, matrix_rows) => {
                self.unswizzle(scales, *matrix_rows, geometry, region)?.into()
            }
            Scales::Interleaved => {
                let dtype = self.elements.part.dtype;
                let values = region.units(geometry.row_len, 1);
                let bytes =
                    self.elements.read(dtype.bytes(values.start)..dtype.bytes(values.end))?;
                let (elements, scales) = ggml_blocks::split(self.format, &bytes);
                return Ok((elements.into(), scales.into()));
            }
        };
        let bytes = times(blocks, self.format.0.element_bytes());
        let elements = match self.packing {
            Packing::Blocks | Packing::Ggml => self.elements.read(bytes)?,
            Packing::HighFirst => swap_nibbles(&self.elements.read(bytes)?).into(),
            Packing::Unpadded | Packing::Bytes => self.repack(geometry, region)?.into(),
        };
        Ok((elements, scales))
    }

    fn repack(&self, geometry: Geometry, region: &Region) -> Result<Vec<u8>> {
        let bits = self.format.element_type().bits();
        let stored_bits = if self.packing == Packing::Bytes { 8 } else { bits as usize };
        let codes = times(region.units(geometry.row_len, 1), stored_bits);
        let stored = self.elements.read(codes.start / 8..codes.end / 8)?;
        let (row_bytes, _) = self.format.plane_sizes(region.columns.len());
        let mut plane = vec![0; region.rows.len() * row_bytes];
        for (row, stored) in
            plane.chunks_mut(row_bytes).zip(stored.chunks(stored.len() / region.rows.len()))
        {
            if self.packing == Packing::Unpadded {
                row[..stored.len()].copy_from_slice(stored);
            } else {
                let fit = stored.iter().all(|&code| u32::from(code) >> bits == 0);
                ensure!(
                    fit,
                    InvalidFile,
                    "has a code of more than {bits} bits, so it is not {}",
                    self.format
                );
                packing::pack(bits, stored, row);
            }
        }
        Ok(plane)
    }

    fn unswizzle(
        &self,
        scales: &StoredTensor,
        matrix_rows: usize,
        geometry: Geometry,
        region: &Region,
    ) -> Result<Vec<u8>> {
        let block_len = self.format.block_len();
        let columns = geometry.row_len.div_ceil(block_len);
        let wanted = region.columns.start / block_len..region.columns.end.div_ceil(block_len);
        let band_bytes = swizzled_len(SWIZZLE_ROWS, columns);
        let mut plane = Vec::with_capacity(region.rows.len() * wanted.len());
        let mut loaded = None;
        let mut swizzled = Plane::from(Vec::new());
        for row in region.rows.clone() {
            let matrix = row / matrix_rows;
            let row = row % matrix_rows;
            let band = matrix * matrix_rows.div_ceil(SWIZZLE_ROWS) + row / SWIZZLE_ROWS;
            if loaded.replace(band) != Some(band) {
                swizzled = scales.read(times(band..band + 1, band_bytes))?;
            }
            let swizzled = &swizzled[..];
            plane.extend(wanted.clone().map(|column| swizzled[position_in_band(row, column)]));
        }
        Ok(plane)
    }
}

/// Swaps each byte's nibbles: from a plane to [`Packing::HighFirst`], or back.
fn swap_nibbles(bytes: &[u8]) -> Vec<u8> {
    bytes.iter().map(|byte| byte.rotate_left(4)).collect()
}

pub(crate) fn check_scales(format: Format, scales: &[u8]) -> Result<()> {
    // Both scale types have NaN at all ones, whatever the sign.
    let nan = format.scale_type().nan_code(false) as u8;
    // Without a branch for each scale, this is vectorized.
    ensure!(
        !scales.iter().fold(false, |found, &scale| found | (scale & nan == nan)),
        NonFinite,
        "has NaN scales, so values were lost when it was quantized; quantize the original again"
    );
    Ok(())
}

//! Dequantizing, to `f32`, the schemes other than MX and NVFP4 that can be read: scaled FP8, MLX's
//! affine quantization, GGUF weights with a `.scale` tensor, and ggml's own types.

use std::ops::Range;

use super::scalars::read_plain;
use super::tensor_info::TensorInfo;
use crate::block::packing;
use crate::container::{Scalar, StoredTensor};
use crate::element::{E8M0, FloatSliceMut, NumberType};
use crate::encoding::fp8::{Fp8Format, Fp8Rows, TILE_LEN, WHOLE};
use crate::error::Result;
use crate::ggml::BlockType;
use crate::kernel::Backend;
use crate::region::{Geometry, Region};
use crate::tensor::times;

/// FP8 elements with one scale per tile of a matrix. Tiles at the edges are cut short.
#[derive(Clone, Debug)]
pub(crate) struct Tiles {
    pub elements: StoredTensor,
    pub scales: StoredTensor,
    /// The rows and columns of one tile.
    pub tile: (usize, usize),
}

impl Tiles {
    pub(crate) fn encoding(&self) -> String {
        match self.tile {
            (WHOLE, WHOLE) => "fp8 per tensor".into(),
            (WHOLE, _) | (_, WHOLE) => "fp8 per channel".into(),
            (height, width) => format!("fp8 tiles {height}x{width}"),
        }
    }

    /// The format that holds these codes and scales unchanged, if one does.
    pub(crate) fn format(&self) -> Option<Fp8Format> {
        match self.tile {
            _ if self.elements.part.dtype != Scalar::F8_E4M3 => None,
            (1 | WHOLE, WHOLE) => Some(Fp8Format::PerChannel),
            (TILE_LEN, TILE_LEN) => Some(Fp8Format::Block),
            _ => None,
        }
    }

    /// Appends the codes and scales of some rows to `read`, which is in the tensor's format.
    pub(crate) fn read_rows(&self, rows: Range<usize>, read: &mut Fp8Rows) -> Result<()> {
        read.codes.extend_from_slice(&self.elements.read(times(rows.clone(), read.row_len))?);
        let mut scales = vec![0.0; read.scales_per_row()];
        let mut loaded = None;
        for row in rows {
            self.load_scales(row, &mut loaded, &mut scales)?;
            read.scales.extend_from_slice(&scales);
        }
        Ok(())
    }

    pub(crate) fn decode(&self, region: &Region, values: &mut [f32]) -> Result<()> {
        let Some(&row_len) = self.elements.part.shape.last() else { return Ok(()) };
        let codes = self.elements.read(region.units(row_len, 1))?;
        let is_e5m2 = self.elements.part.dtype == Scalar::F8_E5M2;
        let element = if is_e5m2 { NumberType::E5M2 } else { NumberType::E4M3 };
        Backend::current().decode(element, &codes, FloatSliceMut::F32(values));

        let width = self.tile.1;
        let mut scales = vec![0.0; row_len.div_ceil(width)];
        let mut loaded = None;
        for (row, values) in region.rows.clone().zip(values.chunks_mut(region.columns.len())) {
            self.load_scales(row, &mut loaded, &mut scales)?;
            let (head, rest) =
                values.split_at_mut(values.len().min(width - region.columns.start % width));
            let runs = [head].into_iter().chain(rest.chunks_mut(width));
            for (run, scale) in runs.zip(&scales[region.columns.start / width..]) {
                run.iter_mut().for_each(|value| *value *= scale);
            }
        }
        Ok(())
    }

    /// Reads the scales of a row, unless they are those of the band of tiles that was `loaded` last.
    fn load_scales(
        &self,
        row: usize,
        loaded: &mut Option<usize>,
        scales: &mut [f32],
    ) -> Result<()> {
        let (&[.., rows, _], height) = (&self.elements.part.shape[..], self.tile.0) else {
            return Ok(());
        };
        let band = row / rows * rows.div_ceil(height) + row % rows / height;
        if loaded.replace(band) == Some(band) {
            return Ok(());
        }
        // A single scale may serve a whole stack of experts.
        read_plain(&self.scales, band * scales.len() % self.scales.part.len(), scales)?;
        if self.scales.part.dtype == Scalar::U8 {
            scales.iter_mut().for_each(|code| *code = E8M0::TYPE.value(*code as u32) as f32);
        }
        Ok(())
    }
}

/// MLX's affine quantization: unsigned codes, with a scale and a bias per group.
#[derive(Clone, Debug)]
pub(crate) struct Affine {
    pub codes: StoredTensor,
    pub scales: StoredTensor,
    pub biases: StoredTensor,
    pub bits: usize,
    pub group_len: usize,
}

impl Affine {
    pub(crate) fn decode(&self, row_len: usize, region: &Region, values: &mut [f32]) -> Result<()> {
        let groups = region.units(row_len, self.group_len);
        let mut scales = vec![0.0_f32; groups.len()];
        let mut biases = vec![0.0_f32; groups.len()];
        read_plain(&self.scales, groups.start, &mut scales)?;
        read_plain(&self.biases, groups.start, &mut biases)?;
        let packed = self.codes.read(times(groups, self.group_len * self.bits / 8))?;
        let mut codes = vec![0; values.len()];
        packing::unpack(self.bits as u32, &packed, &mut codes);
        for (index, (value, code)) in values.iter_mut().zip(codes).enumerate() {
            *value =
                f32::from(code) * scales[index / self.group_len] + biases[index / self.group_len];
        }
        Ok(())
    }
}

/// A matrix times one extra scale, or a stack of matrices with one each: GGUF's `.scale` tensor.
#[derive(Clone, Debug)]
pub(crate) struct Scaled {
    pub base: TensorInfo,
    pub scales: StoredTensor,
}

impl Scaled {
    pub(crate) fn decode(
        &self,
        geometry: Geometry,
        region: &Region,
        values: &mut [f32],
    ) -> Result<()> {
        self.base.read(geometry, region, values)?;
        let mut scales = vec![0.0_f32; self.scales.part.len()];
        read_plain(&self.scales, 0, &mut scales)?;
        for (row, values) in region.rows.clone().zip(values.chunks_mut(region.columns.len())) {
            let scale = scales[row * scales.len() / geometry.rows()];
            values.iter_mut().for_each(|value| *value *= scale);
        }
        Ok(())
    }
}

/// Dequantizes one of ggml's own types.
pub(crate) fn decode_ggml(
    stored: &StoredTensor,
    row_len: usize,
    region: &Region,
    values: &mut [f32],
) -> Result<()> {
    let ty = BlockType::of(stored.part.dtype).expect("its layout has found it decodable");
    let blocks = times(region.units(row_len, ty.block_len), ty.bytes(ty.block_len));
    ty.decode(&stored.read(blocks)?, values);
    Ok(())
}

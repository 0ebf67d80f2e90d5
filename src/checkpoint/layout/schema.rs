//! Storage schemas: a layout's tensor names, dtypes and shapes for one format. The same schema
//! recognizes a quantized tensor on reading and names its parts on writing.

use super::item::Placement;
use crate::checkpoint::decode::blocks::{Blocks, GlobalScaleForm, Packing, Scales};
use crate::checkpoint::decode::tensor_info::{Storage, TensorInfo};
use crate::container::{Dtype, Scalar, StoredTensor, TensorEntry};
use crate::element::NumberType;
use crate::tensor::{Format, checked_len, stored_order, swizzled_len};

/// The tensor names and dtypes of one format's codes, scales and global scale. Names are suffixes,
/// which replace the `dense` suffix at the end of the logical tensor's name.
#[derive(Clone, Copy, Debug)]
pub(crate) struct StorageSchema {
    pub format: Format,
    pub dense: &'static str,
    pub elements: PartSchema,
    pub scales: PartSchema,
    pub global_scale: Option<(&'static str, GlobalScaleForm)>,
    pub arrangement: Arrangement,
}

/// The name suffix and dtype of one stored tensor.
#[derive(Clone, Copy, Debug)]
pub(crate) struct PartSchema {
    pub suffix: &'static str,
    pub dtype: Scalar,
}

impl PartSchema {
    pub fn new(suffix: &'static str, dtype: Scalar) -> Self {
        Self { suffix, dtype }
    }

    /// The stored tensor for the logical tensor whose name starts with `stem`.
    pub fn part(self, stem: &str, shape: &[usize]) -> TensorEntry {
        TensorEntry::new(format!("{stem}{}", self.suffix), self.dtype, shape)
    }
}

/// The shape of the elements of a tensor `[.., N, K]`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Arrangement {
    /// `[.., N, K]`, with as many codes in each stored number as it has room for, the first in
    /// the low bits.
    Rows,
    /// `[.., N, K]`, with one code in each byte.
    Bytes,
    /// `[.., N, blocks, bytes]`.
    Blocks,
    /// `[.., N, blocks, bytes]`, but for a logical tensor `[.., K, N]`.
    TransposedBlocks,
}

impl StorageSchema {
    /// The most common schema: `weight` in bytes or FP8, beside `weight_scale`.
    pub fn usual(format: Format) -> Self {
        let elements = match format.element_type() {
            NumberType::E4M3 => Scalar::F8_E4M3,
            NumberType::E5M2 => Scalar::F8_E5M2,
            _ => Scalar::U8,
        };
        let is_nvfp4 = format == Format::NVFP4;
        Self {
            format,
            dense: "weight",
            elements: PartSchema::new("weight", elements),
            scales: PartSchema::new(
                "weight_scale",
                if is_nvfp4 { Scalar::F8_E4M3 } else { Scalar::U8 },
            ),
            global_scale: is_nvfp4.then_some(("weight_scale_2", GlobalScaleForm::Multiply)),
            arrangement: Arrangement::Rows,
        }
    }

    pub fn names(&self) -> [&'static str; 3] {
        [self.dense, self.elements.suffix, self.scales.suffix]
    }

    /// Whether the parts have the schema's dtypes, or safetensors' own dtypes for the format.
    pub fn accepts(&self, elements: Dtype, scales: Dtype) -> bool {
        (elements == self.elements.dtype || self.is_typed(elements))
            && (scales == self.scales.dtype
                || scales.number_type() == Some(self.format.scale_type()))
    }

    fn is_typed(&self, elements: Dtype) -> bool {
        elements.number_type() == Some(self.format.element_type())
    }

    /// The axis that blocks run along, in a tensor of this rank.
    pub fn axis(&self, rank: usize) -> Option<usize> {
        rank.checked_sub(if self.arrangement == Arrangement::TransposedBlocks { 2 } else { 1 })
    }

    /// The bits per element, and the bits per stored number.
    fn bits(&self, elements: Dtype) -> (usize, usize) {
        let bits = self.format.element_type().bits() as usize;
        (if self.arrangement == Arrangement::Bytes { 8 } else { bits }, elements.bytes(8))
    }

    /// The shapes of the elements and the scales, for rows of `row_len` under `outer` axes.
    fn shapes(&self, outer: &[usize], row_len: usize, elements: Dtype) -> [Vec<usize>; 2] {
        let block_len = self.format.block_len();
        let (bits, stored_bits) = self.bits(elements);
        let blocks = row_len.div_ceil(block_len);
        let row = match self.arrangement {
            Arrangement::Rows | Arrangement::Bytes => &[row_len * bits / stored_bits][..],
            _ => &[blocks, block_len * bits / stored_bits],
        };
        [[outer, row].concat(), [outer, &[blocks]].concat()]
    }

    /// The parts to write for a tensor whose name ends in the dense suffix. `scalar` is the shape of
    /// its global scale.
    pub fn place(&self, name: &str, shape: &[usize], axis: usize, scalar: &[usize]) -> Placement {
        let stem = name.strip_suffix(self.dense).unwrap_or(name);
        let order = stored_order(shape.len(), axis);
        let outer: Vec<_> = order[..order.len() - 1].iter().map(|&axis| shape[axis]).collect();
        let [elements, scales] = self.shapes(&outer, shape[axis], self.elements.dtype.into());
        Placement {
            scales: Some(self.scales.part(stem, &scales)),
            global_scales: self.place_global_scale(stem, scalar),
            ..Placement::from(self.elements.part(stem, &elements))
        }
    }

    /// The stored tensor for the global scale, if the format has one, and its form.
    pub fn place_global_scale(
        &self,
        stem: &str,
        shape: &[usize],
    ) -> Option<(TensorEntry, GlobalScaleForm)> {
        let (suffix, form) = self.global_scale?;
        Some((PartSchema::new(suffix, Scalar::F32).part(stem, shape), form))
    }

    /// The tensor that the parts make up, if their shapes fit. Scales may be swizzled.
    pub fn read(
        &self,
        name: &str,
        parts: [&StoredTensor; 2],
        order: ScaleOrder,
    ) -> Option<TensorInfo> {
        let [elements, scales] = parts;
        let format = self.format;
        let dtype = elements.part.dtype;
        let (bits, stored_bits) = self.bits(elements.part.dtype);
        let row_axes =
            if matches!(self.arrangement, Arrangement::Rows | Arrangement::Bytes) { 1 } else { 2 };
        let (outer, row) =
            elements.part.shape.split_at(elements.part.shape.len().checked_sub(row_axes)?);
        let row_len = row.iter().product::<usize>().checked_mul(stored_bits)? / bits;
        let [element_shape, scale_shape] = self.shapes(outer, row_len, dtype);

        // Only a dtype whose shape counts elements, not bytes, reveals a short last block.
        let may_be_ragged =
            self.is_typed(dtype) && format.block_len() == 32 && (row_len * bits).is_multiple_of(8);
        let packing = match row_len.is_multiple_of(format.block_len()) {
            true if self.arrangement == Arrangement::Bytes => Packing::Bytes,
            true => Packing::Blocks,
            false => may_be_ragged.then_some(Packing::Unpadded)?,
        };
        let scales = match order {
            ScaleOrder::Rows => {
                (*scales.part.shape == scale_shape).then(|| Scales::Rows(scales.clone()))?
            }
            ScaleOrder::Swizzled => {
                let [matrices @ .., rows, columns] = &scale_shape[..] else { return None };
                let len = swizzled_len(*rows, *columns).checked_mul(matrices.iter().product())?;
                (scales.part.len() == len).then(|| Scales::Swizzled(scales.clone(), *rows))?
            }
        };
        let mut shape = outer.to_vec();
        let axis = self.axis(outer.len() + 1)?;
        shape.insert(axis, row_len);
        (element_shape == *elements.part.shape && checked_len(&shape).is_some()).then(|| {
            let blocks = Blocks {
                format,
                axis,
                elements: elements.clone(),
                packing,
                scales,
                global_scales: None,
            };
            let stored_name = &elements.part.name;
            let name = if **stored_name == *name { stored_name.clone() } else { name.into() };
            TensorInfo { name, shape: shape.into(), storage: Storage::Blocks(Box::new(blocks)) }
        })
    }
}

/// The order of stored scales: row-major, or swizzled into tiles for GPU kernels.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum ScaleOrder {
    Rows,
    Swizzled,
}

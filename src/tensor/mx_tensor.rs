//! [`MxTensor`], the quantized tensor: its codes and scales, and zero-copy slices and transposes.

use std::fmt;
use std::ops::Range;
use std::panic::RefUnwindSafe;
use std::sync::Arc;

use bytemuck::Zeroable;
use ndarray::Axis;

use super::{Format, Plane, checked_len};
use crate::block::{BlockLen, Len, MxBlock, MxElement, TensorFactor};
use crate::error::{Result, ensure, error};

/// A tensor in any [`Format`], with its elements and its scales in two planes.
///
/// Blocks run along the *block axis*, which is stored innermost; the other axes keep their order.
/// A *row* is one run along that axis. Blocks never straddle rows, and a row's last block is
/// padded with zeros. Clones and slices share storage, and writing to one never changes another.
///
/// ```
/// use microscale::ndarray::Array;
/// use microscale::{Format, Quantizer};
///
/// let experts = Array::from_shape_fn((4, 8, 40), |(expert, _, _)| expert as f32);
/// let tensor = Quantizer::new(Format::MXFP4).quantize(&experts)?;
/// assert_eq!((tensor.element_bytes().len(), tensor.scale_bytes().len()), (4 * 8 * 32, 4 * 8 * 2));
///
/// let third = tensor.index_outer(3)?.transposed()?;
/// assert_eq!(third.dequantize::<f32>(), Array::from_elem((40, 8), 3.0).into_dyn());
/// # Ok::<(), microscale::Error>(())
/// ```
#[derive(Clone, PartialEq)]
pub struct MxTensor {
    pub(super) format: Format,
    pub(super) shape: Vec<usize>,
    pub(super) block_axis: usize,
    pub(super) elements: Plane,
    pub(super) scales: Plane,
    /// One, or one for each index of the outermost stored axis.
    pub(super) global_scales: Vec<TensorFactor>,
}

impl MxTensor {
    /// Wraps planes whose blocks run along the last axis of `shape`. Vectors are not copied.
    ///
    /// ```
    /// use microscale::{Format, MxTensor};
    ///
    /// let tensor = MxTensor::from_planes(Format::MXFP4, &[32], [0xF2; 16], [128])?;
    /// assert_eq!(tensor.dequantize::<f32>().as_slice().unwrap()[..2], [2.0, -12.0]);
    /// # Ok::<(), microscale::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// If the shape has no axis, or the planes do not have the size that it needs.
    pub fn from_planes(
        format: Format,
        shape: &[usize],
        elements: impl Into<Vec<u8>>,
        scales: impl Into<Vec<u8>>,
    ) -> Result<Self> {
        Self::with_planes(format, shape, elements.into().into(), scales.into().into())
    }

    /// Like [`from_planes`](Self::from_planes), for bytes that stay where they are, such as parts
    /// of a file that the caller has mapped. The tensor keeps their owners alive.
    ///
    /// ```
    /// use std::ops::Range;
    /// use std::sync::Arc;
    ///
    /// use microscale::{Format, MxTensor};
    ///
    /// struct Part(Arc<[u8]>, Range<usize>);
    ///
    /// impl AsRef<[u8]> for Part {
    ///     fn as_ref(&self) -> &[u8] {
    ///         &self.0[self.1.clone()]
    ///     }
    /// }
    ///
    /// let file: Arc<[u8]> = Arc::new([127; 17]);
    /// let (elements, scales) = (Part(file.clone(), 0..16), Part(file.clone(), 16..17));
    /// let tensor = MxTensor::from_shared_planes(Format::MXFP4, &[32], elements, scales)?;
    /// assert_eq!(tensor.element_bytes().as_ptr(), file.as_ptr());
    /// # Ok::<(), microscale::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// As [`from_planes`](Self::from_planes).
    pub fn from_shared_planes(
        format: Format,
        shape: &[usize],
        elements: impl AsRef<[u8]> + Send + Sync + RefUnwindSafe + 'static,
        scales: impl AsRef<[u8]> + Send + Sync + RefUnwindSafe + 'static,
    ) -> Result<Self> {
        Self::with_planes(
            format,
            shape,
            Plane::foreign(Arc::new(elements)),
            Plane::foreign(Arc::new(scales)),
        )
    }

    pub(crate) fn with_planes(
        format: Format,
        shape: &[usize],
        elements: Plane,
        scales: Plane,
    ) -> Result<Self> {
        let block_axis = checked_axis(shape, None)?;
        ensure!(checked_len(shape).is_some(), Shape, "shape {shape:?} is too large");
        let global_scales = vec![TensorFactor::ONE];
        let tensor =
            Self { format, shape: shape.to_vec(), block_axis, elements, scales, global_scales };
        let found = (tensor.elements.len(), tensor.scales.len());
        let needed = tensor.plane_sizes();
        ensure!(
            found == needed,
            Shape,
            "{format} of shape {shape:?} takes {needed:?} element and scale bytes, not {found:?}"
        );
        Ok(tensor)
    }

    /// Copies typed blocks, row after row, which run along the last axis of `shape`.
    ///
    /// ```
    /// use microscale::element::E3M2;
    /// use microscale::{MxBlock, MxTensor};
    ///
    /// let blocks = [1.0_f32, -5.0].map(|value| MxBlock::<E3M2>::quantize(&[value; 32]));
    /// let tensor = MxTensor::from_blocks(&[2, 32], &blocks)?;
    /// assert_eq!(tensor.dequantize::<f32>()[[1, 7]], -5.0);
    /// assert_eq!(tensor.to_blocks()?, blocks);
    /// # Ok::<(), microscale::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// If the number of blocks does not fit the shape.
    pub fn from_blocks<E: MxElement, const N: usize>(
        shape: &[usize],
        blocks: &[MxBlock<E, N>],
    ) -> Result<Self>
    where
        Len<N>: BlockLen,
    {
        let elements: Vec<_> = blocks.iter().flat_map(MxBlock::element_bytes).copied().collect();
        let scales: Vec<_> = blocks.iter().map(|block| block.scale().to_bits()).collect();
        Self::from_planes(Format(MxBlock::<E, N>::FORMAT), shape, elements, scales)
    }

    /// Copies the blocks out, in stored order.
    ///
    /// # Errors
    ///
    /// If `E` and `N` are not those of the tensor's format.
    pub fn to_blocks<E: MxElement, const N: usize>(&self) -> Result<Vec<MxBlock<E, N>>>
    where
        Len<N>: BlockLen,
    {
        let format = self.format;
        let wanted = Format(MxBlock::<E, N>::FORMAT);
        ensure!(
            format == wanted,
            InvalidArgument,
            "the tensor is {format}, but the blocks are {wanted}"
        );
        let block = |(elements, &scale): (&[u8], _)| {
            let mut block = MxBlock::zeroed();
            let bytes = bytemuck::bytes_of_mut(&mut block);
            bytes[0] = scale;
            bytes[1..].copy_from_slice(elements);
            block
        };
        Ok(self.elements.chunks(format.0.element_bytes()).zip(&*self.scales).map(block).collect())
    }

    /// Sets NVFP4's global scale: one for the tensor, or one for each index of the outermost
    /// stored axis, as stacked experts have.
    ///
    /// # Errors
    ///
    /// If their number is neither, or if an MX format is given other than [`TensorFactor::ONE`].
    #[doc(alias = "with_global_scales")]
    pub fn with_factors(mut self, global_scales: impl Into<Vec<TensorFactor>>) -> Result<Self> {
        self.global_scales = global_scales.into();
        let count = self.global_scales.len();
        let fits = count == 1 || self.outer_axis().is_ok_and(|axis| self.shape[axis] == count);
        ensure!(fits, Shape, "{count} global scale factors do not fit shape {:?}", self.shape);
        self.global_scales
            .iter()
            .try_for_each(|&global_scale| self.format.check_global_scale(global_scale))?;
        if count == 0 {
            self.global_scales.push(TensorFactor::ONE);
        }
        Ok(self)
    }

    /// The format.
    pub fn format(&self) -> Format {
        self.format
    }

    /// The logical shape, without padding.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The axis that blocks run along.
    pub fn block_axis(&self) -> Axis {
        Axis(self.block_axis)
    }

    /// The packed elements, in stored order: one bit stream, least significant bit first.
    pub fn element_bytes(&self) -> &[u8] {
        &self.elements
    }

    /// One scale code per block, in stored order.
    pub fn scale_bytes(&self) -> &[u8] {
        &self.scales
    }

    /// The [global scales](Self::with_factors): at least one.
    #[doc(alias = "global_scales")]
    pub fn factors(&self) -> &[TensorFactor] {
        &self.global_scales
    }

    /// The same data with the block axis at position `to`, and the other axes in their order.
    ///
    /// # Errors
    ///
    /// If the tensor has no such axis.
    pub fn move_block_axis(&self, to: Axis) -> Result<Self> {
        let mut moved = self.clone();
        moved.block_axis = checked_axis(&self.shape, Some(to))?;
        let len = moved.shape.remove(self.block_axis);
        moved.shape.insert(moved.block_axis, len);
        Ok(moved)
    }

    /// The same data with the last two axes swapped.
    ///
    /// # Errors
    ///
    /// Unless the block axis is one of the two.
    pub fn transposed(&self) -> Result<Self> {
        let rank = self.shape.len();
        let axis = self.block_axis;
        ensure!(
            rank >= 2 && axis + 2 >= rank,
            Shape,
            "shape {:?} with blocks along axis {axis} cannot be transposed in place",
            self.shape
        );
        self.move_block_axis(Axis(2 * rank - 3 - axis))
    }

    /// A range of the outermost stored axis, the first that is not the block axis, without a copy.
    ///
    /// # Errors
    ///
    /// If there is no such axis, or the range exceeds it.
    pub fn slice_outer(&self, range: Range<usize>) -> Result<Self> {
        let axis = self.outer_axis()?;
        let len = self.shape[axis];
        let inside = range.start <= range.end && range.end <= len;
        ensure!(inside, Shape, "{range:?} is outside axis {axis} of shape {:?}", self.shape);
        let slice = |plane: &Plane| {
            let stride = plane.len().checked_div(len).unwrap_or(0);
            plane.slice(range.start * stride..range.end * stride)
        };
        let mut shape = self.shape.clone();
        shape[axis] = range.len();
        let is_per_index = self.global_scales.len() > 1 && !range.is_empty();
        let global_scales =
            self.global_scales[if is_per_index { range.clone() } else { 0..1 }].to_vec();
        let elements = slice(&self.elements);
        let scales = slice(&self.scales);
        Ok(Self { shape, elements, scales, global_scales, ..*self })
    }

    /// One index of the outermost stored axis, such as one expert or one row, without a copy.
    ///
    /// # Errors
    ///
    /// If there is no such axis or index.
    pub fn index_outer(&self, index: usize) -> Result<Self> {
        Ok(self.slice_outer(index..index.saturating_add(1))?.without_outer_axis())
    }

    /// Drops the outermost stored axis, whose length is 1.
    pub(crate) fn without_outer_axis(mut self) -> Self {
        self.shape.remove(usize::from(self.block_axis == 0));
        self.block_axis = self.block_axis.saturating_sub(1);
        self
    }

    /// The length of the block axis.
    pub(crate) fn row_len(&self) -> usize {
        self.shape[self.block_axis]
    }

    pub(super) fn rows(&self) -> usize {
        let others = self.shape.iter().enumerate().filter(|&(axis, _)| axis != self.block_axis);
        others.map(|(_, len)| len).product()
    }

    pub(super) fn plane_sizes(&self) -> (usize, usize) {
        let rows = self.rows();
        let (elements, scales) = self.format.plane_sizes(self.row_len());
        // On a 32-bit target, padding can pass what any plane has room for.
        (rows.saturating_mul(elements), rows * scales)
    }

    fn outer_axis(&self) -> Result<usize> {
        ensure!(self.shape.len() >= 2, Shape, "shape {:?} has only its block axis", self.shape);
        Ok(usize::from(self.block_axis == 0))
    }
}

/// The index of `axis`, or of the last axis.
pub(super) fn checked_axis(shape: &[usize], axis: Option<Axis>) -> Result<usize> {
    let last = shape.len().checked_sub(1);
    let last = last.ok_or_else(|| error!(Shape, "a scalar has no axis for blocks to run along"))?;
    let axis = axis.map_or(last, |axis| axis.index());
    ensure!(axis <= last, Shape, "shape {shape:?} has no axis {axis}");
    Ok(axis)
}

impl fmt::Debug for MxTensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("MxTensor")
            .field("format", &self.format)
            .field("shape", &self.shape)
            .field("block_axis", &self.block_axis)
            .finish_non_exhaustive()
    }
}

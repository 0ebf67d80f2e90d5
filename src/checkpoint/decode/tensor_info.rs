//! [`TensorInfo`]: a logical tensor's name and shape, and the stored tensors (codes, scales, global
//! scales) that make it up. Layouts build these from the file headers; `values` decodes them.

use std::path::Path;
use std::sync::Arc;

use ndarray::Axis;

use super::blocks::Blocks;
use super::lora::Merged;
use super::other_schemes::{Affine, Scaled, Tiles};
use crate::container::{Dtype, StoredTensor, TensorEntry};
use crate::error::{Locate, Result};
use crate::family::{TensorHeader, Values};
use crate::region::{Geometry, Region};
use crate::tensor::{Format, Shape};

/// What the headers say about one tensor of a [`Checkpoint`](crate::Checkpoint).
///
/// The name and shape are the ones that the tensor would have in the dense form of that checkpoint,
/// however many stored tensors hold its elements, scales and global scales.
#[derive(Clone, Debug)]
pub struct TensorInfo {
    pub(crate) name: Arc<str>,
    pub(crate) shape: Shape,
    pub(crate) storage: Storage,
}

/// How a logical tensor is stored, which decides how it is decoded.
#[derive(Clone, Debug)]
pub(crate) enum Storage {
    /// Unscaled values of any scalar dtype.
    Plain(StoredTensor),
    Blocks(Box<Blocks>),
    Tiles(Box<Tiles>),
    Affine(Box<Affine>),
    Ggml(StoredTensor),
    Scaled(Box<Scaled>),
    Foreign(Box<Foreign>),
    Merged(Box<Merged>),
}

/// A tensor in a quantization scheme that is listed but not decoded, such as GPTQ's.
#[derive(Clone, Debug)]
pub(crate) struct Foreign {
    pub scheme: String,
    pub codes: StoredTensor,
    pub others: Vec<StoredTensor>,
}

impl From<Foreign> for Storage {
    fn from(foreign: Foreign) -> Self {
        Self::Foreign(Box::new(foreign))
    }
}

impl TensorInfo {
    pub(crate) fn whole(
        stored: StoredTensor,
        storage: impl FnOnce(StoredTensor) -> Storage,
    ) -> Self {
        Self {
            name: stored.part.name.clone(),
            shape: stored.part.shape.clone(),
            storage: storage(stored),
        }
    }

    pub(crate) fn of_plain(stored: StoredTensor) -> Self {
        Self::whole(stored, Storage::Plain)
    }

    /// The tensor name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The shape. For a scheme that cannot be decoded, it is that of the stored codes.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The format, if [`Checkpoint::tensor`](crate::Checkpoint::tensor) can read this tensor.
    pub fn format(&self) -> Option<Format> {
        self.blocks().map(|blocks| blocks.format)
    }

    /// The axis that blocks run along, if it has a [format](Self::format).
    pub fn block_axis(&self) -> Option<Axis> {
        self.blocks().map(|blocks| Axis(blocks.axis))
    }

    /// The safetensors dtype, such as `BF16` or `I64`, unless the tensor is quantized.
    pub fn stored_type(&self) -> Option<String> {
        self.dtype().map(|dtype| dtype.to_string())
    }

    /// A label for display: a format, a dtype such as `bf16`, or another scheme's name.
    pub fn encoding(&self) -> String {
        match &self.storage {
            Storage::Plain(stored) | Storage::Ggml(stored) => {
                stored.part.dtype.to_string().to_lowercase()
            }
            Storage::Blocks(blocks) => blocks.format.to_string(),
            Storage::Tiles(tiles) => tiles.encoding(),
            Storage::Affine(affine) => format!("affine {}-bit g{}", affine.bits, affine.group_len),
            Storage::Scaled(scaled) => format!("{} under a scale", scaled.base.encoding()),
            Storage::Foreign(foreign) => format!("{} (not decoded)", foreign.scheme),
            Storage::Merged(merged) => format!("{} with a LoRA", merged.base.encoding()),
        }
    }

    /// The tensor's size in the files, in bytes, including its scales and global scales.
    pub fn stored_bytes(&self) -> u64 {
        self.parts().iter().map(|stored| stored.part.bytes()).sum()
    }

    pub(crate) fn parts(&self) -> Vec<&StoredTensor> {
        match &self.storage {
            Storage::Plain(stored) | Storage::Ggml(stored) => vec![stored],
            Storage::Blocks(blocks) => blocks.parts(),
            Storage::Tiles(tiles) => vec![&tiles.elements, &tiles.scales],
            Storage::Affine(affine) => vec![&affine.codes, &affine.scales, &affine.biases],
            Storage::Scaled(scaled) => [scaled.base.parts(), vec![&scaled.scales]].concat(),
            Storage::Foreign(foreign) => {
                [&foreign.codes].into_iter().chain(&foreign.others).collect()
            }
            Storage::Merged(merged) => {
                [merged.base.parts(), vec![&merged.down, &merged.up]].concat()
            }
        }
    }

    /// Turns the tensor into a [`Foreign`] one, which is listed but never decoded.
    pub(crate) fn mark_undecodable(&mut self, scheme: &str) {
        let mut others: Vec<_> = self.parts().into_iter().cloned().collect();
        let codes = others.remove(0);
        self.shape = codes.part.shape.clone();
        self.storage = Foreign { scheme: scheme.into(), codes, others }.into();
    }

    pub(crate) fn outline(&self) -> TensorHeader<'_> {
        let values = match &self.unmerged().storage {
            Storage::Blocks(blocks) => Values::Quantized { axis: blocks.axis },
            Storage::Plain(stored) if stored.part.dtype.is_fp8() => Values::Fp8,
            Storage::Plain(stored) if !stored.part.dtype.is_dense_float() => Values::Other,
            _ => Values::Floats,
        };
        TensorHeader { name: &self.name, shape: &self.shape, values }
    }

    /// The file that holds the tensor's elements.
    pub(crate) fn path(&self) -> &Path {
        &self.parts()[0].file.path
    }

    pub(crate) fn blocks(&self) -> Option<&Blocks> {
        if let Storage::Blocks(blocks) = &self.storage { Some(blocks) } else { None }
    }

    pub(crate) fn tiles(&self) -> Option<&Tiles> {
        if let Storage::Tiles(tiles) = &self.storage { Some(tiles) } else { None }
    }

    pub(crate) fn is_quantized(&self) -> bool {
        self.unmerged().plain().is_none()
    }

    pub(crate) fn is_merged(&self) -> bool {
        matches!(self.storage, Storage::Merged(_))
    }

    /// The base tensor, without any LoRA update.
    pub(crate) fn unmerged(&self) -> &Self {
        if let Storage::Merged(merged) = &self.storage { merged.base.unmerged() } else { self }
    }

    pub(crate) fn plain(&self) -> Option<&StoredTensor> {
        if let Storage::Plain(stored) = &self.storage { Some(stored) } else { None }
    }

    /// The stored tensor, if the logical tensor has only one.
    pub(crate) fn stored_alone(&self) -> Option<&StoredTensor> {
        if let [only] = self.parts()[..] { Some(only) } else { None }
    }

    /// The dtype, if it is one of ggml's own quantized types, which only GGUF can hold unchanged.
    pub(crate) fn ggml_dtype(&self) -> Option<Dtype> {
        let dtype = self.stored_alone()?.part.dtype;
        (matches!(dtype, Dtype::Ggml(_)) && self.format().is_none()).then_some(dtype)
    }

    /// The dtype, if the tensor is stored as plain values.
    pub(crate) fn dtype(&self) -> Option<Dtype> {
        self.plain().map(|StoredTensor { part: TensorEntry { dtype, .. }, .. }| *dtype)
    }

    /// The axis that stored rows run along: the block axis, or else the last.
    pub(crate) fn row_axis(&self) -> usize {
        self.unmerged().blocks().map_or(self.shape.len().saturating_sub(1), |blocks| blocks.axis)
    }

    pub(crate) fn geometry(&self) -> Geometry {
        Geometry::new(&self.shape, self.row_axis())
    }

    /// The regions to read the tensor in, with rows along `axis`. Only a plain tensor has a choice
    /// of axis.
    pub(crate) fn regions(&self, axis: usize) -> impl Iterator<Item = Region> + Send + use<> {
        Geometry::new(&self.shape, axis).regions(self.global_scale_count())
    }

    pub(crate) fn global_scale_count(&self) -> usize {
        self.unmerged().blocks().map_or(1, Blocks::global_scale_count)
    }

    /// Names this tensor and its file in an error.
    pub(crate) fn locate_error<T>(&self, result: Result<T>) -> Result<T> {
        result.or_else(|error| Err(error).in_tensor(&self.name).in_file(self.path()))
    }
}

/// Finds a name among tensors that are sorted by name.
pub(crate) fn position(tensors: &[TensorInfo], name: &str) -> Option<usize> {
    tensors.binary_search_by(|info| info.name().cmp(name)).ok()
}

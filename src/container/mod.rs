//! The file formats (safetensors, GGUF, PyTorch pickles) at the byte level: headers, and positioned
//! reads and writes. `checkpoint` builds on this, and gives the tensors their meaning.

mod dtype;
mod file;
pub(crate) mod gguf;
mod handles;
pub(crate) mod pickle;
pub(crate) mod safetensors;
mod stamp;

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

pub(crate) use ::safetensors::Dtype as Scalar;
pub(crate) use dtype::{Dtype, GgmlType};
pub(crate) use file::{InputFile, Mapper, Opener, write_at, zeroed};
pub(crate) use handles::{Handle, HandleCache};
pub(crate) use stamp::Stamp;

use crate::error::{Result, ensure, error};
use crate::tensor::{Plane, Shape, checked_len};

/// The largest header, in bytes. It is the limit of safetensors itself.
pub(crate) const MAX_HEADER: u64 = 100_000_000;
/// The most tensors in one checkpoint.
pub(crate) const MAX_TENSORS: usize = 2_000_000;
/// The most axes of one tensor.
pub(crate) const MAX_RANK: usize = 16;

/// The string metadata of a header (`__metadata__` in safetensors), sorted by key.
pub(crate) type Metadata = BTreeMap<String, String>;

/// A stored tensor's header entry: name, dtype and shape. A quantized tensor may have several.
#[derive(Clone, Debug)]
pub(crate) struct TensorEntry {
    pub name: Arc<str>,
    pub dtype: Dtype,
    pub shape: Shape,
}

impl TensorEntry {
    pub fn new(
        name: impl Into<Arc<str>>,
        dtype: impl Into<Dtype>,
        shape: impl AsRef<[usize]>,
    ) -> Self {
        Self { name: name.into(), dtype: dtype.into(), shape: shape.as_ref().into() }
    }

    pub fn len(&self) -> usize {
        self.shape.iter().product()
    }

    pub fn bytes(&self) -> u64 {
        self.dtype.bytes(self.len()) as u64
    }

    /// Checks that sizes can be computed without overflow, and are whole bytes.
    pub fn check(&self) -> Result<()> {
        let Self { dtype, shape, .. } = self;
        let rank = shape.len();
        ensure!(rank <= MAX_RANK, InvalidFile, "has {rank} axes; the limit is {MAX_RANK}");
        let len = checked_len(shape)
            .ok_or_else(|| error!(InvalidFile, "shape {shape:?} is too large"))?;
        let run = match dtype {
            Dtype::Scalar(_) => len,
            Dtype::Ggml(_) => shape.last().copied().unwrap_or(1),
        };
        let whole = run.is_multiple_of(dtype.unit_len());
        ensure!(
            whole,
            InvalidFile,
            "shape {shape:?} does not fill whole bytes or blocks of {dtype}"
        );
        Ok(())
    }
}

/// A stored tensor: its header entry, its file, and the offset of its data.
#[derive(Clone, Debug)]
pub(crate) struct StoredTensor {
    pub part: TensorEntry,
    pub file: Arc<InputFile>,
    pub offset: u64,
}

impl StoredTensor {
    /// Fills `buffer` from byte `start` of the tensor.
    pub fn read_into(&self, start: usize, buffer: &mut [u8]) -> Result<()> {
        self.file.read_at(self.offset + start as u64, buffer)
    }

    /// The tensor's bytes, if the file is mapped.
    pub fn mapped(&self) -> Option<&[u8]> {
        Some(&self.file.mapped()?[self.offset as usize..][..self.part.bytes() as usize])
    }

    /// A range of the tensor's bytes: borrowed if the file is mapped, else read.
    pub fn read(&self, bytes: Range<usize>) -> Result<Plane> {
        self.file.plane(self.offset + bytes.start as u64, bytes.len())
    }
}

/// The tensors and metadata that one file's header lists.
pub(crate) struct Contents {
    pub tensors: Vec<StoredTensor>,
    pub metadata: Metadata,
}

/// A file to be written: its header, and where each tensor's bytes go.
pub(crate) struct FilePlan {
    pub header: Vec<u8>,
    pub offsets: Vec<u64>,
    pub len: u64,
}

//! The tensors of a pickle, as if they lay one after another in a file.
//!
//! They may be strided or compressed, so each is unpacked whole, and kept while it is being read.

use std::fmt;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;

use pytorch_reader::{DType, PytorchError, PytorchReader, Tensor};

use super::refusal;
use crate::container::{
    Contents, Handle, Handles, InputFile, Metadata, Opener, Part, Scalar, Stored,
};
use crate::error::{Error, Locate, Result, ensure, error};

/// The keys under which training runs keep a model's state dict.
const WRAPPERS: [&str; 4] = ["state_dict.", "model_state_dict.", "model.", "module."];
/// Parts of the keys of what they keep beside it.
const TRAINING_STATE: [&str; 5] = ["optim", "sched", "rng", "scaler", "callback"];

/// Enough for the tensors that are joined into one, such as q, k and v.
pub(in crate::container) type Recent = Handles<Vec<u8>, 4>;

pub(in crate::container) struct Tensors {
    entries: Vec<Entry>,
    recent: Arc<Recent>,
}

struct Entry {
    offset: u64,
    /// It only reads a file, so no panic can leave it half changed.
    tensor: AssertUnwindSafe<Tensor>,
    unpacked: Handle<Vec<u8>>,
}

pub(crate) fn read(file: &InputFile, opener: &Opener<'_>) -> Result<Contents> {
    let reader = state_dict(file).map_err(explain)?;
    let mut tensors: Vec<_> = reader.into_tensors().into_iter().collect();
    tensors.sort_unstable_by(|a, b| a.0.cmp(&b.0));
    ensure!(!tensors.is_empty(), InvalidFile, "is a pickle that holds no tensors");

    let mut places = Vec::new();
    let mut entries = Vec::new();
    let mut offset = 0;
    for (name, tensor) in tensors {
        let part = Part::new(name, scalar(tensor.dtype()), tensor.shape());
        part.check().in_tensor(&part.name)?;
        let end = offset + part.bytes();
        entries.push(Entry {
            offset,
            tensor: AssertUnwindSafe(tensor),
            unpacked: Handle::default(),
        });
        places.push((part, offset));
        offset = end;
    }
    let file = opener.unpickled(&file.path, Tensors { entries, recent: opener.recent.clone() })?;
    let stored = |(part, offset)| Stored { part, file: file.clone(), offset };
    Ok(Contents { tensors: places.into_iter().map(stored).collect(), metadata: Metadata::new() })
}

/// The model's own tensors, if all others are a training run's.
fn state_dict(file: &InputFile) -> Result<PytorchReader, PytorchError> {
    let whole = PytorchReader::new(&file.path)?;
    let is_training_state = |name: &str| {
        let top = name.split('.').next().unwrap_or(name);
        TRAINING_STATE.iter().any(|word| top.contains(word))
    };
    let wraps_all = |wrapper: &&str| {
        whole.tensors().keys().all(|name| name.starts_with(wrapper) || is_training_state(name))
    };
    // It is no key of the pickle where the names themselves start so.
    let unwrap =
        |key: &str| PytorchReader::with_top_level_key(&file.path, key.trim_end_matches('.')).ok();
    let unwrapped = WRAPPERS.into_iter().filter(wraps_all).find_map(unwrap);
    Ok(unwrapped.unwrap_or(whole))
}

fn explain(cause: PytorchError) -> Error {
    match cause {
        PytorchError::Pickle(cause) => refusal(format_args!("is no plain state dict ({cause})")),
        // The reader has no kind of error for what `torch.save(model)` writes.
        PytorchError::InvalidFormat(cause) if cause.starts_with("Expected a dictionary") => {
            error!(Unsupported, "is no state dict ({cause}); save the model's `state_dict()`")
        }
        cause => error!(InvalidFile, "is a damaged PyTorch file ({cause}); download it again"),
    }
}

fn scalar(dtype: DType) -> Scalar {
    match dtype {
        DType::F64 => Scalar::F64,
        DType::F32 => Scalar::F32,
        DType::F16 => Scalar::F16,
        DType::BF16 => Scalar::BF16,
        DType::I64 => Scalar::I64,
        DType::I32 => Scalar::I32,
        DType::I16 => Scalar::I16,
        DType::I8 => Scalar::I8,
        DType::U64 => Scalar::U64,
        DType::U32 => Scalar::U32,
        DType::U16 => Scalar::U16,
        DType::U8 => Scalar::U8,
        DType::Bool => Scalar::BOOL,
    }
}

impl Tensors {
    /// The bytes must be those of one tensor.
    pub fn read_at(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        if buffer.is_empty() {
            return Ok(());
        }
        let entry = &self.entries[self.entries.partition_point(|own| own.offset <= offset) - 1];
        let damaged = |cause| error!(InvalidFile, "cannot be unpacked: {cause}");
        let bytes = self.recent.get(&entry.unpacked, || entry.tensor.read().map_err(damaged))?;
        buffer.copy_from_slice(&bytes[(offset - entry.offset) as usize..][..buffer.len()]);
        Ok(())
    }
}

impl fmt::Debug for Tensors {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Tensors").finish_non_exhaustive()
    }
}

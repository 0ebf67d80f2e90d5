//! The model tensors of a PyTorch pickle, presented as if they lay end to end in a file, so that
//! they are read like safetensors. Optimizer and other training state is left out.
//!
//! They may be strided or compressed, so each is unpacked whole, and kept while it is being read.

use std::collections::BTreeMap;
use std::fmt;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;

use pytorch_reader::{DType, PytorchError, PytorchReader, Tensor};

use super::refusal;
use crate::container::{
    Contents, Handle, HandleCache, InputFile, Metadata, Opener, Scalar, StoredTensor, TensorEntry,
};
use crate::error::{Error, Locate, Result, ensure, error};

/// The keys under which training runs keep a model's state dict.
const WRAPPERS: [&str; 4] = ["state_dict", "model_state_dict", "model", "module"];
/// Words in the keys of the training state that is saved beside the model.
const TRAINING_STATE: [&str; 7] =
    ["optimizer", "optimizers", "optim", "rng", "callbacks", "losses", "history"];
/// Words in the keys of scalar training state. Under such a word, anything larger may be a model.
#[rustfmt::skip]
const COUNTERS: [&str; 10] =
    ["loss", "step", "epoch", "iteration", "best", "acc", "accuracy", "metrics", "scheduler", "scaler"];

/// The cache of unpacked tensors: enough for those that are fused into one, such as q, k and v.
pub(in crate::container) type Recent = HandleCache<Vec<u8>, 4>;

pub(in crate::container) struct Tensors {
    entries: Vec<Entry>,
    recent: Arc<Recent>,
}

struct Entry {
    offset: u64,
    /// The lazy tensor. It only reads a file, so no panic can leave it half changed.
    tensor: AssertUnwindSafe<Tensor>,
    unpacked: Handle<Vec<u8>>,
}

pub(crate) fn read(file: &InputFile, opener: &Opener<'_>) -> Result<Contents> {
    let tensors = model_tensors(file).map_err(explain)?;
    ensure!(!tensors.is_empty(), InvalidFile, "is a pickle that holds no tensors");

    let mut places = Vec::new();
    let mut entries = Vec::new();
    let mut offset = 0;
    for (name, tensor) in tensors {
        let part = TensorEntry::new(name, scalar(tensor.dtype()), tensor.shape());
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
    let stored = |(part, offset)| StoredTensor { part, file: file.clone(), offset };
    Ok(Contents { tensors: places.into_iter().map(stored).collect(), metadata: Metadata::new() })
}

/// All tensors but training state. If a lone model is under a key such as `state_dict`, that prefix
/// is dropped from its tensor names.
fn model_tensors(file: &InputFile) -> Result<BTreeMap<String, Tensor>, PytorchError> {
    let mut entries = BTreeMap::<_, Vec<_>>::new();
    for (name, tensor) in PytorchReader::new(&file.path)?.into_tensors() {
        let key = name.split('.').next().unwrap_or_default().to_owned();
        entries.entry(key).or_default().push((name, tensor));
    }
    let (state, mut kept): (Vec<_>, Vec<_>) =
        entries.into_iter().partition(|(key, tensors)| is_training_state(key, tensors));
    // In a flat state dict these keys are only name prefixes, so they do not mark training state.
    let nested =
        kept.first().and_then(|(key, _)| PytorchReader::with_top_level_key(&file.path, key).ok());
    match (nested, &kept[..]) {
        (Some(model), [(key, _)]) if WRAPPERS.contains(&&**key) => {
            return Ok(model.into_tensors().into_iter().collect());
        }
        (None, _) => kept.extend(state.into_iter().filter(|(_, tensors)| !is_optimizer(tensors))),
        _ => {}
    }
    Ok(kept.into_iter().flat_map(|(_, tensors)| tensors).collect())
}

fn is_training_state(key: &str, tensors: &[(String, Tensor)]) -> bool {
    let has_any = |words: &[&str]| key.split('_').any(|word| words.contains(&word));
    let are_numbers = tensors.iter().all(|(_, tensor)| tensor.shape().iter().all(|&len| len == 1));
    is_optimizer(tensors) || has_any(&TRAINING_STATE) || are_numbers && has_any(&COUNTERS)
}

fn is_optimizer(tensors: &[(String, Tensor)]) -> bool {
    let moments = [".exp_avg", ".momentum_buffer", ".square_avg"];
    tensors
        .iter()
        .any(|(name, _)| name.contains(".state.") && moments.iter().any(|end| name.ends_with(end)))
}

fn explain(cause: PytorchError) -> Error {
    match cause {
        PytorchError::Pickle(cause) => refusal(format_args!("is not a plain state dict ({cause})")),
        // The reader has no kind of error for what `torch.save(model)` writes.
        PytorchError::InvalidFormat(cause) if cause.starts_with("Expected a dictionary") => {
            error!(Unsupported, "is not a state dict ({cause}); save the model's `state_dict()`")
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
    /// Fills `buffer` from `offset`. The range must lie within one tensor.
    pub fn read_at(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        if buffer.is_empty() {
            return Ok(());
        }
        let entry = &self.entries[self.entries.partition_point(|entry| entry.offset <= offset) - 1];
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

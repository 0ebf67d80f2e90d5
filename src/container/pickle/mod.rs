//! Reading PyTorch pickles (`pytorch_model.bin`, `.pt`): the state dicts that `torch.save` writes.
//! No code in a pickle is ever run.

#[cfg(feature = "pickle")]
mod tensors;

#[cfg(feature = "pickle")]
pub(crate) use tensors::read;
#[cfg(feature = "pickle")]
pub(super) use tensors::{Recent, Tensors};

use super::InputFile;
use crate::error::{Error, Result, error};

pub(crate) const EXTENSIONS: [&str; 4] = ["bin", "pt", "pth", "ckpt"];

/// Whether a file starts as a zip archive or a pickle does, and not as a safetensors header.
pub(crate) fn is_pickle(file: &InputFile) -> Result<bool> {
    let mut start = vec![0; file.len.min(9) as usize];
    file.read_at(0, &mut start)?;
    Ok(matches!(start[..], [b'P', b'K', 3, 4, ..] | [0x80, 2..=5, ..])
        && start.get(8) != Some(&b'{'))
}

#[cfg(not(feature = "pickle"))]
pub(crate) fn read(_: &InputFile, _: &super::Opener<'_>) -> Result<super::Contents> {
    Err(refusal("is a PyTorch pickle, which needs the feature `pickle`"))
}

fn refusal(cause: impl std::fmt::Display) -> Error {
    error!(
        Unsupported,
        "{cause}; to convert it to safetensors, run: \
         python -c \"import sys, torch, safetensors.torch as st; \
         st.save_file({{name: tensor.contiguous().clone() for name, tensor in \
         torch.load(sys.argv[1], map_location='cpu', weights_only=True).items()}}, \
         'model.safetensors')\" FILE"
    )
}

//! Reading tensors, whatever layout named their parts.

pub(super) mod blocks;
pub(super) mod checkpoint;
pub(super) mod decode;
mod opening;
pub(super) mod other_schemes;
pub(super) mod pipeline;
pub(super) mod scalars;
pub(super) mod tensor_info;
mod tied;
pub(super) mod transformers;
mod view;

//! Reading tensors, whatever layout named their parts.

pub(super) mod blocks;
pub(super) mod checkpoint;
pub(super) mod companions;
pub(super) mod decode;
pub(super) mod pipeline;
pub(super) mod plain;
pub(super) mod tensor_info;
mod tied;
pub(super) mod transformers;
mod view;

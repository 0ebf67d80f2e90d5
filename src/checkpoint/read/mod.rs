//! Opening a checkpoint, and reading its tensors as they are stored or under transformers' names.

pub(crate) mod adapters;
pub(crate) mod checkpoint;
mod gguf;
mod model;
mod opening;
pub(crate) mod pipeline;
mod tied;
pub(crate) mod transformers;
pub(crate) mod view;

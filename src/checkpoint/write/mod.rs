//! Writing a checkpoint as safetensors shards or GGUF: plan the files (`output`), fill them from
//! any thread (`writer`), and commit them atomically (`transaction`). `convert` and `save` use it.

mod admission;
mod bands;
mod destination;
mod files;
mod index;
mod journal;
pub(crate) mod manifest;
pub(crate) mod output;
#[cfg(unix)]
mod permissions;
mod refusals;
mod replacement;
pub(crate) mod save;
mod shards;
pub(crate) mod side_file;
pub(crate) mod slots;
mod staging;
pub(crate) mod target;
pub(crate) mod transaction;
pub(crate) mod writer;

//! Checkpoints: folders, shards, configs, and the layouts that say what stored tensors mean.

pub(crate) mod architecture;
mod blocks;
mod companions;
mod config;
mod decode;
mod folder;
mod ggml;
mod json;
mod layout;
mod output;
mod plain;
mod reader;
mod roles;
mod save;
mod side_files;
mod staging;
mod target;
mod tensor_info;
mod window;
mod writer;

pub(crate) use blocks::FactorRole;
#[cfg(feature = "model")]
pub(crate) use config::CONFIG_FILE;
pub(crate) use config::Config;
#[cfg(feature = "hub")]
pub(crate) use folder::{INDEX_FILE, read_index};
pub(crate) use folder::{file_name, has_extension};
#[cfg(feature = "model")]
pub(crate) use json::read_text;
pub use layout::{Activations, Layout};
pub(crate) use layout::{Content, Item, Model, Writable};
pub(crate) use output::{Origin, Output};
pub(crate) use plain::{convert, first_non_finite, with_float};
pub use reader::Checkpoint;
pub(crate) use roles::{Role, experts_of, fused_name, roles};
pub use save::{TensorRef, save};
#[cfg(feature = "hub")]
pub(crate) use side_files::is_second_copy;
pub use target::{IfExists, Target};
pub use tensor_info::TensorInfo;
#[cfg(feature = "model")]
pub(crate) use window::cut;
pub(crate) use window::{Geometry, Window};
pub(crate) use writer::Writer;

pub(crate) const TOKENIZER_FILE: &str = "tokenizer.json";
/// The largest tokenizer, in bytes.
pub(crate) const MAX_TOKENIZER: u64 = 200 << 20;

//! Checkpoints: folders, shards, configs, and the layouts that say what stored tensors mean.

mod adapter;
mod card;
mod discover;
mod layout;
mod local_paths;
mod paths;
mod provenance;
mod read;
mod write;

#[cfg(feature = "hub")]
pub(crate) use adapter::ADAPTER_CONFIG_FILE;
#[cfg(feature = "hub")]
pub(crate) use discover::file_kinds::is_second_copy;
pub(crate) use discover::json::{MAX_CONFIG, read_json};
#[cfg(feature = "model")]
pub(crate) use discover::{
    added_tokens::AddedToken,
    chat_templates::{
        DEFAULT_TEMPLATE, TEMPLATE_FILE, TEMPLATE_KEY, stated_templates, templates_in,
    },
    json::{bare_numbers, decode_text, read_bytes, read_config, read_text},
};
#[cfg(feature = "hub")]
pub(crate) use discover::{
    edition::Edition,
    index::{read_index, stays_inside},
    pipeline::{PIPELINE_FILE, may_be_single_file_copy},
    stem::Stem,
};
pub(crate) use layout::gguf::architecture as gguf_architecture;
pub use layout::{Activations, Layout};
pub(crate) use layout::{
    CacheScheme, CarriedScales, Claims, Container, Content, InputSummary, Item, Model, Naming,
    Writable, cache_places, read_scale,
};
#[cfg(feature = "model")]
pub(crate) use layout::{
    TextFile,
    inputs::{Declaration, Fp8Scale, Fp8Scope, Scheme},
};
pub(crate) use paths::has_extension;
pub(crate) use read::blocks::{Blocks, FactorRole};
pub use read::checkpoint::Checkpoint;
pub(crate) use read::scalars::{cast_floats, first_non_finite, read_plain, with_float};
pub use read::tensor_info::TensorInfo;
pub use read::transformers::TransformersModel;
pub(crate) use write::manifest::Manifest;
pub(crate) use write::output::{Origin, Output};
pub use write::save::{TensorRef, save};
pub(crate) use write::slots::Slots;
pub use write::target::{IfExists, Target};
pub(crate) use write::transaction::Transaction;
pub(crate) use write::writer::Writer;

const GENERATION_FILE: &str = "generation_config.json";
pub(crate) const TOKENIZER_FILE: &str = "tokenizer.json";
pub(crate) const TOKENIZER_SETTINGS_FILE: &str = "tokenizer_config.json";
/// The largest tokenizer, in bytes.
pub(crate) const MAX_TOKENIZER: u64 = 200 << 20;

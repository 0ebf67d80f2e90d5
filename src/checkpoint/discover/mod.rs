//! File discovery: which files of a model folder are the weights (safetensors shards, GGUF, PyTorch
//! pickles), the index, the configs and the tokenizer. Reading, writing and `hub` all use it.

pub(crate) mod file_kinds;
pub(crate) mod folder;
pub(crate) mod index;
pub(crate) mod json;
pub(crate) mod names;
pub(crate) mod paths;
pub(crate) mod pipeline;
pub(crate) mod sentence_model;
pub(crate) mod stamps;

//! Decoding a logical tensor from its stored parts, whatever layout named them.

pub(crate) mod blocks;
pub(crate) mod ggml_blocks;
pub(crate) mod lora;
pub(crate) mod other_schemes;
pub(crate) mod scalars;
pub(crate) mod tensor_info;
pub(crate) mod values;

//! Decoding a logical tensor's values from its stored codes and scales. `layout` groups those
//! parts, and `read` calls this module, which knows nothing of any vendor's tensor names.

pub(crate) mod blocks;
pub(crate) mod ggml_blocks;
pub(crate) mod lora;
pub(crate) mod other_schemes;
pub(crate) mod scalars;
pub(crate) mod tensor_info;
pub(crate) mod values;

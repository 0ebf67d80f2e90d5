//! Model families: architectures, config keys, tensor names and roles, and what each inference
//! engine expects of them. Independent of number formats and file formats.
//!
//! A family is an entry in [`catalog`]. The other modules define the fields of an entry, and the
//! rules that hold for any model.

mod architecture;
mod catalog;
mod config;
pub(crate) mod decoder;
mod description;
pub(crate) mod diffusion;
mod experts;
pub(crate) mod ggml;
mod importance;

pub(crate) mod forward_config;
pub(crate) mod mlx;
pub(crate) mod modules;
mod names;
pub(crate) mod openai;
mod reason;
mod roles;
mod rope;
mod view;

pub(crate) use architecture::{Architecture, ambiguous_key, is_causal};
pub(crate) use config::{CONFIG_FILE, Config, is_model_id, is_off, pair_of_sizes};
pub(crate) use description::{Family, SplitExperts, rename_back};
pub(crate) use experts::{ExpertBlock, ExpertForm, reform};
pub(crate) use importance::{Weight, importances};
pub(crate) use names::{
    attention_of, for_all_experts, is_bias, is_in_mlp, is_latent, is_low_rank, is_row_parallel,
    kind_of, layer_of, module_of, short_name,
};
pub use reason::KeepCode;
pub(crate) use reason::Reason;
pub(crate) use roles::{
    Role, TensorHeader, Values, experts_of, fused_name, is_mtp_layer, is_surely_embedding, roles,
    roles_in_pipeline, tower_of,
};
pub(crate) use view::{Function, Run, Shuffle, Source, View};

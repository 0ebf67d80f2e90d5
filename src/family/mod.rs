//! All that is known about models. It knows nothing of MX or of files.

pub(crate) mod architecture;
mod config;
mod roles;
mod view;

pub(crate) use config::{CONFIG_FILE, Config, pair_of_sizes};
pub(crate) use roles::{
    Outline, Role, Values, experts_of, fused_name, is_surely_embedding, roles, tower_of,
};
pub(crate) use view::{Source, View};

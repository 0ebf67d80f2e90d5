//! Finding which files of a folder hold the weights and the config.

pub(crate) mod file_kinds;
pub(crate) mod folder;
pub(crate) mod index;
pub(crate) mod json;
pub(crate) mod names;
pub(crate) mod paths;
pub(crate) mod pipeline;
pub(crate) mod sentence_model;
pub(crate) mod watch;

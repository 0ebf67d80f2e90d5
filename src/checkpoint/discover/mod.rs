//! Finding what a checkpoint is made of: its shards, its config and its side files.

pub(super) mod added_tokens;
pub(super) mod chat_templates;
pub(super) mod edition;
pub(super) mod file_kinds;
pub(super) mod folder;
pub(super) mod index;
pub(super) mod json;
pub(super) mod pipeline;
mod references;
pub(super) mod sentence_model;
pub(super) mod side_files;
pub(super) mod stem;
pub(super) mod watch;

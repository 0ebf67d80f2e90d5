//! Sharding an output, filling its files from any thread, and committing it atomically.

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

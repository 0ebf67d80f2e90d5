//! Laying an output out, filling it, and making it appear.

mod admission;
mod bands;
mod destination;
mod files;
mod index;
mod journal;
pub(super) mod manifest;
pub(super) mod output;
#[cfg(unix)]
mod privacy;
mod refusals;
mod replacement;
pub(super) mod save;
mod shards;
pub(super) mod slots;
mod staging;
pub(super) mod target;
pub(super) mod transaction;
pub(super) mod writer;

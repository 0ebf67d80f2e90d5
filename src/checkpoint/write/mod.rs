//! Laying an output out, filling it, and making it appear.

mod destination;
pub(super) mod output;
#[cfg(unix)]
mod privacy;
mod replacement;
pub(super) mod save;
pub(super) mod slots;
mod staging;
pub(super) mod target;
pub(super) mod writer;

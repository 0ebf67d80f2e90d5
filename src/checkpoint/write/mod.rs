//! Laying an output out, filling it, and making it appear.

pub(super) mod output;
pub(super) mod save;
pub(super) mod slots;
pub(super) mod staging;
pub(super) mod target;
pub(super) mod writer;

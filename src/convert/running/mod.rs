//! Carrying a plan out: parts, of tasks, of steps that each take one region.

#[cfg(feature = "model")]
pub(super) mod calibrated;
pub(super) mod identity;
pub(super) mod part;
pub(super) mod pending;
pub(super) mod shared;
pub(super) mod step;
pub(super) mod stream;
#[cfg(feature = "model")]
pub(super) mod substitutes;
pub(super) mod tally;

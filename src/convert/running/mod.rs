//! Runs a plan. A plan is cut into parts, a part has tasks (one per output tensor), and a task has
//! steps (one per region).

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

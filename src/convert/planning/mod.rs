//! From a source and what is asked of it to a [`Plan`](super::Plan), by headers alone.

pub(super) mod cautions;
pub(super) mod draft;
pub(super) mod encoding;
pub(super) mod given;
pub(super) mod quantize;
pub(super) mod relayout;
pub(super) mod scales;
pub(super) mod selection;

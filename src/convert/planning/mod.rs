//! From a source and what is asked of it to a [`Plan`](super::Plan), by headers alone.

pub(super) mod activation_scales;
pub(super) mod draft;
pub(super) mod encoding;
pub(super) mod prequantized;
pub(super) mod quantize;
pub(super) mod relayout;
pub(super) mod selection;
pub(super) mod warnings;

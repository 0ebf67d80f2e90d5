//! Builds a [`Plan`](super::Plan) from headers alone: `selection` chooses each tensor's format,
//! `encoding` its storage, and `draft` lays out the output.

pub(super) mod activation_scales;
pub(super) mod draft;
pub(super) mod encoding;
mod mmproj;
pub(super) mod prequantized;
pub(super) mod quantize;
pub(super) mod relayout;
pub(super) mod selection;
pub(super) mod warnings;

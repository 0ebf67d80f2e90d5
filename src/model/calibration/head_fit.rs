//! Calibrating the output head, once the streams have passed every layer.
//!
//! No scale is moved into the last norm, whose output other programs read too.

use super::fitting::Fitting;
use super::readers::{Readers, Readings};
use super::solver::HEADROOM;
use super::streams::Streams;
use crate::error::Result;
use crate::model::network::in_parts;

pub(super) fn fit_head(fitting: &mut Fitting<'_, '_>, streams: &Streams) -> Result<()> {
    let network = fitting.network;
    let mut heads = network.weights.heads();
    heads.retain(|head| fitting.quantizer(head).is_some());
    let Some(first) = heads.first() else { return Ok(()) };

    let norm = network.norm(network.weights.final_norm())?;
    let quantized = norm.applied(&streams.quantized);
    // A head that is also the embedding must stay near it, and cannot make up for the layers.
    let is_tied = network.weights.architecture.is_tied;
    let original = norm.applied(if is_tied { &streams.quantized } else { &streams.original });
    let inputs = Readings {
        original: &original,
        reciprocals: &vec![1.0; original.rows()],
        quantized: &quantized,
        weights: &vec![1.0; original.columns()],
        amax: quantized.amax(),
    };
    let mut weight_amax = 0.0_f32;
    for part in in_parts(first) {
        weight_amax = weight_amax.max(network.weights.read(&part.weight)?.amax());
    }
    let mut readers = Readers::new(fitting, first, &inputs, weight_amax * HEADROOM)?;
    for part in heads.iter().flat_map(in_parts) {
        readers.fit(fitting, &mut network.linear(&part)?)?;
    }
    Ok(())
}

//! The largest finite magnitude (amax) of dense values, from which NVFP4's global scale is chosen.

use ndarray::{ArrayView1, ArrayViewD, Axis};
use rayon::prelude::*;

use crate::element::Float;
use crate::kernel::Backend;

/// The largest magnitude that is finite as an `f32`.
pub(super) fn finite_amax<T: Float>(values: &[T]) -> f32 {
    match Backend::current().amax(T::erase(values)) as f32 {
        amax if amax.is_finite() => amax,
        _ => finite_amax_of(values),
    }
}

fn finite_amax_of<'a, T: Float>(values: impl IntoIterator<Item = &'a T>) -> f32 {
    let magnitudes = values.into_iter().map(|value| value.widen().abs() as f32);
    magnitudes.filter(|magnitude| magnitude.is_finite()).fold(0.0, f32::max)
}

pub(super) fn view_amax<T: Float>(values: ArrayViewD<'_, T>) -> f32 {
    const CHUNK: usize = 1 << 18;
    let lane_amax =
        |lane: ArrayView1<'_, T>| lane.as_slice().map_or_else(|| finite_amax_of(lane), finite_amax);
    let densest = values.axes().filter(|axis| axis.len > 1).min_by_key(|axis| axis.stride.abs());
    let densest = densest.map_or(Axis(0), |description| description.axis);
    match values.as_slice_memory_order() {
        Some(all) if all.len() <= CHUNK => finite_amax(all),
        Some(all) => all.par_chunks(CHUNK).map(finite_amax).reduce(|| 0.0, f32::max),
        None => values.lanes(densest).into_iter().map(lane_amax).fold(0.0, f32::max),
    }
}

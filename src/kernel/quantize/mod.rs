//! The SIMD quantize kernel: dense values to MX or NVFP4 blocks, a tile (512 values) at a time.

mod columns;
mod directed;
mod halves;
mod mx;
mod nvfp4;
mod nvfp4_search;
mod stochastic;
mod ties;
mod tile;

use fearless_simd::prelude::*;
use fearless_simd::{Level, dispatch, u8x64};

pub(super) use self::columns::{ColumnEncoder, has_column_kernel};
use self::directed::Directed;
use self::mx::Mx;
use self::nvfp4::Nvfp4;
use self::stochastic::Stochastic;
use self::tile::{Tile, ordinary_maxima};
use super::fold::PerBlock;
use super::intrinsics::prefetch;
use super::lanes::Lanes;
use super::pack::{Codes, pack};
use super::{Backend, LANES, TILE, TILE_BLOCKS, VECTORS, dispatch_modern, with_lanes};
use crate::block::Encoder;
use crate::element::{FloatSlice, Rounding};

impl Backend {
    /// [`Encoder::quantize`], fast.
    pub fn quantize(
        self,
        encoder: &Encoder,
        values: FloatSlice<'_>,
        position: u64,
        elements: &mut [u8],
        scales: &mut [u8],
    ) {
        with_lanes!(
            self.level.filter(|_| nvfp4::ORDINARY_GLOBAL_SCALES.contains(&encoder.global_scale)),
            FloatSlice(values),
            level => quantize_run(level, encoder, Stretch { values, position, elements, scales }),
            encoder.quantize(values, position, elements, scales)
        );
    }
}

/// Values, the position of the first, and the planes that they go to.
struct Stretch<'a, T> {
    values: &'a [T],
    position: u64,
    elements: &'a mut [u8],
    scales: &'a mut [u8],
}

/// The two steps from a tile to its blocks.
trait TileSteps<S: Simd> {
    /// The scale codes, from the bits of each block's largest magnitude.
    fn scales<T: Lanes>(&self, tile: &Tile<T>, maxima: PerBlock<S>) -> PerBlock<S>;

    /// Returns `false` to leave the tile to the scalar code.
    fn encode<T: Lanes>(
        &self,
        tile: &Tile<T>,
        scales: PerBlock<S>,
        position: u64,
        codes: &mut Codes<S>,
    ) -> bool;
}

fn quantize_run<T: Lanes>(level: Level, encoder: &Encoder, run: Stretch<'_, T>) {
    let quantize_tiles = match (encoder.rounding, encoder.format.is_mx()) {
        (Rounding::TiesToEven, true) => mx_tiles,
        (Rounding::TiesToEven, false) => nvfp4_tiles,
        (Rounding::Stochastic { .. }, _) => stochastic_tiles,
        _ => directed_tiles,
    };
    let (values, rest) = run.values.split_at(run.values.len() / TILE * TILE);
    let blocks = values.len() / encoder.format.len;
    let (elements, rest_elements) =
        run.elements.split_at_mut(blocks * encoder.format.element_bytes());
    let (scales, rest_scales) = run.scales.split_at_mut(blocks);
    if !values.is_empty() {
        quantize_tiles(
            level,
            encoder,
            Stretch { values, position: run.position, elements, scales },
        );
    }
    if !rest.is_empty() {
        let mut padded = [T::default(); TILE];
        padded[..rest.len()].copy_from_slice(rest);
        let position = run.position.wrapping_add(values.len() as u64);
        let (elements, scales) = (&mut [0; TILE], &mut [0; TILE_BLOCKS]);
        quantize_tiles(level, encoder, Stretch { values: &padded, position, elements, scales });
        rest_elements.copy_from_slice(&elements[..rest_elements.len()]);
        rest_scales.copy_from_slice(&scales[..rest_scales.len()]);
    }
}

#[inline(never)]
fn mx_tiles<T: Lanes>(level: Level, encoder: &Encoder, run: Stretch<'_, T>) {
    dispatch!(level, simd => for_tiles(simd, encoder, &Mx::new(simd, encoder), run));
}

#[inline(never)]
fn nvfp4_tiles<T: Lanes>(level: Level, encoder: &Encoder, run: Stretch<'_, T>) {
    dispatch!(level, simd => for_tiles(simd, encoder, &Nvfp4::new::<T>(simd, encoder), run));
}

#[inline(never)]
fn directed_tiles<T: Lanes>(level: Level, encoder: &Encoder, run: Stretch<'_, T>) {
    dispatch_modern!(
        Some(level),
        simd => for_tiles(simd, encoder, &Directed::new(simd, encoder), run),
        encoder.quantize(run.values, run.position, run.elements, run.scales)
    );
}

#[inline(never)]
fn stochastic_tiles<T: Lanes>(level: Level, encoder: &Encoder, run: Stretch<'_, T>) {
    dispatch_modern!(
        Some(level),
        simd => for_tiles(simd, encoder, &Stochastic::new(simd, encoder), run),
        encoder.quantize(run.values, run.position, run.elements, run.scales)
    );
}

#[inline(always)]
fn for_tiles<S: Simd, T: Lanes>(
    simd: S,
    encoder: &Encoder,
    method: &impl TileSteps<S>,
    run: Stretch<'_, T>,
) {
    let format = encoder.format;
    let blocks = TILE / format.len;
    let bytes = blocks * format.element_bytes();
    let tiles = run.values.as_chunks::<LANES>().0.as_chunks::<VECTORS>().0;
    let mut codes = [u8x64::splat(simd, 0); TILE / 64];
    // Scales take long to come, so they are found a tile ahead of their use.
    let mut ahead = None;
    for next in 0..tiles.len() + 1 {
        let found = ahead.take();
        if let Some(tile) = tiles.get(next)
            && let Some(maxima) = ordinary_maxima(simd, format.len, tile)
        {
            ahead = Some(method.scales(tile, maxima));
        }
        let Some(index) = next.checked_sub(1) else { continue };
        let (tile, position) = (&tiles[index], run.position.wrapping_add((index * TILE) as u64));
        let elements = &mut run.elements[index * bytes..][..bytes];
        let scales = &mut run.scales[index * blocks..][..blocks];
        for line in (0..bytes).step_by(64) {
            prefetch(simd, &elements[0], 4 * bytes + line);
        }
        match found {
            Some(found) if method.encode(tile, found, position, &mut codes) => {
                pack(simd, format.element, &codes, elements);
                store_scales(found, scales);
            }
            _ => encoder.quantize(tile.as_flattened(), position, elements, scales),
        }
    }
}

#[inline(always)]
fn store_scales<S: Simd>([low, high]: PerBlock<S>, scales: &mut [u8]) {
    let (low, high) = low.relaxed_narrow(high).split();
    let bytes = *low.relaxed_narrow(high);
    match scales.len() {
        32 => scales.copy_from_slice(&bytes[..32]),
        16 => scales.copy_from_slice(&bytes[..16]),
        8 => scales.copy_from_slice(&bytes[..8]),
        _ => scales.copy_from_slice(&bytes[..4]),
    }
}

//! Grouping FP8 weights with their float scales: per tensor, per channel, or per 2-D tile
//! (DeepSeek's block-wise FP8). Used by every layout that may hold such layers. Also which
//! weights can be written so.

use super::pool::Pool;
use super::schema::StorageSchema;
use super::writable;
use crate::checkpoint::decode::other_schemes::Tiles;
use crate::checkpoint::decode::tensor_info::{Storage, TensorInfo};
use crate::container::{Scalar, TensorEntry};
use crate::encoding::fp8::{Fp8Format, TILE_LEN, WHOLE};
use crate::error::{Locate, Result, error};
use crate::family::{KeepCode, Reason, View, fused_name, is_latent};
use crate::tensor::Format;

/// Groups the weights with per-tensor or per-channel scales, which shapes alone identify.
pub(super) fn gather_plain(pool: &mut Pool) -> Result<()> {
    for suffix in ["_scale", "_scale_inv"] {
        for name in pool.stems(suffix) {
            let has_more =
                ["_scale_2", "_zero_point"].iter().any(|end| pool.get(&name, end).is_some());
            let parts = pool.get(&name, "").zip(pool.get(&name, suffix)).filter(|_| !has_more);
            if let Some(tile) =
                parts.and_then(|(codes, scales)| plain_tile(&codes.part, &scales.part))
            {
                group(pool, &name, ["", suffix], tile)?;
            }
        }
    }
    Ok(())
}

/// The rows and columns that share a scale, if the scales are per tensor or per channel.
pub(super) fn plain_tile(elements: &TensorEntry, scales: &TensorEntry) -> Option<(usize, usize)> {
    let [outer @ .., rows, columns] = &elements.shape[..] else { return None };
    if !elements.dtype.is_fp8() || !scales.dtype.is_dense_float() {
        return None;
    } else if scales.len() == 1 {
        return Some((WHOLE, WHOLE));
    }
    match scales.shape.strip_prefix(outer)? {
        [] | [1] | [1, 1] => Some((WHOLE, WHOLE)),
        [len, 1] if len == rows => Some((1, WHOLE)),
        [1, len] if len == columns => Some((WHOLE, 1)),
        // A stack of experts that is not named `weight` may have its output axis last.
        [len] if len == rows && (outer.is_empty() || elements.name.ends_with("weight")) => {
            Some((1, WHOLE))
        }
        _ => None,
    }
}

/// Groups the weights that have one scale per tile. Shapes do not determine the tile size.
pub(super) fn gather_tiles(pool: &mut Pool, names: [&str; 2], tile: (usize, usize)) -> Result<()> {
    let (height, width) = tile;
    for stem in pool.stems(names[1]) {
        let [Some(elements), Some(scales)] = names.map(|name| pool.get(&stem, name)) else {
            continue;
        };
        let TensorEntry { name, dtype, shape } = &elements.part;
        let found = &scales.part;
        let [outer @ .., rows, columns] = &shape[..] else { continue };
        // ModelOpt has an axis of 1 after each axis of tiles.
        let found_tiles = match found.shape[..] {
            [rows, 1, columns, 1] if outer.is_empty() => &[rows, columns],
            _ => &found.shape[..],
        };
        if *dtype != Scalar::F8_E4M3 || found_tiles.len() != shape.len() {
            continue;
        }
        let needed = [outer, &[rows.div_ceil(height), columns.div_ceil(width)]].concat();
        if found_tiles == needed {
            group(pool, &stem, names, tile)?;
        } else if plain_tile(&elements.part, found).is_none() {
            let tile = [height, width];
            let found = &found.shape;
            let misfit = error!(
                InvalidFile,
                "shape {shape:?} in tiles of {tile:?} needs scales of shape {needed:?}, \
                 not {found:?}"
            );
            return Err(misfit).in_tensor(name).in_file(&scales.file.path);
        }
    }
    Ok(())
}

pub(super) fn group(
    pool: &mut Pool,
    stem: &str,
    names: [&str; 2],
    tile: (usize, usize),
) -> Result<()> {
    let elements = pool.require(stem, names[0])?;
    let scales = pool.require(stem, names[1])?;
    let tiles = |elements| Storage::Tiles(Box::new(Tiles { elements, scales, tile }));
    pool.add(TensorInfo::whole(elements, tiles));
    Ok(())
}

/// The reason, if any, why a tensor's name or shape does not suit an FP8 format.
pub(super) fn misfit(view: &View, format: Fp8Format) -> Option<Reason> {
    let ragged = || format.cuts_tiles(&view.name, view.geometry().rows(), view.shape[view.axis]);
    writable::misfit(view, &StorageSchema::usual(Format::MXFP8_E4M3), 1).or_else(|| {
        let text =
            format!("shape {:?} does not fill tiles of {TILE_LEN}, as engines need", view.shape);
        ragged().then(|| Reason::new(KeepCode::RaggedRows, text))
    })
}

impl Fp8Format {
    /// Whether a matrix ends within a tile where engines cannot run that: among its inputs, or
    /// where they append another's outputs.
    pub(crate) fn cuts_tiles(self, name: &str, outputs: usize, inputs: usize) -> bool {
        let is_continued =
            fused_name(name).is_some() && !is_latent(name) || name.ends_with("in_proj_ba.weight");
        let is_whole = |len: usize| len.is_multiple_of(TILE_LEN);
        self == Self::Block && (!is_whole(inputs) || is_continued && !is_whole(outputs))
    }
}

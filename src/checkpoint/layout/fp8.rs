//! Grouping FP8 weights with their float scales: per tensor, per channel, or per 2-D tile
//! (DeepSeek's block-wise FP8). Used by every layout that may hold such layers.

use super::pool::Pool;
use crate::checkpoint::decode::other_schemes::{Tiles, WHOLE};
use crate::checkpoint::decode::tensor_info::{Storage, TensorInfo};
use crate::container::{Scalar, TensorEntry};
use crate::error::{Locate, Result, error};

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
        if *dtype != Scalar::F8_E4M3 || found.shape.len() != shape.len() {
            continue;
        }
        let needed = [outer, &[rows.div_ceil(height), columns.div_ceil(width)]].concat();
        if *found.shape == needed {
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

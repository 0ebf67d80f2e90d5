//! Buffering of swizzled scales for `Writer`, until a band of `SWIZZLE_ROWS` rows is complete.
//!
//! Swizzling scatters a row's scales in groups of four, so writing a region's scales directly would
//! take a system call for every four bytes.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::{Mutex, PoisonError};

use super::slots::{BlockRows, Slot, Slots};
use crate::container::zeroed;
use crate::error::Result;
use crate::region::Region;
use crate::tensor::{SWIZZLE_ROWS, position_in_band, swizzled_len};

/// The incomplete bands, by shard and byte offset. Regions are processed in order, so there are
/// few.
#[derive(Default)]
pub(super) struct Bands(Mutex<HashMap<(u32, u64), Band>>);

/// The swizzled scales of [`SWIZZLE_ROWS`] consecutive rows.
pub(super) struct Band {
    /// The band's byte offset within the tensor's scales.
    pub start: usize,
    pub bytes: Vec<u8>,
    /// The number of scales that are yet to come.
    missing: usize,
}

impl Bands {
    /// Takes the scales of a region of a matrix, and returns the bands that they complete.
    pub fn add(
        &self,
        slots: &Slots,
        slot: Slot,
        region: &Region,
        scales: &[u8],
    ) -> Result<Vec<Band>> {
        let BlockRows { format, rows, row_len, .. } = slots.block_rows();
        let columns = row_len.div_ceil(format.block_len());
        let first_column = region.columns.start / format.block_len();
        let band_bytes = swizzled_len(SWIZZLE_ROWS, columns);

        let mut pending = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let mut complete = Vec::new();
        for (row, scales) in
            region.rows.clone().zip(scales.chunks(scales.len() / region.rows.len()))
        {
            let start = row / SWIZZLE_ROWS * band_bytes;
            let mut entry = match pending.entry((slots.file, slot.offset + start as u64)) {
                Entry::Occupied(entry) => entry,
                Entry::Vacant(entry) => {
                    let missing = SWIZZLE_ROWS.min(rows - row + row % SWIZZLE_ROWS) * columns;
                    entry.insert_entry(Band { start, bytes: zeroed(band_bytes)?, missing })
                }
            };
            let band = entry.get_mut();
            for (column, &scale) in (first_column..).zip(scales) {
                band.bytes[position_in_band(row, column)] = scale;
            }
            band.missing -= scales.len();
            if band.missing == 0 {
                complete.push(entry.remove());
            }
        }
        Ok(complete)
    }
}

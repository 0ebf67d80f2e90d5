//! Swizzled scales: the 128 x 4 tiling in which torchao and ComfyUI store scales for NVIDIA's
//! block-scaled GEMMs.

use super::checked_len;
use crate::error::{Result, ensure};

pub(crate) const SWIZZLE_ROWS: usize = 128;
const SWIZZLE_COLUMNS: usize = 4;

pub(crate) fn swizzled_len(rows: usize, columns: usize) -> usize {
    let [rows, columns] = swizzled_shape(rows, columns);
    rows.saturating_mul(columns)
}

/// The shape of a matrix of scales with its padding.
pub(crate) fn swizzled_shape(rows: usize, columns: usize) -> [usize; 2] {
    [rows.next_multiple_of(SWIZZLE_ROWS), columns.next_multiple_of(SWIZZLE_COLUMNS)]
}

/// The position of a scale within the band of [`SWIZZLE_ROWS`] rows that holds it.
pub(crate) fn position_in_band(row: usize, column: usize) -> usize {
    let row_in_tile = row % 32 * 4 + row % SWIZZLE_ROWS / 32;
    let tile = column / SWIZZLE_COLUMNS;
    (tile * SWIZZLE_ROWS + row_in_tile) * SWIZZLE_COLUMNS + column % SWIZZLE_COLUMNS
}

/// The swizzled position of every scale, in row-major order.
fn positions(rows: usize, columns: usize) -> impl Iterator<Item = usize> {
    (0..rows * columns).map(move |index| {
        let row = index / columns;
        let column = index % columns;
        row / SWIZZLE_ROWS * swizzled_len(SWIZZLE_ROWS, columns) + position_in_band(row, column)
    })
}

/// Rearranges a row-major matrix of scales into tiles of 128 rows and 4 columns, padded with zeros.
///
/// ```
/// use microscale::{swizzle_scales, unswizzle_scales};
///
/// let swizzled = swizzle_scales(&[1, 2, 3, 4], 2, 2)?;
/// assert_eq!((swizzled.len(), &swizzled[..2], &swizzled[16..18]), (512, &[1, 2][..], &[3, 4][..]));
/// assert_eq!(unswizzle_scales(&swizzled, 2, 2)?, [1, 2, 3, 4]);
/// # Ok::<(), microscale::Error>(())
/// ```
///
/// # Errors
///
/// Unless there are `rows * columns` scales.
pub fn swizzle_scales(scales: &[u8], rows: usize, columns: usize) -> Result<Vec<u8>> {
    let fits = checked_len(&[rows, columns]) == Some(scales.len());
    ensure!(fits, Shape, "{} scales do not make {rows} rows of {columns}", scales.len());
    let mut swizzled = vec![0; swizzled_len(rows, columns)];
    positions(rows, columns).zip(scales).for_each(|(position, &scale)| swizzled[position] = scale);
    Ok(swizzled)
}

/// The inverse of [`swizzle_scales`].
///
/// # Errors
///
/// Unless the length is that of `rows` by `columns` scales with their padding.
pub fn unswizzle_scales(swizzled: &[u8], rows: usize, columns: usize) -> Result<Vec<u8>> {
    let len = swizzled.len();
    let fits = checked_len(&[rows, columns]).is_some() && len == swizzled_len(rows, columns);
    ensure!(
        fits,
        Shape,
        "{len} bytes are not the swizzled form of {rows} rows of {columns} scales"
    );
    Ok(positions(rows, columns).map(|position| swizzled[position]).collect())
}

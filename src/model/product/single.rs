//! The kernel for operands in `f32`.

use std::ops::Range;

use fearless_simd::dispatch;
use fearless_simd::prelude::*;

use super::panels::{Factors, GROUP_LEN, Operand, PANEL_LEN, Panels, Sums};
use crate::kernel::Backend;

/// The vectors of each column whose sums are in registers together.
const VECTORS: usize = 3;

/// A loop over up to [`GROUP_LEN`] columns, written out so that debug builds are usable too.
macro_rules! for_columns {
    ($column:ident < $count:expr => $body:block) => {
        for_columns!(@each $column, $count, $body, 0 1 2 3 4 5 6 7)
    };
    (@each $column:ident, $count:expr, $body:block, $($index:literal)*) => {{
        $(if $index < $count {
            let $column = $index % $count;
            $body
        })*
    }};
}

#[inline(always)]
pub(super) fn pack(operand: &Operand<'_>, depths: Range<usize>, panels: &mut Panels) {
    match operand {
        Operand::Rows(all) => {
            for (panel, rows) in all.chunks(PANEL_LEN).enumerate() {
                panels.set_panel(panel, rows.iter().map(|row| &row[depths.clone()]));
            }
        }
        Operand::Depths(all) => {
            for (line, values) in all[depths].iter().enumerate() {
                panels.set_line(line, values);
            }
        }
    }
}

pub(super) fn add(sums: Sums<'_, '_>, factors: Factors<'_>) {
    dispatch!(Backend::current().vector_level(), simd => add_on(simd, sums, factors));
}

#[inline(always)]
fn add_on<S: Simd>(simd: S, sums: Sums<'_, '_>, factors: Factors<'_>) {
    let has_32_registers = S::f32s::LEN == 16 || cfg!(target_arch = "aarch64");
    match has_32_registers {
        true => add_by_columns::<S, GROUP_LEN>(simd, sums, factors),
        false => add_by_columns::<S, { GROUP_LEN / 2 }>(simd, sums, factors),
    }
}

#[inline(always)]
fn add_by_columns<S: Simd, const COLUMNS: usize>(
    simd: S,
    sums: Sums<'_, '_>,
    Factors { lefts, rights, group }: Factors<'_>,
) {
    let lanes = S::f32s::LEN;
    for (part, columns) in sums.columns.as_chunks_mut::<COLUMNS>().0.iter_mut().enumerate() {
        let first = group * GROUP_LEN + part * COLUMNS;
        for top in (0..PANEL_LEN).step_by(VECTORS * lanes) {
            let mut new = [[S::f32s::splat(simd, 0.0); VECTORS]; COLUMNS];
            for (left, right) in lefts.iter().zip(rights) {
                let [a, b, c] = load(simd, &left.0[top..]);
                let right = &right.0[first..][..COLUMNS];
                for_columns!(column < COLUMNS => {
                    let (by, [x, y, z]) = (S::f32s::splat(simd, right[column]), new[column]);
                    new[column] = [a.mul_add(by, x), b.mul_add(by, y), c.mul_add(by, z)];
                });
            }
            for_columns!(column < COLUMNS => {
                let own = &mut columns[column][sums.top + top..];
                let ([a, b, c], [x, y, z]) = (load(simd, own), new[column]);
                store::<S>([a + x, b + y, c + z], own);
            });
        }
    }
}

#[inline(always)]
fn load<S: Simd>(simd: S, values: &[f32]) -> [S::f32s; VECTORS] {
    let lanes = S::f32s::LEN;
    [
        S::f32s::from_slice(simd, &values[..lanes]),
        S::f32s::from_slice(simd, &values[lanes..2 * lanes]),
        S::f32s::from_slice(simd, &values[2 * lanes..3 * lanes]),
    ]
}

#[inline(always)]
fn store<S: Simd>([a, b, c]: [S::f32s; VECTORS], values: &mut [f32]) {
    let lanes = S::f32s::LEN;
    a.store_slice(&mut values[..lanes]);
    b.store_slice(&mut values[lanes..2 * lanes]);
    c.store_slice(&mut values[2 * lanes..3 * lanes]);
}

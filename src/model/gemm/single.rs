//! The GEMM microkernel for single-precision (`f32`) operands, in portable SIMD.

use std::ops::Range;

use fearless_simd::dispatch;
use fearless_simd::prelude::*;

use super::panels::{GROUP_LEN, Operand, PANEL_LEN, PanelPair, Panels, Sums};
use crate::kernel::Backend;

/// A loop of up to eight iterations, unrolled by hand so that debug builds are usable too.
macro_rules! unrolled {
    ($name:ident < $count:expr => $body:block) => {
        unrolled!(@each $name, $count, $body, 0 1 2 3 4 5 6 7)
    };
    (@each $name:ident, $count:expr, $body:block, $($index:literal)*) => {{
        $(if $index < $count {
            let $name = $index % $count;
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

pub(super) fn add(sums: Sums<'_, '_>, panels: PanelPair<'_>) {
    dispatch!(Backend::current().vector_level(), simd => add_on(simd, sums, panels));
}

#[inline(always)]
fn add_on<S: Simd>(simd: S, sums: Sums<'_, '_>, panels: PanelPair<'_>) {
    let has_32_registers = S::f32s::LEN == 16 || cfg!(target_arch = "aarch64");
    // Each shape leaves a register to spare. Without one, a sum is spilled, at half the speed.
    match has_32_registers {
        true => add_by_register_tiles::<S, 3, GROUP_LEN>(simd, sums, panels),
        false => add_by_register_tiles::<S, 6, 2>(simd, sums, panels),
    }
}

/// Multiplies in register tiles of `VECTORS` vectors by `COLUMNS` columns of accumulators.
#[inline(always)]
fn add_by_register_tiles<S: Simd, const VECTORS: usize, const COLUMNS: usize>(
    simd: S,
    sums: Sums<'_, '_>,
    PanelPair { lefts, rights, group }: PanelPair<'_>,
) {
    let lanes = S::f32s::LEN;
    let zero = S::f32s::splat(simd, 0.0);
    let shorter = VECTORS.min(COLUMNS);
    let longer = VECTORS.max(COLUMNS);
    for (part, columns) in sums.columns.as_chunks_mut::<COLUMNS>().0.iter_mut().enumerate() {
        let first = group * GROUP_LEN + part * COLUMNS;
        for top in (0..PANEL_LEN).step_by(VECTORS * lanes) {
            let mut new = [[zero; VECTORS]; COLUMNS];
            for (left, right) in lefts.iter().zip(rights) {
                let left = &left.0[top..][..VECTORS * lanes];
                let right = &right.0[first..][..COLUMNS];
                // The shorter side stays in registers while the longer passes.
                unrolled!(outer < longer => {
                    unrolled!(inner < shorter => {
                        let (vector, column) =
                            if VECTORS > COLUMNS { (outer, inner) } else { (inner, outer) };
                        let values = S::f32s::from_slice(simd, &left[vector * lanes..][..lanes]);
                        let by = S::f32s::splat(simd, right[column]);
                        new[column][vector] = values.mul_add(by, new[column][vector]);
                    });
                });
            }
            unrolled!(column < COLUMNS => {
                let column_sums = &mut columns[column][sums.top + top..][..VECTORS * lanes];
                unrolled!(vector < VECTORS => {
                    let lane_sums = &mut column_sums[vector * lanes..][..lanes];
                    (S::f32s::from_slice(simd, lane_sums) + new[column][vector]).store_slice(lane_sums);
                });
            });
        }
    }
}

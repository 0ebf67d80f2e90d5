//! Products of operands that are rounded to bf16, which AVX-512 can take twice as fast as `f32`.
//!
//! The instruction multiplies pairs and adds both products to one sum. Any pairing along the depth
//! will do, so a depth goes with the one half a panel further, which needs no shuffle.

use std::arch::x86_64::{__m512, __m512bh, _mm512_add_ps, _mm512_dpbf16_ps, _mm512_set1_epi32};

use bytemuck::{Pod, Zeroable, cast, cast_slice_mut};
use faer::{Accum, MatMut, MatRef};

use crate::kernel::Backend;
use crate::tensor::window::cut;

/// The rows of the left operand in a panel, or the columns of the right.
const PANEL_LEN: usize = 48;
const VECTORS: usize = PANEL_LEN / 16;
/// The columns whose sums are in registers together.
const COLUMNS: usize = 8;
/// A panel of this depth takes half of the first cache.
const PANEL_DEPTH: usize = 256;

/// One pair for each row or column of a panel.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
struct Line([u32; PANEL_LEN]);

/// Proof that the processor has the instruction.
#[derive(Clone, Copy, Debug)]
pub(in crate::model) struct Kernel(());

impl Kernel {
    pub fn new() -> Option<Self> {
        let is_present =
            is_x86_feature_detected!("avx512f") && is_x86_feature_detected!("avx512bf16");
        (is_present && crate::simd_level() == "avx512").then_some(Self(()))
    }

    /// Each operand must be contiguous one way, and `sum` along its columns.
    #[expect(unsafe_code, reason = "fearless_simd has no level with this instruction")]
    pub fn multiply(
        self,
        sum: MatMut<'_, f32>,
        accum: Accum,
        left: MatRef<'_, f32>,
        right: MatRef<'_, f32>,
    ) {
        // SAFETY: a `Kernel` exists only where the features that the function enables were found.
        unsafe { multiply(sum, accum, left, right) }
    }
}

#[target_feature(enable = "avx512f,avx512bf16")]
fn multiply(
    mut sum: MatMut<'_, f32>,
    mut accum: Accum,
    left: MatRef<'_, f32>,
    right: MatRef<'_, f32>,
) {
    const LINES: usize = PANEL_DEPTH / 2;
    let mut lefts = [Line::zeroed(); LINES];
    let mut rights = vec![Line::zeroed(); LINES * right.ncols().div_ceil(PANEL_LEN)];
    let mut scratch = [[0; LINES]; PANEL_LEN];
    for depths in cut(0..left.ncols(), PANEL_DEPTH) {
        let lines = depths.len().div_ceil(2);
        let [left, right] =
            [left, right.transpose()].map(|all| all.subcols(depths.start, depths.len()));
        for (columns, panel) in cut(0..right.nrows(), PANEL_LEN).zip(rights.chunks_mut(LINES)) {
            pack(right.subrows(columns.start, columns.len()), &mut panel[..lines], &mut scratch);
        }
        for rows in cut(0..left.nrows(), PANEL_LEN) {
            pack(left.subrows(rows.start, rows.len()), &mut lefts[..lines], &mut scratch);
            for columns in cut(0..right.nrows(), COLUMNS) {
                let panel = &rights[columns.start / PANEL_LEN * LINES..][..lines];
                let sums = sums_of(&lefts[..lines], panel, columns.start % PANEL_LEN / COLUMNS);
                for (column, sums) in columns.zip(sums) {
                    let column = sum.as_mut().col_mut(column).try_as_col_major_mut();
                    let column = column.expect("columns are contiguous").as_slice_mut();
                    store(&mut column[rows.clone()], accum, sums);
                }
            }
        }
        accum = Accum::Add;
    }
}

/// The products of a left panel with one group of a right panel's columns.
#[target_feature(enable = "avx512f,avx512bf16")]
#[inline]
fn sums_of(lefts: &[Line], rights: &[Line], group: usize) -> [[__m512; VECTORS]; COLUMNS] {
    let mut sums = [[__m512::zeroed(); VECTORS]; COLUMNS];
    for (left, right) in lefts.iter().zip(rights) {
        let left: [__m512bh; VECTORS] = cast(*left);
        for (sums, &pair) in sums.iter_mut().zip(&right.0.as_chunks::<COLUMNS>().0[group]) {
            let right = cast(_mm512_set1_epi32(pair.cast_signed()));
            for (sum, left) in sums.iter_mut().zip(left) {
                *sum = _mm512_dpbf16_ps(*sum, left, right);
            }
        }
    }
    sums
}

#[target_feature(enable = "avx512f")]
#[inline]
fn store(column: &mut [f32], accum: Accum, mut sums: [__m512; VECTORS]) {
    let Ok(whole) = <&mut [f32; PANEL_LEN]>::try_from(&mut *column) else {
        for (own, sum) in column.iter_mut().zip(cast::<_, [f32; PANEL_LEN]>(sums)) {
            *own = if accum == Accum::Add { *own + sum } else { sum };
        }
        return;
    };
    if accum == Accum::Add {
        for (sum, earlier) in sums.iter_mut().zip(cast::<_, [__m512; VECTORS]>(*whole)) {
            *sum = _mm512_add_ps(earlier, *sum);
        }
    }
    *whole = cast(sums);
}

/// Fills a panel from the rows of `operand`, whose columns are the depths. Lanes without a row are
/// left as they were: their sums are never stored.
#[inline(always)]
fn pack(
    operand: MatRef<'_, f32>,
    panel: &mut [Line],
    scratch: &mut [[u32; PANEL_DEPTH / 2]; PANEL_LEN],
) {
    let lines = panel.len();
    if let Some(operand) = operand.try_as_col_major() {
        for (depth, line) in panel.iter_mut().enumerate() {
            let second = (depth + lines < operand.ncols()).then(|| operand.col(depth + lines));
            let second = second.map_or(&[][..], |column| column.as_slice());
            pair_up(operand.col(depth).as_slice(), second, &mut line.0);
        }
        return;
    }
    let operand = operand.transpose().try_as_col_major().expect("one way is contiguous");
    for (row, pairs) in scratch.iter_mut().enumerate().take(operand.ncols()) {
        let (first, second) = operand.col(row).as_slice().split_at(lines);
        pair_up(first, second, pairs);
    }
    let from = scratch.each_ref().map(|pairs| bytemuck::cast_slice::<_, f32>(pairs));
    let mut to: Vec<_> = panel.iter_mut().map(|line| cast_slice_mut(&mut line.0)).collect();
    Backend::current().transpose(&from, &mut to);
}

/// Where `second` is the shorter, zeros follow it.
#[inline(always)]
fn pair_up(first: &[f32], second: &[f32], pairs: &mut [u32]) {
    // Ties go away from zero, which is as good here as to even.
    let round = |value: f32| value.to_bits().wrapping_add(0x8000) & 0xFFFF_0000;
    for ((pair, &first), &second) in pairs.iter_mut().zip(first).zip(second) {
        *pair = round(first) | round(second) >> 16;
    }
    for (pair, &first) in pairs.iter_mut().zip(first).skip(second.len()) {
        *pair = round(first);
    }
}

//! Blocked Cholesky factorization and triangular solves, for GPTQ's damped Hessian.
//!
//! Both go a band at a time and multiply by the inverses of the tiles on the diagonal, so that
//! nearly all the work is GEMM, which is parallel and can be cancelled. Inverting is accurate
//! enough, since the matrices are strongly damped.

use std::ops::Range;

use ndarray::{ArrayView2, ArrayViewMut2, Axis, s};
use rayon::prelude::*;

use crate::error::Result;
use crate::model::gemm::{Gemm, PANEL_LEN};
use crate::model::matrix::Matrix;
use crate::model::vectors::add_scaled;
use crate::region::cut;

const BAND_LEN: usize = 2 * PANEL_LEN;
/// The number of right-hand-side columns that one thread solves for.
const COLUMNS_PER_TASK: usize = 6 * PANEL_LEN;

/// The factorization `A = L Lᵀ` of a symmetric positive definite matrix.
pub(super) struct Cholesky {
    /// The factor `L`. Entries above its diagonal are meaningless.
    pub lower: Matrix,
    diagonal_tiles: Vec<DiagonalTile>,
}

struct DiagonalTile {
    band: Range<usize>,
    inverse: Matrix,
}

impl Cholesky {
    /// Factors a matrix, reading only its lower triangle. `None` if it is not positive definite.
    pub fn new(mut lower: Matrix, gemm: Gemm<'_, '_>) -> Result<Option<Self>> {
        let mut diagonal_tiles = Vec::new();
        for band in cut(0..lower.rows(), BAND_LEN) {
            let rest = lower.view_mut().slice_move(s![band.start.., ..band.end]);
            let (done, mut current) = rest.split_at(Axis(1), band.start);
            current -= &gemm.product(done.view(), done.slice(s![..band.len(), ..]).t())?.view();

            let (mut tile, mut below) = current.split_at(Axis(0), band.len());
            let Some(factor) = unblocked_cholesky(tile.view()) else { return Ok(None) };
            let inverse = invert_lower(&factor);
            tile.assign(&factor.view());
            let solved = gemm.product(below.view(), inverse.view().t())?;
            below.assign(&solved.view());
            diagonal_tiles.push(DiagonalTile { band, inverse });
        }
        Ok(Some(Self { lower, diagonal_tiles }))
    }

    /// Replaces `columns` by `A⁻¹ columns`.
    pub fn solve(&self, columns: &mut Matrix, gemm: Gemm<'_, '_>) -> Result<()> {
        self.solve_lower(columns, gemm)?;
        let lower = self.lower.view();
        par_column_chunks(columns, |mut chunk| {
            for DiagonalTile { band, inverse } in self.diagonal_tiles.iter().rev() {
                let coupling = lower.slice(s![band.end.., band.clone()]);
                let known = gemm.product(coupling.t(), chunk.slice(s![band.end.., ..]))?;
                let inverse = inverse.view().reversed_axes();
                solve_band(chunk.slice_mut(s![band.clone(), ..]), &known, inverse, gemm)?;
            }
            Ok(())
        })
    }

    /// Replaces `columns` by `L⁻¹ columns` (forward substitution).
    pub fn solve_lower(&self, columns: &mut Matrix, gemm: Gemm<'_, '_>) -> Result<()> {
        let lower = self.lower.view();
        par_column_chunks(columns, |mut chunk| {
            for DiagonalTile { band, inverse } in &self.diagonal_tiles {
                let coupling = lower.slice(s![band.clone(), ..band.start]);
                let known = gemm.product(coupling, chunk.slice(s![..band.start, ..]))?;
                solve_band(chunk.slice_mut(s![band.clone(), ..]), &known, inverse.view(), gemm)?;
            }
            Ok(())
        })
    }
}

fn par_column_chunks(
    columns: &mut Matrix,
    work: impl Fn(ArrayViewMut2<'_, f32>) -> Result<()> + Sync + Send,
) -> Result<()> {
    let mut columns = columns.view_mut();
    let chunks: Vec<_> = columns.axis_chunks_iter_mut(Axis(1), COLUMNS_PER_TASK).collect();
    chunks.into_par_iter().try_for_each(work)
}

/// Solves a band of rows, given what the rows that are already solved add to them.
fn solve_band(
    mut band: ArrayViewMut2<'_, f32>,
    known: &Matrix,
    inverse: ArrayView2<'_, f32>,
    gemm: Gemm<'_, '_>,
) -> Result<()> {
    band -= &known.view();
    let solved = gemm.product(inverse, band.view())?;
    band.assign(&solved.view());
    Ok(())
}

fn unblocked_cholesky(tile: ArrayView2<'_, f32>) -> Option<Matrix> {
    let len = tile.nrows();
    let mut factor = Matrix::zeros(len, len);
    for index in 0..len {
        let (done, rest) = factor.values.split_at_mut(index * len);
        let column = &mut rest[index..len];
        column.iter_mut().zip(tile.slice(s![index.., index])).for_each(|(to, from)| *to = *from);
        done.chunks(len).for_each(|done| add_scaled(column, &done[index..], -done[index]));
        let pivot = Some(column[0].sqrt()).filter(|pivot| pivot.is_normal())?;
        column.iter_mut().for_each(|value| *value /= pivot);
    }
    Some(factor)
}

fn invert_lower(lower: &Matrix) -> Matrix {
    Matrix::by_columns(lower.rows(), lower.rows(), |first, column| {
        column[first] = 1.0;
        for index in first..column.len() {
            let solved = column[index] / lower.column(index)[index];
            add_scaled(&mut column[index..], &lower.column(index)[index..], -solved);
            column[index] = solved;
        }
    })
}

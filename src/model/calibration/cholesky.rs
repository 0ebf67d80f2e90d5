//! Cholesky's factor of a symmetric matrix, and solving with it.
//!
//! Both go a band at a time and multiply by the inverses of the corners on the diagonal, so that
//! nearly all the work is products, which threads share and which can be cancelled. Inverting is
//! accurate enough, since the matrices are strongly damped.

use std::ops::Range;

use ndarray::{ArrayView2, ArrayViewMut2, Axis, s};
use rayon::prelude::*;

use crate::error::Result;
use crate::model::gemm::{Gemm, PANEL_LEN};
use crate::model::matrix::Matrix;
use crate::model::vectors::add_scaled;
use crate::region::cut;

const BAND_LEN: usize = 2 * PANEL_LEN;
/// The columns that one thread solves for.
const SHARE_LEN: usize = 6 * PANEL_LEN;

pub(super) struct Cholesky {
    /// What is above its diagonal means nothing.
    pub lower: Matrix,
    corners: Vec<Corner>,
}

struct Corner {
    band: Range<usize>,
    inverse: Matrix,
}

impl Cholesky {
    /// Reads the lower triangle. `None` if the matrix is not positive definite.
    pub fn new(mut lower: Matrix, gemm: Gemm<'_, '_>) -> Result<Option<Self>> {
        let mut corners = Vec::new();
        for band in cut(0..lower.rows(), BAND_LEN) {
            let rest = lower.view_mut().slice_move(s![band.start.., ..band.end]);
            let (done, mut own) = rest.split_at(Axis(1), band.start);
            own -= &gemm.product(done.view(), done.slice(s![..band.len(), ..]).t())?.view();

            let (mut corner, mut below) = own.split_at(Axis(0), band.len());
            let Some(root) = root_of(corner.view()) else { return Ok(None) };
            let inverse = inverse_of(&root);
            corner.assign(&root.view());
            let solved = gemm.product(below.view(), inverse.view().t())?;
            below.assign(&solved.view());
            corners.push(Corner { band, inverse });
        }
        Ok(Some(Self { lower, corners }))
    }

    /// Multiplies by the inverse of the matrix that this is the factor of.
    pub fn solve(&self, columns: &mut Matrix, gemm: Gemm<'_, '_>) -> Result<()> {
        self.solve_lower(columns, gemm)?;
        let lower = self.lower.view();
        in_shares(columns, |mut share| {
            for Corner { band, inverse } in self.corners.iter().rev() {
                let coupling = lower.slice(s![band.end.., band.clone()]);
                let known = gemm.product(coupling.t(), share.slice(s![band.end.., ..]))?;
                let inverse = inverse.view().reversed_axes();
                settle(share.slice_mut(s![band.clone(), ..]), &known, inverse, gemm)?;
            }
            Ok(())
        })
    }

    /// Multiplies by the inverse of the factor itself.
    pub fn solve_lower(&self, columns: &mut Matrix, gemm: Gemm<'_, '_>) -> Result<()> {
        let lower = self.lower.view();
        in_shares(columns, |mut share| {
            for Corner { band, inverse } in &self.corners {
                let coupling = lower.slice(s![band.clone(), ..band.start]);
                let known = gemm.product(coupling, share.slice(s![..band.start, ..]))?;
                settle(share.slice_mut(s![band.clone(), ..]), &known, inverse.view(), gemm)?;
            }
            Ok(())
        })
    }
}

fn in_shares(
    columns: &mut Matrix,
    work: impl Fn(ArrayViewMut2<'_, f32>) -> Result<()> + Sync + Send,
) -> Result<()> {
    let mut columns = columns.view_mut();
    let shares: Vec<_> = columns.axis_chunks_iter_mut(Axis(1), SHARE_LEN).collect();
    shares.into_par_iter().try_for_each(work)
}

/// Solves a band of rows, given what the rows that are already solved add to them.
fn settle(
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

fn root_of(corner: ArrayView2<'_, f32>) -> Option<Matrix> {
    let len = corner.nrows();
    let mut root = Matrix::zeros(len, len);
    for index in 0..len {
        let (done, rest) = root.values.split_at_mut(index * len);
        let column = &mut rest[index..len];
        column.iter_mut().zip(corner.slice(s![index.., index])).for_each(|(to, from)| *to = *from);
        done.chunks(len).for_each(|done| add_scaled(column, &done[index..], -done[index]));
        let pivot = Some(column[0].sqrt()).filter(|pivot| pivot.is_normal())?;
        column.iter_mut().for_each(|value| *value /= pivot);
    }
    Some(root)
}

fn inverse_of(lower: &Matrix) -> Matrix {
    Matrix::by_columns(lower.rows(), lower.rows(), |first, column| {
        column[first] = 1.0;
        for index in first..column.len() {
            let solved = column[index] / lower.column(index)[index];
            add_scaled(&mut column[index..], &lower.column(index)[index..], -solved);
            column[index] = solved;
        }
    })
}

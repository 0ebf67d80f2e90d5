//! GPTQ and coordinate descent a tile of input channels at a time, for a runner that has the Hessian
//! on another device. What couples the tiles is matrix products, which stay there.

use rayon::prelude::*;

use super::fisher::Fisher;
use super::fitting::Treatment;
use super::gptq::{CoordinateDescent, LANES, RoundedBand, Rounder};
use super::grid::{Grid, with_grid};
use super::quantized::Quantized;
use super::waves::Waves;
use crate::encoding::method::BlockEncoder;
use crate::error::Result;
use crate::model::gemm::{Gemm, Precision};
use crate::model::matrix::Matrix;
use crate::progress::Monitor;

/// A matrix that is being rounded. All slices have one row after another, and tiles have whole groups.
#[doc(hidden)]
pub struct TiledRounding {
    encoder: BlockEncoder,
    waves: Waves,
    /// Those of the current wave.
    bands: Vec<RoundedBand>,
}

impl Treatment {
    /// The number of weights under one scale.
    pub fn group_len(self) -> Result<usize> {
        Ok(with_grid!(&self.encoder(1.0)?, grid => grid.group_len()))
    }
}

impl TiledRounding {
    /// Begins with the fitted weights `[outputs, inputs]`.
    pub fn new(treatment: Treatment, amax: f32, ideal: Matrix, fisher: Fisher) -> Result<Self> {
        let waves = Waves::new(ideal, fisher);
        Ok(Self { encoder: treatment.encoder(amax)?, waves, bands: Vec::new() })
    }

    /// Ends a wave, if one has begun. Gives the outputs of the next, and the weights to round.
    pub fn next_wave(&mut self) -> Result<Option<(Vec<usize>, Matrix)>> {
        if !self.bands.is_empty() {
            let gemm = Gemm { precision: Precision::F32, monitor: &Monitor::silent() };
            self.waves.advance(&self.encoder, &std::mem::take(&mut self.bands), gemm)?;
        }
        Ok(self.waves.current().inspect(|(_, ideal)| {
            let (inputs, bands) = (ideal.rows(), ideal.values.par_chunks(LANES * ideal.rows()));
            self.bands = with_grid!(&self.encoder, grid => bands.map(|band| RoundedBand::new(grid, band, inputs)).collect());
        }))
    }

    /// Rounds the weights of these channels in place, from the last. `lower` is the tile's part of
    /// the Cholesky factor.
    pub fn round(&mut self, order: &[usize], lower: &Matrix, tile: &mut [f32]) {
        let bands = self.bands.par_iter_mut().zip(tile.par_chunks_mut(LANES * order.len()));
        bands.for_each(|(band, tile)| {
            with_grid!(&self.encoder, grid => Rounder { order, lower, grid }.round(band, tile));
            for (output, row) in tile.chunks_mut(order.len()).enumerate() {
                let values = band.values.column(output);
                row.iter_mut().zip(order).for_each(|(value, &channel)| *value = values[channel]);
            }
        });
    }

    /// Refines the channels from `first` on, whose part of the damped Hessian is given. `tile` has
    /// their gradients, and is left with the steps that they took.
    pub fn refine(&mut self, first: usize, hessian: &Matrix, tile: &mut [f32]) {
        let len = hessian.rows();
        let undamped = vec![0.0; len];
        let bands = self.bands.par_iter_mut().zip(tile.par_chunks_mut(LANES * len));
        with_grid!(&self.encoder, grid => {
            let descent = CoordinateDescent::new(hessian, &undamped, grid);
            let group_len = grid.group_len();
            bands.for_each(|(RoundedBand { values, scales }, tile)| {
                let inputs = values.rows();
                let rows = values.values.chunks_mut(inputs).zip(scales.groups.chunks(inputs.div_ceil(group_len)));
                for ((values, scales), gradients) in rows.zip(tile.chunks_mut(len)) {
                    let values = &mut values[first..][..len];
                    let before = values.to_vec();
                    descent.descend(values, gradients, &scales[first / group_len..]);
                    for ((step, after), before) in gradients.iter_mut().zip(values).zip(before) {
                        *step = *after - before;
                    }
                }
            });
        });
    }

    pub fn finish(&self) -> Result<Quantized> {
        self.waves.finish(&self.encoder)
    }
}

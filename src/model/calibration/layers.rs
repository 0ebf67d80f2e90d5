//! Calibrating with our own forward pass: one layer after another, and then the head. Between layers,
//! all state is in the residual streams.

use std::fs::File;
use std::io::{self, Read, Write};
use std::path::Path;

use super::fitting::Fitting;
use super::layer_fit::{fit, fit_head};
use super::low_effort::{round_head, round_sublayer};
use super::{Effort, LayerResult, Sensitivity};
use crate::error::{Locate, Result};
use crate::model::WINDOW;
use crate::model::assembly::Layer;
use crate::model::gemm::Gemm;
use crate::model::matrix::Matrix;
use crate::model::network::Network;
use crate::model::runner::{Job, Runner};

/// The residual streams of the original and of the quantized model, which is empty at low effort.
pub(super) struct ResidualStreams {
    pub original: Matrix,
    pub quantized: Matrix,
}

pub(in crate::model) fn fit_layers(
    network: &Network,
    job: &Job<'_>,
    finish_layer: &mut dyn FnMut(LayerResult) -> Result<()>,
    gemm: Gemm<'_, '_>,
) -> Result<()> {
    let measured = match job.sensitivity {
        None if job.effort != Effort::Low && network.check_head().is_ok() => {
            Sensitivity::of_sublayers(network, job.tokens, job.weighs_tokens, gemm)?
        }
        _ => Sensitivity::default(),
    };
    let curvatures = &job.sensitivity.unwrap_or(&measured).sublayers;

    let original = network.embed(job.tokens)?;
    let quantized = network.embed(if job.effort == Effort::Low { &[] } else { job.tokens })?;
    let mut streams = ResidualStreams { original, quantized };
    if let Some(path) = job.state_file(job.finished).filter(|_| job.finished > 0) {
        streams.read(&path).in_file(&path)?;
    }
    let layers = network.layers().len();
    gemm.monitor.start("calibrating", 2 * (layers + 1 - job.finished) as u64)?;
    for index in job.finished..=layers {
        let mut fitting = Fitting {
            network,
            treatments: job.treatments,
            measures_cache: job.measures_cache,
            gemm,
            result: LayerResult::default(),
        };
        if index == layers {
            match job.effort {
                Effort::Low => round_head(&mut fitting, &streams.original)?,
                Effort::Normal | Effort::High => fit_head(&mut fitting, &streams)?,
            }
            gemm.monitor.advance(2)?;
        } else {
            let sublayers = Layer { network, index }.sublayers(0..WINDOW)?;
            for (sublayer, number) in sublayers.iter().zip(2 * index..) {
                let curvature = curvatures.get(number).cloned().unwrap_or_default();
                match job.effort {
                    Effort::Low => round_sublayer(&mut fitting, sublayer, &mut streams.original)?,
                    Effort::Normal | Effort::High => {
                        fit(&mut fitting, sublayer, &curvature, &mut streams)?
                    }
                }
                gemm.monitor.advance(1)?;
            }
        }
        if let Some(path) = job.state_file(index + 1) {
            streams.write(&path).in_file(&path)?;
        }
        finish_layer(fitting.result)?;
    }
    Ok(())
}

impl ResidualStreams {
    fn write(&self, path: &Path) -> io::Result<()> {
        let mut file = File::create(path)?;
        for matrix in [&self.original, &self.quantized] {
            file.write_all(bytemuck::cast_slice(&matrix.values))?;
        }
        file.sync_all()
    }

    fn read(&mut self, path: &Path) -> io::Result<()> {
        let mut file = File::open(path)?;
        let read =
            |matrix: &mut Matrix| file.read_exact(bytemuck::cast_slice_mut(&mut matrix.values));
        [&mut self.original, &mut self.quantized].into_iter().try_for_each(read)
    }
}

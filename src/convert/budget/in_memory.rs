//! The budget for a model in memory, whose caller has measured its weights.

use super::knapsack::{self, Offer};
use super::survey::Sample;
use crate::block::ScaleRule;
use crate::convert::Recipe;
use crate::error::{Result, ensure};
use crate::tensor::Format;

/// The formats that both transformers and vLLM load, from the narrowest.
const FORMATS: [Format; 3] = [Format::MXFP4, Format::NVFP4, Format::MXFP8_E4M3];

/// What the budget knows of one weight.
#[derive(Debug)]
#[doc(hidden)]
pub struct MeasuredWeight {
    pub len: usize,
    /// Some of its rows, each padded to whole blocks.
    pub sample: Vec<f32>,
    pub amax: f32,
    /// The loss per unit of relative error power.
    pub sensitivity: f64,
}

/// A format for each group of weights, none narrower than `narrowest`, so that they and `fixed_bytes`
/// fit in `bytes` with the least loss.
pub fn mix_formats(
    narrowest: Format,
    groups: &[Vec<MeasuredWeight>],
    fixed_bytes: u64,
    bytes: u64,
) -> Result<Vec<Format>> {
    let wider =
        FORMATS.into_iter().filter(|format| format.bits_per_weight() > narrowest.bits_per_weight());
    let formats: Vec<_> = [narrowest].into_iter().chain(wider).collect();
    let size = |group: &[MeasuredWeight], format: Format| -> u64 {
        let of_weight = |weight: &MeasuredWeight| {
            (weight.len as f64 * format.bits_per_weight() / 8.0).ceil() as u64
        };
        group.iter().map(of_weight).sum()
    };
    let smallest = fixed_bytes + groups.iter().map(|group| size(group, narrowest)).sum::<u64>();
    ensure!(
        smallest <= bytes,
        InvalidArgument,
        "the model does not fit in {bytes} bytes; the smallest possible takes {smallest}"
    );

    let recipe = Recipe::new(narrowest).scale_rule(ScaleRule::Mse);
    let offer = |group: &[MeasuredWeight], format: Format| {
        let loss = |MeasuredWeight { sample, amax, sensitivity, .. }: &MeasuredWeight| {
            let sample = Sample { values: sample.clone(), importances: None, amax: *amax };
            Ok(sensitivity * sample.error(recipe.method(format.into()))?)
        };
        let loss = group.iter().map(loss).sum::<Result<f64>>()?;
        Ok(Offer { bytes: size(group, format) - size(group, narrowest), loss })
    };
    let offers =
        groups.iter().map(|group| formats.iter().map(|&format| offer(group, format)).collect());
    let picks = knapsack::pick(&offers.collect::<Result<Vec<_>>>()?, 0..=bytes - smallest);
    Ok(picks.into_iter().map(|pick| formats[pick]).collect())
}

//! AWQ-style smoothing: per-channel scales that multiply a projection's weights, and whose inverses
//! are folded into the preceding norm or projection. `layer_fit` applies them before GPTQ.
//!
//! The model's function stays the same, but a block's error is shared by all its channels, and
//! costs more in those with large activations. So their weights grow, and large weights shrink.

use super::fisher::Fisher;
use super::fitting::Fitting;
use crate::error::Result;
use crate::model::linear::Linear;
use crate::model::matrix::Matrix;
use crate::model::sublayer::{Branch, Sublayer};

/// The smoothing scales of an output projection stay between `1 / OUTPUT_RANGE` and this.
pub const OUTPUT_RANGE: f32 = 6.0;

/// Weight statistics over all branches of a sublayer.
pub(super) struct Magnitudes {
    /// For each channel of the residual stream, the sum of the squares of the weights that read it.
    squares: Vec<f32>,
    /// For each channel of the residual stream, the largest magnitude of the weights that read it.
    largest: Vec<f32>,
    /// The largest magnitude in the output projections.
    pub output_amax: f32,
}

impl Magnitudes {
    pub fn of(fitting: &Fitting<'_, '_>, sublayer: &Sublayer) -> Result<Self> {
        let len = fitting.network.weights.architecture.hidden_size;
        let mut magnitudes =
            Self { squares: vec![0.0; len], largest: vec![0.0; len], output_amax: 0.0 };
        for branch in &sublayer.branches {
            fitting.gemm.monitor.advance(0)?;
            let Branch { inputs, output } = fitting.network.branch(branch)?;
            magnitudes.output_amax = magnitudes.output_amax.max(output.weight.amax());
            for column in inputs.iter().flat_map(|linear| linear.weight.values.chunks(len)) {
                let each = magnitudes.squares.iter_mut().zip(&mut magnitudes.largest).zip(column);
                for ((squares, largest), value) in each {
                    (*squares, *largest) = (*squares + value * value, largest.max(value.abs()));
                }
            }
        }
        Ok(magnitudes)
    }

    /// The largest magnitude in the input projections, once they are scaled.
    pub fn input_amax(&self, scales: &[f32]) -> f32 {
        self.largest.iter().zip(scales).map(|(amax, scale)| amax * scale.abs()).fold(0.0, f32::max)
    }
}

/// Divides the norm's weight by the smoothing scales, and multiplies the routers' weights by them.
/// Returns the scales, which the caller must multiply the input projections by.
pub(super) fn smooth_inputs(
    fitting: &mut Fitting<'_, '_>,
    sublayer: &Sublayer,
    magnitudes: &Magnitudes,
    normed: &Matrix,
) -> Result<Vec<f32>> {
    let mut projections = sublayer.branches.iter().flat_map(|branch| &branch.inputs);
    let routers =
        sublayer.router.iter().map(|router| &router.linear).chain(&sublayer.shared_router);
    let can_fold = projections.all(|reader| fitting.method(reader).is_some())
        && routers.clone().all(|router| fitting.can_rescale(&router.stored.weight));
    let Some(norm) =
        sublayer.norm.as_ref().filter(|norm| can_fold && fitting.can_rescale(&norm.stored))
    else {
        return Ok(vec![1.0; normed.rows()]);
    };

    let quantizes_activations = fitting.quantizes_activations(&sublayer.branches[0].inputs[0]);
    let wanted =
        channel_scales(&normed.row_squares(|_| 1.0), &magnitudes.squares, quantizes_activations);
    let mut stored: Vec<_> =
        norm.weight.iter().zip(wanted).map(|(weight, scale)| weight / scale).collect();
    fitting.rescale(&norm.stored, &mut stored)?;
    // The scale that the rounded norm really has keeps the model's function exact.
    let ratio = |(&old, &new): (&f32, &f32)| if old == 0.0 || new == 0.0 { 1.0 } else { old / new };
    let scales: Vec<_> = norm.weight.iter().zip(&stored).map(ratio).collect();
    for router in routers {
        let mut weight = router.weight.clone();
        weight.scale_rows(&scales);
        fitting.rescale(&router.stored.weight, &mut weight.values)?;
    }
    Ok(scales)
}

/// Multiplies the output projection by smoothing scales, and divides the last input projection
/// (value or up) by them. `activity` is the sum of squared activations of each channel between.
/// `fisher` is that of the values. Returns the output projection's scales.
pub(super) fn smooth_output(
    fitting: &mut Fitting<'_, '_>,
    sublayer: &Sublayer,
    branch: &mut Branch<Linear>,
    activity: &[f32],
    fisher: &mut Fisher,
) -> Result<Vec<f32>> {
    let source = branch.inputs.last_mut().expect("it has some");
    let output = &mut branch.output;
    let can_fold =
        [&*source, &*output].iter().all(|linear| fitting.method(&linear.stored).is_some())
            && source.stored.bias.iter().all(|bias| fitting.can_rescale(bias));
    let sources = sublayer.combination.linear_sources(source.weight.columns(), activity.len());
    let Some(sources) = sources.filter(|_| can_fold) else { return Ok(vec![1.0; activity.len()]) };

    let by_source = |values: &[f32]| {
        let mut sums = vec![0.0; source.weight.columns()];
        sources.iter().zip(values).for_each(|(&source, value)| sums[source] += value);
        sums
    };
    let activity = by_source(activity);
    let squares = by_source(&output.weight.row_squares(|_| 1.0));
    let mut scales =
        channel_scales(&activity, &squares, fitting.quantizes_activations(&output.stored));
    scales.iter_mut().for_each(|scale| *scale = scale.clamp(OUTPUT_RANGE.recip(), OUTPUT_RANGE));

    source.weight.scale_columns(|channel| scales[channel].recip());
    fisher.rescale(&scales);
    if let Some((bias, stored)) = source.bias.as_mut().zip(source.stored.bias.as_ref()) {
        bias.iter_mut().zip(&scales).for_each(|(bias, scale)| *bias /= scale);
        fitting.rescale(stored, bias)?;
    }
    let scales: Vec<_> = sources.iter().map(|&source| scales[source]).collect();
    output.weight.scale_rows(&scales);
    Ok(scales)
}

/// The inputs of a projection whose weights have been multiplied by `scales`.
pub(super) fn divided(mut inputs: Matrix, scales: &[f32]) -> Matrix {
    inputs.scale_rows(&scales.iter().map(|scale| scale.recip()).collect::<Vec<_>>());
    inputs
}

/// The smoothing scale of each channel's weights, given the sums of the squares of its inputs and
/// of its weights. Where activations are quantized too, the exponents are near the 1/4 that shares
/// the error evenly between the two sides.
pub fn channel_scales(activity: &[f32], squares: &[f32], quantizes_activations: bool) -> Vec<f32> {
    let relative = |values: &[f32]| {
        let mut sorted = values.to_vec();
        sorted.sort_by(f32::total_cmp);
        let median = sorted[sorted.len() / 2].max(f32::MIN_POSITIVE);
        values.iter().map(|value| (value / median).clamp(1e-2, 1e3)).collect::<Vec<_>>()
    };
    let (activity_exponent, size_exponent) =
        if quantizes_activations { (0.25, 0.2) } else { (0.2, 0.1) };
    let each = relative(activity).into_iter().zip(relative(squares));
    each.map(|(activity, size)| activity.powf(activity_exponent) / size.powf(size_exponent))
        .collect()
}

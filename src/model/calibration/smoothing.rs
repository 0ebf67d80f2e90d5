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
    gradients: &[f32],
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
    let gradients = quantizes_activations.then_some(gradients);
    let wanted = channel_scales(&normed.row_squares(|_| 1.0), &magnitudes.squares, gradients);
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
/// (value or up) by them. `activity` and `gradients` are sums of squares for each channel between.
/// Returns the output projection's scales.
pub(super) fn smooth_output(
    fitting: &mut Fitting<'_, '_>,
    sublayer: &Sublayer,
    branch: &mut Branch<Linear>,
    activity: &[f32],
    gradients: &[f32],
    source_fisher: &mut Fisher,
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
    let gradients = by_source(gradients);
    let gradients = fitting.quantizes_activations(&output.stored).then_some(&*gradients);
    let mut scales = channel_scales(&activity, &squares, gradients);
    scales.iter_mut().for_each(|scale| *scale = scale.clamp(OUTPUT_RANGE.recip(), OUTPUT_RANGE));

    source.weight.scale_columns(|channel| scales[channel].recip());
    source_fisher.rescale(&scales);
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
/// of its weights.
///
/// Inputs that engines round come with the sums of the squares of their `gradients`, which tell
/// better than the weights what an error in each costs. The exponents of 1/4 then make that cost
/// least. Gradients that were not measured are zero or empty.
pub fn channel_scales(activity: &[f32], squares: &[f32], gradients: Option<&[f32]>) -> Vec<f32> {
    let relative = |values: &[f32]| {
        let mut sorted = values.to_vec();
        sorted.sort_by(f32::total_cmp);
        let median = sorted[sorted.len() / 2].max(f32::MIN_POSITIVE);
        values.iter().map(|value| (value / median).clamp(1e-2, 1e3)).collect::<Vec<_>>()
    };
    let (activity_exponent, sizes, size_exponent) = match gradients {
        Some(gradients) if gradients.iter().sum::<f32>().is_normal() => (0.25, gradients, 0.25),
        Some(_) => (0.25, squares, 0.2),
        None => (0.15, squares, 0.1),
    };
    let each = relative(activity).into_iter().zip(relative(sizes));
    each.map(|(activity, size)| activity.powf(activity_exponent) / size.powf(size_exponent))
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rounded_inputs_go_by_their_gradients_if_those_tell_anything() {
        let scales =
            |gradients| channel_scales(&[1.0, 1.0, 81.0], &[1.0, 32.0, 1.0], Some(gradients));
        assert_eq!(scales(&[16.0, 1.0, 1.0]), [0.5, 1.0, 3.0]);
        for gradients in [&[][..], &[0.0; 3], &[1.0, f32::NAN, 1.0], &[f32::INFINITY; 3]] {
            assert_eq!(scales(gradients), [1.0, 0.5, 3.0]);
        }
    }
}

//! Calibrating half a layer: balancing its channels, then fitting each projection in turn.
//!
//! Two residual streams run side by side, the original's and the quantized model's. Each
//! projection is fitted on the quantized model's inputs, toward the original's outputs, so that
//! it also makes up for what earlier ones lost.

use super::job::{Job, Replacement};
use super::layer::{Half, Linear};
use super::matrix::{Matrix, for_columns, gram, mean_square, product, row_mean_squares};
use super::regression::Regression;
use super::rounding::round;
use super::streams::Streams;
use crate::error::{Locate, Result};
use crate::tensor::ErrorStats;

/// Quantizes `half`, and advances both streams through it. `source_of` gives, for each input of
/// its output projection, the output of its last input projection that passes into it.
pub(super) fn fit<const N: usize>(
    job: &mut Job<'_, '_>,
    half: &Half<N>,
    streams: &mut Streams,
    combine: impl Fn([Matrix; N]) -> Matrix,
    source_of: impl Fn(usize) -> usize,
) -> Result<()> {
    let normed = half.norm.apply(&streams.original);
    let projected = half.project(&normed);
    job.monitor.advance(0)?;
    let combined = combine(projected);
    half.output.add_to(&mut streams.original, &combined);
    job.monitor.advance(1)?;

    let mut own = half.clone();
    if job.quantizer(&own.inputs[N - 1]).is_some() && job.quantizer(&own.output).is_some() {
        balance_output(job, &mut own, &row_mean_squares(&combined), source_of)?;
    }
    drop(combined);
    let teachers = own.inputs.clone();
    if own.inputs.iter().all(|linear| job.quantizer(linear).is_some()) {
        balance_inputs(job, &mut own, &row_mean_squares(&normed))?;
    }

    let own_normed = own.norm.apply(&streams.quantized);
    let (moments, cross) = (gram(&own_normed), product(own_normed.as_ref(), normed.transpose()));
    let correlations = teachers.map(|teacher| product(cross.as_ref(), teacher.weight.as_ref()));
    drop(normed);
    fit_projections(job, &mut own.inputs, &moments, &correlations)?;
    job.monitor.advance(1)?;

    let mut combined = combine(own.project(&own_normed));
    job.monitor.advance(1)?;
    // The next norm divides each token by its length, so that is the unit in which errors count.
    let weights: Vec<_> = (0..combined.ncols())
        .map(|token| {
            (mean_square(streams.original.col_as_slice(token)) + own.norm.epsilon).sqrt().recip()
        })
        .collect();
    let (mut missing, bias) =
        (&streams.original - &streams.quantized, own.output.bias.as_deref().unwrap_or_default());
    for_columns(&mut missing, |_, values| {
        values.iter_mut().zip(bias).for_each(|(value, bias)| *value -= bias)
    });
    scale_columns(&mut missing, |token| weights[token]);
    scale_columns(&mut combined, |token| weights[token]);
    let correlation = product(combined.as_ref(), missing.transpose());
    fit_projections(job, std::array::from_mut(&mut own.output), &gram(&combined), &[correlation])?;
    scale_columns(&mut combined, |token| weights[token].recip());
    own.output.add_to(&mut streams.quantized, &combined);
    job.monitor.advance(1)
}

/// Replaces the weights of projections that share their inputs by quantized ones.
fn fit_projections<const N: usize>(
    job: &mut Job<'_, '_>,
    linears: &mut [Linear; N],
    moments: &Matrix,
    correlations: &[Matrix; N],
) -> Result<()> {
    let mut ideals = Vec::new();
    for (linear, correlation) in linears.iter_mut().zip(correlations) {
        let Some(quantizer) = job.quantizer(linear) else { continue };
        job.monitor.advance(0)?;
        let block_len = quantizer.encoder(|| 1.0)?.format.len;
        let regression = Regression::new(moments, block_len).in_tensor(&linear.name)?;
        ideals.push((
            regression.solve(moments, &linear.weight, correlation),
            regression,
            quantizer,
            linear,
        ));
    }
    // Engines fuse these projections, so they share NVFP4's factor.
    let amax = ideals.iter().fold(0.0_f32, |amax, (ideal, ..)| amax.max(ideal.norm_max()));
    for (ideal, regression, quantizer, linear) in ideals {
        let encoder = quantizer.encoder(|| amax)?;
        job.monitor.advance(0)?;
        let tensor = round(&ideal, &regression, &encoder)?;
        let (decoded, mut error) = (tensor.dequantize::<f32>(), ErrorStats::default());
        for (output, row) in
            decoded.as_slice().expect("in standard layout").chunks(ideal.nrows()).enumerate()
        {
            error = error + ErrorStats::of_slices(linear.weight.col_as_slice(output), row);
            linear.weight.col_as_slice_mut(output).copy_from_slice(row);
        }
        job.replace(&format!("{}.weight", linear.name), Replacement::Blocks(tensor, error))?;
    }
    Ok(())
}

/// Moves a scale for each channel from the norm into the projections that follow it.
fn balance_inputs<const N: usize>(
    job: &mut Job<'_, '_>,
    half: &mut Half<N>,
    activity: &[f32],
) -> Result<()> {
    let mut sizes = vec![0.0; activity.len()];
    for linear in &half.inputs {
        sizes
            .iter_mut()
            .zip(row_mean_squares(&linear.weight))
            .for_each(|(size, own)| *size += own * linear.weight.ncols() as f32);
    }
    let wanted = half
        .norm
        .weight
        .iter()
        .zip(channel_scales(activity, &sizes))
        .map(|(weight, scale)| weight / scale);
    let stored = job.replace_dense(&half.norm.name, wanted.collect())?;
    // The scale that the rounded norm really has keeps the model's function exact.
    let scales: Vec<_> = half
        .norm
        .weight
        .iter()
        .zip(&stored)
        .map(|(old, new)| if *new == 0.0 { 1.0 } else { old / new })
        .collect();
    half.norm.weight = stored;
    half.inputs.iter_mut().for_each(|linear| scale_rows(&mut linear.weight, &scales));
    Ok(())
}

/// Moves a scale for each channel from the last input projection into the output projection.
fn balance_output<const N: usize>(
    job: &mut Job<'_, '_>,
    half: &mut Half<N>,
    activity: &[f32],
    source_of: impl Fn(usize) -> usize,
) -> Result<()> {
    let source = &mut half.inputs[N - 1];
    let by_source = |values: &[f32]| {
        let mut sums = vec![0.0; source.weight.ncols()];
        values.iter().enumerate().for_each(|(channel, value)| sums[source_of(channel)] += value);
        sums
    };
    let scales =
        channel_scales(&by_source(activity), &by_source(&row_mean_squares(&half.output.weight)));
    scale_columns(&mut source.weight, |output| scales[output].recip());
    if let Some(bias) = &mut source.bias {
        let wanted = bias.iter().zip(&scales).map(|(bias, scale)| bias / scale).collect();
        *bias = job.replace_dense(&format!("{}.bias", source.name), wanted)?;
    }
    let spread: Vec<_> = (0..activity.len()).map(|channel| scales[source_of(channel)]).collect();
    scale_rows(&mut half.output.weight, &spread);
    Ok(())
}

/// What to multiply each channel's weights by. A block's error is shared by all its weights, and
/// costs as much as its channel is active, so active channels grow and large ones shrink.
/// The powers are measured.
fn channel_scales(activity: &[f32], weight_sizes: &[f32]) -> Vec<f32> {
    let relative = |values: &[f32]| {
        let mut sorted = values.to_vec();
        sorted.sort_by(f32::total_cmp);
        let median = sorted[sorted.len() / 2].max(f32::MIN_POSITIVE);
        values.iter().map(|value| (value / median).clamp(1e-2, 1e3)).collect::<Vec<_>>()
    };
    relative(activity)
        .iter()
        .zip(relative(weight_sizes))
        .map(|(activity, size)| activity.powf(0.2) / size.powf(0.1))
        .collect()
}

fn scale_rows(matrix: &mut Matrix, scales: &[f32]) {
    for_columns(matrix, |_, values| {
        values.iter_mut().zip(scales).for_each(|(value, scale)| *value *= scale)
    });
}

fn scale_columns(matrix: &mut Matrix, scale_of: impl Fn(usize) -> f32 + Sync) {
    for_columns(matrix, |column, values| {
        let scale = scale_of(column);
        values.iter_mut().for_each(|value| *value *= scale);
    });
}

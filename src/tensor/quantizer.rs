//! [`Quantizer`]: round-to-nearest (RTN) quantization of a dense array to an [`MxTensor`], with the
//! choice of scale rule, rounding and block axis.

use ndarray::{ArrayRef, ArrayViewD, Axis, Dimension};

use super::amax::{finite_amax, view_amax};
use super::mx_tensor::checked_axis;
use super::panels::{lines, narrowed, padded_size, panels, read_run};
use super::{Format, MxTensor, panels, stored_order, times};
use crate::block::{Encoder, ScaleRule, TensorFactor, nvfp4_global_scale};
use crate::element::{Float, Overflow, Rounding};
use crate::error::{Result, ensure, error};
use crate::kernel::Backend;

/// The options for turning dense values into blocks.
///
/// Any array or view of any [`Float`] will do. The result is the same bytes for any strides,
/// instruction set and number of threads. Large arrays use the current rayon pool. A NaN or an
/// infinity makes its block NaN.
///
/// ```
/// use microscale::ndarray::{Array, Axis};
/// use microscale::{Format, Quantizer, ScaleRule};
///
/// let weights = Array::from_shape_fn((64, 3), |(row, _)| if row < 32 { 0.7_f32 } else { -50.0 });
/// let quantizer = Quantizer::new(Format::MXFP4).scale_rule(ScaleRule::Mse).block_axis(Axis(0));
/// let dense = quantizer.quantize(&weights)?.dequantize::<f32>();
/// assert_eq!((dense[[0, 0]], dense[[32, 0]]), (0.75, -48.0));
/// # Ok::<(), microscale::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Quantizer {
    encoder: Encoder,
    block_axis: Option<Axis>,
    tensor_amax: Option<f32>,
    position: u64,
}

impl Quantizer {
    /// A quantizer with the format's default scale rule, ties to even, saturation, and blocks along
    /// the last axis.
    pub const fn new(format: Format) -> Self {
        Self {
            encoder: Encoder::new(format.0, None),
            block_axis: None,
            tensor_amax: None,
            position: 0,
        }
    }

    /// Replaces the format's default rule: [`ScaleRule::Floor`] for MX, and for NVFP4 the formula
    /// of NVIDIA's ModelOpt, to which the scale search, [`ScaleRule::Mse`], is the only
    /// alternative.
    pub const fn scale_rule(mut self, rule: ScaleRule) -> Self {
        self.encoder.rule = Some(rule);
        self
    }

    /// How elements are rounded. It does not change the scales.
    pub const fn rounding(mut self, rounding: Rounding) -> Self {
        self.encoder.rounding = rounding;
        self
    }

    /// Where the values stand in a larger whole, counted in elements of whole blocks; 0 by default.
    ///
    /// [Stochastic](Rounding::Stochastic) rounding draws by position. So pieces that are quantized
    /// one by one share their noise unless each is given its own, and then equal the whole.
    ///
    /// ```
    /// use microscale::element::Rounding;
    /// use microscale::ndarray::Array;
    /// use microscale::{Format, Quantizer};
    ///
    /// let quantizer = Quantizer::new(Format::MXFP4).rounding(Rounding::Stochastic { seed: 1 });
    /// let whole = quantizer.quantize(&Array::from_elem((2, 32), 1.25_f32))?;
    /// let (mut elements, mut scales) = ([0; 16], [0; 1]);
    /// quantizer.position(32).quantize_slice(&[1.25_f32; 32], &mut elements, &mut scales)?;
    /// assert_eq!(elements, whole.element_bytes()[16..]);
    /// assert_ne!(elements, whole.element_bytes()[..16]);
    /// # Ok::<(), microscale::Error>(())
    /// ```
    pub const fn position(mut self, position: u64) -> Self {
        self.position = position;
        self
    }

    /// What elements beyond their type's range become.
    pub const fn overflow(mut self, overflow: Overflow) -> Self {
        self.encoder.overflow = overflow;
        self
    }

    /// The axis that blocks run along: the one that a product will contract.
    pub const fn block_axis(mut self, axis: Axis) -> Self {
        self.block_axis = Some(axis);
        self
    }

    /// The magnitude that NVFP4's global scale is chosen for, instead of the input's largest.
    /// Tensors that an engine fuses need one global scale, and so one value here. Other formats
    /// ignore it.
    pub const fn tensor_amax(mut self, amax: f32) -> Self {
        self.tensor_amax = Some(amax);
        self
    }

    /// Quantizes into new storage.
    ///
    /// # Errors
    ///
    /// If the array lacks the block axis, or the options do not fit the format.
    pub fn quantize<T: Float, D: Dimension>(&self, values: &ArrayRef<T, D>) -> Result<MxTensor> {
        let mut tensor = MxTensor::from_planes(Format(self.encoder.format), &[0], [], [])?;
        self.quantize_into(values, &mut tensor)?;
        Ok(tensor)
    }

    /// Replaces `tensor`, whatever its format and shape, and reuses its storage unless that is
    /// shared or too small.
    ///
    /// # Errors
    ///
    /// As [`quantize`](Self::quantize). The tensor is then unchanged.
    pub fn quantize_into<T: Float, D: Dimension>(
        &self,
        values: &ArrayRef<T, D>,
        tensor: &mut MxTensor,
    ) -> Result<()> {
        self.quantize_view(values.view().into_dyn(), tensor)
    }

    /// Quantizes under the caller's scales, in place of any rule's.
    ///
    /// `scales` has one code for each block, in [stored order](MxTensor::scale_bytes).
    /// `global_scale` is NVFP4's, and [`TensorFactor::ONE`] for an MX format. It runs on the scalar
    /// codec.
    ///
    /// ```
    /// use microscale::element::E8M0;
    /// use microscale::ndarray::Array;
    /// use microscale::{Format, Quantizer, TensorFactor};
    ///
    /// let weights = Array::from_elem((2, 32), 7.0_f32);
    /// let scales = [0.5, 2.0].map(|scale| E8M0::from_f32(scale).to_bits());
    /// let tensor = Quantizer::new(Format::MXFP4).quantize_under(&weights, &scales, TensorFactor::ONE)?;
    /// let rounded = tensor.dequantize::<f32>();
    /// assert_eq!((rounded[[0, 0]], rounded[[1, 0]]), (3.0, 8.0));
    /// # Ok::<(), microscale::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// If the array lacks the block axis, if the scales are not one for each block, or if a scale
    /// is negative or the global scale is not positive.
    pub fn quantize_under<T: Float, D: Dimension>(
        &self,
        values: &ArrayRef<T, D>,
        scales: &[u8],
        global_scale: TensorFactor,
    ) -> Result<MxTensor> {
        let format = self.format();
        let values = values.view().into_dyn();
        check_given(format, scales, global_scale)?;
        let mut tensor =
            MxTensor::from_planes(format, &[0], [], [])?.with_factors([global_scale])?;
        tensor.block_axis = checked_axis(values.shape(), self.block_axis)?;
        tensor.shape = values.shape().to_vec();
        let (_, blocks) = tensor.plane_sizes();
        ensure!(
            scales.len() == blocks,
            Shape,
            "{format} of shape {:?} takes {blocks} scales, not {}",
            tensor.shape,
            scales.len()
        );
        let mut jobs = self.jobs(values, &mut tensor);
        let places = jobs.iter_mut().flat_map(|job| &mut *job.scales);
        places.zip(scales).for_each(|(place, &scale)| *place = scale);
        panels::run(jobs, |scratch, job| {
            let run = read_run(&job.panel, format.block_len(), scratch);
            self.encoder.quantize_under(global_scale, run, job.position, job.elements, job.scales);
        });
        Ok(tensor)
    }

    /// Quantizes one row into planes that the caller owns, without allocating or starting
    /// threads, and returns the global scale to decode it with. For stochastic rounding, give each
    /// call its [`position`](Self::position).
    ///
    /// ```
    /// use microscale::{Format, Quantizer};
    ///
    /// let (format, mut elements, mut scales) = (Format::MXFP4, [0; 16], [0; 1]);
    /// let quantizer = Quantizer::new(format);
    /// let global_scale = quantizer.quantize_slice(&[12.0, -3.0], &mut elements, &mut scales)?;
    /// assert_eq!((elements[0], scales[0]), (0xB7, 0x80));
    ///
    /// let mut values = [0.0_f32; 2];
    /// format.dequantize_slice(&elements, &scales, global_scale, &mut values)?;
    /// assert_eq!(values, [12.0, -3.0]);
    /// # Ok::<(), microscale::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// If the planes do not have the [sizes](Format::plane_sizes) for `values`, or the options
    /// do not fit the format.
    pub fn quantize_slice<T: Float>(
        &self,
        values: &[T],
        elements: &mut [u8],
        scales: &mut [u8],
    ) -> Result<TensorFactor> {
        Format(self.encoder.format).check_row(values.len(), elements, scales)?;
        let encoder = self.encoder(|| finite_amax(values))?;
        Backend::current().quantize(&encoder, T::erase(values), self.position, elements, scales);
        Ok(TensorFactor::Multiply(encoder.global_scale))
    }

    pub(crate) fn format(&self) -> Format {
        Format(self.encoder.format)
    }

    /// Whether nothing is set but its format and the magnitude for its global scale.
    pub(crate) fn has_only_usual_options(&self) -> bool {
        self.encoder == Encoder::new(self.encoder.format, None) && self.block_axis.is_none()
    }

    /// The encoder for a tensor, whose largest magnitude is only asked for if it is needed.
    pub(crate) fn encoder(&self, amax: impl FnOnce() -> f32) -> Result<Encoder> {
        let format = self.format();
        let rule = self.encoder.rule.unwrap_or(ScaleRule::Mse);
        ensure!(
            format.is_mx() || rule == ScaleRule::Mse,
            InvalidArgument,
            "scale rule `{rule}` is for power-of-two scales; {format} takes `mse`, or no rule"
        );
        if !format.has_global_scale() {
            return Ok(self.encoder);
        }
        let amax = self.tensor_amax.unwrap_or_else(amax);
        ensure!(
            amax.is_finite() && amax >= 0.0,
            InvalidArgument,
            "tensor_amax must be finite and not negative, but is {amax}"
        );
        Ok(Encoder { global_scale: nvfp4_global_scale(amax), ..self.encoder })
    }

    fn quantize_view<T: Float>(
        &self,
        values: ArrayViewD<'_, T>,
        tensor: &mut MxTensor,
    ) -> Result<()> {
        let block_axis = checked_axis(values.shape(), self.block_axis)?;
        let encoder = self.encoder(|| view_amax(values.view()))?;
        let format = encoder.format;
        (tensor.format, tensor.block_axis) = (Format(format), block_axis);
        values.shape().clone_into(&mut tensor.shape);
        tensor.global_scales = vec![TensorFactor::Multiply(encoder.global_scale)];

        panels::run(self.jobs(values, tensor), |scratch, job| {
            let Job { panel, position, elements, scales } = job;
            if let Some(lines) = lines(&panel)
                && Backend::current().quantize_columns(
                    &encoder,
                    T::erase(&[]),
                    &lines,
                    elements,
                    scales,
                )
            {
                return;
            }
            let mut first = 0;
            for part in narrowed(&panel) {
                let run = read_run(&part, format.len, scratch);
                let blocks = first..first + run.len().div_ceil(format.len);
                let position = position.wrapping_add((first * format.len) as u64);
                first = blocks.end;
                let elements = &mut elements[times(blocks.clone(), format.element_bytes())];
                Backend::current().quantize(
                    &encoder,
                    T::erase(run),
                    position,
                    elements,
                    &mut scales[blocks],
                );
            }
        });
        Ok(())
    }

    /// Shares the values out, with the planes of a tensor that has their shape.
    fn jobs<'v, 't, T>(
        &self,
        values: ArrayViewD<'v, T>,
        tensor: &'t mut MxTensor,
    ) -> Vec<Job<'v, 't, T>> {
        let format = tensor.format;
        let order = stored_order(values.ndim(), tensor.block_axis);
        let (element_bytes, blocks) = tensor.plane_sizes();
        let mut elements = tensor.elements.overwrite(element_bytes);
        let mut scales = tensor.scales.overwrite(blocks);
        let mut position = self.position;
        let job = |panel: ArrayViewD<'v, T>| {
            let (rows, padded_len) = padded_size(&panel, format.block_len());
            let (element_bytes, blocks) = format.plane_sizes(rows * padded_len);
            let elements = elements.split_off_mut(..element_bytes).expect("panels fill the plane");
            let scales = scales.split_off_mut(..blocks).expect("panels fill the plane");
            let job = Job { panel, position, elements, scales };
            position = position.wrapping_add((rows * padded_len) as u64);
            job
        };
        panels(values.permuted_axes(order)).into_iter().map(job).collect()
    }
}

/// One thread's share: values, the position of the first, and the planes that they go to.
struct Job<'v, 't, T> {
    panel: ArrayViewD<'v, T>,
    position: u64,
    elements: &'t mut [u8],
    scales: &'t mut [u8],
}

fn check_given(format: Format, scales: &[u8], global_scale: TensorFactor) -> Result<()> {
    let multiplier = global_scale.apply(1.0);
    ensure!(
        multiplier > 0.0 && multiplier.is_finite(),
        InvalidArgument,
        "{global_scale:?} is not a positive global scale factor"
    );
    let is_negative = |&code: &u8| format.scale_type().value(code.into()) < 0.0;
    if let Some(block) = scales.iter().position(is_negative) {
        return Err(error!(InvalidArgument, "the scale of block {block} is negative"));
    }
    Ok(())
}

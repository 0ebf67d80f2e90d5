//! What fitting a layer is asked for, and what it makes.

use std::io;
use std::io::Read;
use std::io::Write;

use crate::block::nvfp4_global_scale;
use crate::checkpoint::decode::scalars::{cast_floats, with_float};
use crate::container::{Dtype, Scalar};
use crate::error::Result;
use crate::family::Run;
use crate::model::gemm::Gemm;
use crate::model::inputs::InputRounding;
use crate::model::matrix::Matrix;
use crate::model::network::Network;
use crate::model::weights::{Projection, Slice};
use crate::tensor::{ErrorStats, Format, MxTensor, Quantizer};

/// What the output does with a tensor of the source.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Treatment {
    Quantize {
        quantizer: Quantizer,
        /// Whether engines will round its inputs to the same format.
        rounds_inputs: bool,
    },
    /// It is written as plain values of this type, which may be others than the source's.
    Dense(Dtype),
    /// Its bytes are copied, or it is left out.
    Fixed,
}

/// All that fitting a layer has made, to be written in place of the source's values.
#[derive(Default)]
pub(crate) struct LayerResult {
    pub fitted: Vec<Fitted>,
    pub rescaled: Vec<Rescaled>,
    /// The experts that had too few tokens of their own.
    pub starved: usize,
}

pub(crate) struct Fitted {
    /// The stored rows that it stands for, which are of one tensor.
    pub runs: Vec<Run>,
    pub tensor: MxTensor,
    pub error: ErrorStats,
    /// NVFP4's, as a multiplier, if the inputs are rounded to that.
    pub input_global_scale: Option<f32>,
}

pub(crate) struct Rescaled {
    pub runs: Vec<Run>,
    /// The output's type holds them exactly.
    pub values: Vec<f32>,
}

pub(super) struct Fitting<'a, 'm> {
    pub network: &'a Network<'a>,
    /// One for each tensor of the source.
    pub treatments: &'a [Treatment],
    pub gemm: Gemm<'a, 'm>,
    pub result: LayerResult,
}

impl Fitting<'_, '_> {
    pub fn treatment(&self, slice: &Slice) -> Treatment {
        self.treatments[slice.tensor()]
    }

    /// `None` for a projection that is not quantized.
    pub fn quantizer(&self, projection: &Projection) -> Option<Quantizer> {
        match self.treatment(&projection.weight) {
            Treatment::Quantize { quantizer, .. } => Some(quantizer),
            Treatment::Dense(_) | Treatment::Fixed => None,
        }
    }

    pub fn rounds_inputs(&self, projection: &Projection) -> bool {
        matches!(
            self.treatment(&projection.weight),
            Treatment::Quantize { rounds_inputs: true, .. }
        )
    }

    /// What engines will do to the inputs of a projection, of which `amax` is the largest.
    pub fn input_rounding(&self, projection: &Projection, amax: f32) -> Option<InputRounding> {
        let format =
            self.quantizer(projection).filter(|_| self.rounds_inputs(projection))?.format();
        let global_scale = (format == Format::NVFP4).then(|| nvfp4_global_scale(amax));
        Some(InputRounding::blocks(format, None, global_scale))
    }

    pub fn can_rescale(&self, slice: &Slice) -> bool {
        matches!(self.treatment(slice), Treatment::Dense(_))
    }

    /// Replaces dense values, and rounds them to what will be stored.
    pub fn rescale(&mut self, slice: &Slice, values: &mut [f32]) -> Result<()> {
        let tensor = self.network.weights.behind(slice);
        let offset = slice.view.offset;
        let mut stored: Vec<_> = values.iter().map(|value| value - offset).collect();
        let dtype = match self.treatment(slice) {
            Treatment::Dense(written) if written.bytes(1) <= 2 => written,
            // What an engine needs widened may be narrowed again by a later conversion.
            _ => tensor.dtype().unwrap_or(Scalar::BF16.into()),
        };
        with_float!(dtype, Stored => {
            let mut narrow = vec![Stored::default(); stored.len()];
            tensor.blame(cast_floats(&stored, &mut narrow).and_then(|()| cast_floats(&narrow, &mut stored)))?;
        });
        values.iter_mut().zip(&stored).for_each(|(value, stored)| *value = stored + offset);
        self.result.rescaled.push(Rescaled { runs: slice.runs(), values: stored });
        Ok(())
    }
}

/// The residual streams of the original and of the quantized model.
pub(crate) struct Streams {
    pub(super) original: Matrix,
    pub(super) quantized: Matrix,
}

impl Streams {
    pub fn write_to(&self, to: &mut impl Write) -> io::Result<()> {
        let write = |matrix: &Matrix| to.write_all(bytemuck::cast_slice(&matrix.values));
        [&self.original, &self.quantized].into_iter().try_for_each(write)
    }

    pub(super) fn read_from(from: &mut impl Read, len: usize, tokens: usize) -> io::Result<Self> {
        let mut read = || {
            let mut matrix = Matrix::zeros(len, tokens);
            from.read_exact(bytemuck::cast_slice_mut(&mut matrix.values)).map(|()| matrix)
        };
        Ok(Self { original: read()?, quantized: read()? })
    }
}

//! [`Quantized`]: the codes and scales that calibration has chosen for one matrix.

use rayon::prelude::*;

use super::fitting::Treatment;
use crate::block::TensorFactor;
use crate::encoding::fp8::Fp8Rows;
use crate::encoding::method::{BlockEncoder, Rounded, importances};
use crate::error::Result;
use crate::ggml::BlockType;
use crate::tensor::{Format, MxTensor};

/// A matrix `[outputs, inputs]`, in any encoding.
#[derive(Clone)]
#[expect(private_interfaces, reason = "another runner only passes the companions on")]
#[doc(hidden)]
pub enum Quantized {
    Mx(MxTensor),
    Ggml(&'static BlockType, Vec<u8>),
    Fp8(Fp8Rows),
}

/// The elements and the scales of a row. ggml's types have both in the first plane.
pub(super) type Planes = [Vec<u8>; 2];

pub(super) fn planes_of(rows: Fp8Rows) -> Planes {
    [rows.codes, bytemuck::cast_slice(&rows.scales).to_vec()]
}

impl Quantized {
    /// Joins rows of `row_len` weights.
    pub(super) fn new(encoder: &BlockEncoder, row_len: usize, rows: &[Planes]) -> Result<Self> {
        let [elements, scales] =
            [0, 1].map(|plane| rows.iter().map(|row| &row[plane][..]).collect::<Vec<_>>().concat());
        Ok(match encoder {
            BlockEncoder::Ggml(ty) => Self::Ggml(ty, elements),
            &BlockEncoder::Fp8(format) => Self::Fp8(Fp8Rows {
                format,
                row_len,
                codes: elements,
                scales: bytemuck::pod_collect_to_vec(&scales),
            }),
            BlockEncoder::Mx(encoder) => Self::Mx(
                MxTensor::from_planes(
                    Format(encoder.format),
                    &[rows.len(), row_len],
                    elements,
                    scales,
                )?
                .with_factors([TensorFactor::Multiply(encoder.global_scale)])?,
            ),
        })
    }

    /// Rounds to nearest, under the scales that lose least if each input channel has this activity.
    pub fn by_importance(
        treatment: Treatment,
        amax: f32,
        weights: &[f32],
        activity: &[f32],
    ) -> Result<Self> {
        let encoder = &treatment.encoder(amax)?;
        let importances = importances(activity);
        let round = |row: &[f32]| match encoder {
            BlockEncoder::Ggml(ty) => {
                [ty.pack(row, &ty.search(row, Some(&importances))), Vec::new()]
            }
            BlockEncoder::Fp8(format) => planes_of(format.encode(row, row.len())),
            BlockEncoder::Mx(encoder) => {
                let Rounded { elements, scales, .. } = Rounded::best(encoder, row, &importances);
                [elements, scales]
            }
        };
        let rows: Vec<_> = weights.par_chunks(activity.len()).map(round).collect();
        Self::new(encoder, activity.len(), &rows)
    }

    /// Decodes its `len` values.
    pub(super) fn dequantize(&self, len: usize) -> Vec<f32> {
        match self {
            Self::Mx(tensor) => tensor.dequantize().into_raw_vec_and_offset().0,
            Self::Fp8(rows) => rows.decode(),
            Self::Ggml(ty, bytes) => {
                let mut values = vec![0.0; len];
                ty.decode(bytes, &mut values);
                values
            }
        }
    }
}

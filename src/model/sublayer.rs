//! The forward pass of a sublayer (attention or MLP, with its norms), split into steps so that
//! calibration can quantize projections between them.
//!
//! Attention, a plain MLP and a mixture of experts (MoE) all have one shape:
//!
//! ```text
//! stream += residual_scale * output_norm(Σ routing_weight * branch(norm(stream)))
//! branch(x) = output(combine(inputs[0](x), inputs[1](x), ..))
//! ```

use rayon::prelude::*;

use super::attention::{Attention, KvCache};
use super::gemm::Gemm;
use super::linear::{Linear, LinearOp, Norm};
use super::matrix::Matrix;
use super::routing::{RoutedTokens, Router};
use super::vectors::sigmoid;
use super::weights::Projection;
use crate::error::Result;
use crate::family::decoder::Activation;
use crate::family::forward_config::ForwardConfig;
use crate::kernel::Backend;

/// The number of tokens whose projections are combined while they are still in the CPU cache.
const CHUNK_LEN: usize = 512;

/// Attention or an MLP, with its norms and MoE routers.
pub(super) struct Sublayer {
    pub norm: Option<Norm>,
    pub router: Option<Router>,
    /// The sigmoid gate of the shared expert, which every token passes through.
    pub shared_router: Option<Linear>,
    /// The routed experts, if any, then the branch that all tokens take. Each is read when it runs.
    pub branches: Vec<Branch<Projection>>,
    pub combination: Combination,
    pub output_norm: Option<Norm>,
    pub residual_scale: f32,
}

/// The projections of one attention, one MLP or one expert.
pub(super) struct Branch<P> {
    /// The query, key and value projections; or the gate and up projections.
    pub inputs: Vec<P>,
    pub output: P,
}

/// The step between a branch's input and output projections: attention, or a GLU such as SwiGLU.
pub(super) enum Combination {
    Attention(Box<Attention>),
    Gated(Activation, ForwardConfig),
}

impl<P> Branch<P> {
    pub fn try_map<'a, Q>(&'a self, change: impl Fn(&'a P) -> Result<Q>) -> Result<Branch<Q>> {
        let inputs = self.inputs.iter().map(&change).collect::<Result<_>>()?;
        Ok(Branch { inputs, output: change(&self.output)? })
    }
}

impl Sublayer {
    /// The normalized residual stream, which the routers and the branches read.
    pub fn normalize(&self, stream: &Matrix) -> Matrix {
        Matrix::by_columns(stream.rows(), stream.columns(), |token, values| {
            values.copy_from_slice(stream.column(token));
            if let Some(norm) = &self.norm {
                norm.normalize(values);
            }
        })
    }

    /// The tokens of each branch, with their routing weights.
    pub fn route(&self, normed: &Matrix, gemm: Gemm<'_, '_>) -> Result<Vec<RoutedTokens>> {
        let routed = self.router.as_ref().map(|router| router.route(normed, gemm));
        let mut routed_tokens = routed.transpose()?.unwrap_or_default();
        if routed_tokens.len() < self.branches.len() {
            routed_tokens.push(RoutedTokens::of_all(normed, self.shared_router.as_ref(), gemm)?);
        }
        Ok(routed_tokens)
    }

    /// The inputs of a branch's output projection. `kv_caches` has one per sequence, or is empty.
    pub fn combine(
        &self,
        branch: &Branch<impl LinearOp>,
        inputs: &Matrix,
        kv_caches: &[KvCache],
        gemm: Gemm<'_, '_>,
    ) -> Result<Matrix> {
        let sequence_len = match &self.combination {
            Combination::Attention(attention) => attention.positions.len(),
            Combination::Gated(..) => 1,
        };
        let tokens = CHUNK_LEN.next_multiple_of(sequence_len);
        let mut combined = Matrix::zeros(branch.output.inputs(), inputs.columns());
        let chunk_len = tokens * combined.rows();
        let chunks = combined.values.par_chunks_mut(chunk_len).enumerate();
        chunks.zip(inputs.values.par_chunks(tokens * inputs.rows())).try_for_each(
            |((chunk, combined), chunk_inputs)| {
                let chunk_inputs = Matrix::from_values(inputs.rows(), chunk_inputs.to_vec());
                let projected =
                    branch.inputs.iter().map(|linear| linear.apply(&chunk_inputs, gemm));
                let kv_caches = kv_caches.get(chunk * tokens / sequence_len..).unwrap_or_default();
                self.combination.apply(projected.collect::<Result<_>>()?, kv_caches, combined);
                Result::<()>::Ok(())
            },
        )?;
        Ok(combined)
    }

    /// The outputs of a branch, before routing weights.
    pub fn run(
        &self,
        branch: &Branch<impl LinearOp>,
        inputs: &Matrix,
        kv_caches: &[KvCache],
        gemm: Gemm<'_, '_>,
    ) -> Result<Matrix> {
        branch.output.apply(&self.combine(branch, inputs, kv_caches, gemm)?, gemm)
    }

    /// Adds the sum over the branches to the residual stream.
    pub fn finish(&self, stream: &mut Matrix, mut sum: Matrix) {
        if let Some(norm) = &self.output_norm {
            norm.apply(&mut sum);
        }
        stream.add_scaled(&sum, self.residual_scale);
    }
}

impl Combination {
    pub fn apply(&self, projected: Vec<Matrix>, kv_caches: &[KvCache], combined: &mut [f32]) {
        match self {
            Self::Attention(attention) => {
                let projected = projected.try_into().ok().expect("queries, keys and values");
                combined.copy_from_slice(&attention.forward(projected, kv_caches).values);
            }
            Self::Gated(activation, config) => {
                gate(*activation, config, [&projected[0].values, &projected[1].values], combined);
            }
        }
    }

    /// For each channel of the result, the output channel of the last input projection (value or
    /// up) that it is linear in. Smoothing folds scales into those. `None` if a clamp is between.
    pub fn linear_sources(&self, outputs: usize, channels: usize) -> Option<Vec<usize>> {
        match self {
            Self::Attention(attention) if attention.config.clip_qkv.is_none() => {
                let len = attention.head_dim;
                let group = channels / outputs;
                Some(
                    (0..channels)
                        .map(|channel| channel / len / group * len + channel % len)
                        .collect(),
                )
            }
            Self::Gated(Activation::Silu | Activation::Gelu, _) => Some((0..channels).collect()),
            Self::Attention(_) | Self::Gated(Activation::ClampedSilu, _) => None,
        }
    }
}

fn gate(
    activation: Activation,
    config: &ForwardConfig,
    [gates, ups]: [&[f32]; 2],
    combined: &mut [f32],
) {
    /// `2 √(2/π)`: GELU's tanh approximation, written as a sigmoid of a cubic.
    const GELU_SLOPE: f32 = std::f32::consts::FRAC_2_SQRT_PI * std::f32::consts::SQRT_2;
    let ForwardConfig { gate_slope, gate_limit, .. } = *config;
    let each = combined.iter_mut().zip(gates.iter().zip(ups));
    Backend::current().vectorized(
        #[inline(always)]
        || match activation {
            Activation::Silu => {
                for (combined, (&gate, up)) in each {
                    *combined = gate * sigmoid(gate) * up;
                }
            }
            Activation::Gelu => {
                for (combined, (&gate, up)) in each {
                    *combined = gate * sigmoid(GELU_SLOPE * (gate + 0.044715 * gate.powi(3))) * up;
                }
            }
            Activation::ClampedSilu => {
                for (combined, (&gate, up)) in each {
                    let gate = if gate > gate_limit { gate_limit } else { gate };
                    let up = up.clamp(-gate_limit, gate_limit) + 1.0;
                    *combined = gate * sigmoid(gate_slope * gate) * up;
                }
            }
        },
    );
}

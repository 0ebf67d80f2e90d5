//! Building a decoder layer's two sublayers (attention, and MLP or MoE) from the modules that its
//! model family lists. Fused QKV, fused gate/up and stacked experts are split into projections.

use std::ops::Range;

use super::attention::{Attention, Rope};
use super::linear::{Linear, Norm};
use super::network::Network;
use super::routing::Router;
use super::sublayer::{Branch, Combination, Sublayer};
use super::weights::Projection;
use crate::error::Result;
use crate::family::Architecture;
use crate::family::decoder::{Function, Module};
use crate::region::cut;

/// One decoder layer of a network, whose weights have not been read yet.
pub(super) struct Layer<'a> {
    pub network: &'a Network,
    pub index: usize,
}

impl Layer<'_> {
    /// The attention and MLP sublayers, for a pass in which each sequence has these positions.
    pub fn sublayers(&self, positions: Range<usize>) -> Result<[Sublayer; 2]> {
        let config = self.network.config;
        let architecture = self.architecture();
        let rotation = architecture.rotation(self.index, positions.end);
        let norms = self.norm(Function::QueryNorm)?.zip(self.norm(Function::KeyNorm)?);
        let [attention_branches, mlp_branches] = self.branches();
        let keys = attention_branches.first().map(|branch| &branch.inputs[1].weight);
        let attention = Attention {
            config,
            head_dim: architecture.head_dim,
            rope: rotation.map(|rotation| Rope::new(&rotation, positions.clone())),
            positions,
            sliding_window: architecture.sliding_window_of(self.index),
            norms: norms.map(Into::into),
            sinks: self.vector(Function::Sinks)?,
            cache_rounding: keys.and_then(|keys| self.network.weights.reader.cache_rounding(keys)),
        };
        let router = self.linear(Function::Router)?.map(|linear| Router {
            linear,
            top_k: architecture.mixture.used,
            normalizes_routing_weights: config.normalizes_routing_weights,
        });

        Ok([
            Sublayer {
                norm: self.norm(Function::NormBeforeAttention)?,
                router: None,
                shared_router: None,
                branches: attention_branches,
                combination: Combination::Attention(Box::new(attention)),
                output_norm: self.norm(Function::NormAfterAttention)?,
                residual_scale: config.residual_scale,
            },
            Sublayer {
                norm: self.norm(Function::NormBeforeMlp)?,
                router,
                shared_router: self.linear(Function::SharedRouter)?,
                branches: mlp_branches,
                combination: Combination::Gated(architecture.decoder.activation, config),
                output_norm: self.norm(Function::NormAfterMlp)?,
                residual_scale: config.residual_scale,
            },
        ])
    }

    /// The branches of the attention and MLP sublayers, from headers alone.
    pub fn branches(&self) -> [Vec<Branch<Projection>>; 2] {
        let Architecture { heads, kv_heads, head_dim, .. } = *self.architecture();
        let attention = self.projection(Function::AttentionOutput).map(|output| Branch {
            inputs: match self.projection(Function::QueryKeyValue) {
                Some(fused) => split(&fused, [heads, kv_heads, kv_heads].map(|n| n * head_dim)),
                None => self.projections([Function::Query, Function::Key, Function::Value]),
            },
            output,
        });
        let shared_mlp = self.projection(Function::Down).map(|output| Branch {
            inputs: match self.projection(Function::GateUp) {
                Some(fused) => split(&fused, [output.inputs(); 2]),
                None => self.projections([Function::Gate, Function::Up]),
            },
            output,
        });
        [attention.into_iter().collect(), self.experts().into_iter().chain(shared_mlp).collect()]
    }

    fn experts(&self) -> Vec<Branch<Projection>> {
        let Some(downs) = self.projection(Function::ExpertDown) else { return Vec::new() };
        let inputs = self.projections([Function::ExpertGate, Function::ExpertUp]);
        let Architecture { hidden_size, mixture, .. } = *self.architecture();
        let rows = cut(0..inputs[0].outputs(), mixture.mlp_len);
        let expert = |(rows, down_rows): (Range<usize>, Range<usize>)| Branch {
            inputs: inputs.iter().map(|stack| stack.part(rows.clone())).collect(),
            output: downs.part(down_rows),
        };
        rows.zip(cut(0..downs.outputs(), hidden_size)).map(expert).collect()
    }

    fn architecture(&self) -> &Architecture {
        &self.network.weights.architecture
    }

    fn module(&self, function: Function) -> Option<&'static Module> {
        self.architecture().modules(self.index).find(|module| module.function == function)
    }

    fn projection(&self, function: Function) -> Option<Projection> {
        Some(self.network.weights.projection_in(self.index, self.module(function)?))
    }

    fn projections<const N: usize>(&self, functions: [Function; N]) -> Vec<Projection> {
        functions.into_iter().filter_map(|function| self.projection(function)).collect()
    }

    fn linear(&self, function: Function) -> Result<Option<Linear>> {
        self.projection(function).map(|stored| self.network.linear(&stored)).transpose()
    }

    fn norm(&self, function: Function) -> Result<Option<Norm>> {
        let stored =
            self.module(function).map(|module| self.network.weights.vector_in(self.index, module));
        stored.map(|stored| self.network.norm(stored)).transpose()
    }

    fn vector(&self, function: Function) -> Result<Option<Vec<f32>>> {
        let weights = &self.network.weights;
        let read = |module| Ok(weights.reader.read(&weights.vector_in(self.index, module))?.values);
        self.module(function).map(read).transpose()
    }
}

/// Splits a fused projection by rows, given the number of output channels of each part.
fn split<const N: usize>(fused: &Projection, outputs: [usize; N]) -> Vec<Projection> {
    let mut start = 0;
    let next = |len: usize| {
        start += len;
        fused.part(start - len..start)
    };
    outputs.map(next).into()
}

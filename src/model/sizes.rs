//! A model's dimensions, and the peak memory of a forward or backward pass over it. Evaluation and
//! calibration use them to check memory and estimate time before they start.

use super::network::HEAD_PART_LEN;
use crate::family::Architecture;
use crate::family::decoder::Function;

/// The memory that the process takes before it runs a model, with a large tokenizer.
const OVERHEAD_BYTES: f64 = 80e6;

/// The dimensions that memory and time depend on, as `f64` for estimates.
#[derive(Clone, Debug)]
pub(super) struct Sizes {
    pub hidden: f64,
    pub vocabulary: f64,
    /// The number of values that one token adds to the KV cache, over all layers.
    pub kv_cache_per_token: f64,
    /// The branches of all layers.
    pub branches: Vec<Branches>,
}

/// The branches of one kind in one layer: its attention, its MLP, or its routed experts.
#[derive(Clone, Copy, Debug)]
pub(super) struct Branches {
    pub count: f64,
    /// The number of these branches that a token passes through (top-k, for experts).
    pub active_per_token: f64,
    /// The output channels of one branch's input projections, together.
    pub projected_width: f64,
    /// The input channels of one branch's output projection.
    pub inner_width: f64,
    pub attends: bool,
}

impl Sizes {
    pub fn of(model: &Architecture) -> Self {
        let queries = model.heads as f64 * model.head_dim as f64;
        let keys = model.kv_heads as f64 * model.head_dim as f64;
        let gated = |count: usize, used: usize, len: usize| Branches {
            count: count as f64,
            active_per_token: used as f64,
            projected_width: 2.0 * len as f64,
            inner_width: len as f64,
            attends: false,
        };
        let mixture = model.mixture;
        let modules = (0..model.layers).flat_map(|layer| model.modules(layer));
        let branches = modules.filter_map(|module| match module.function {
            Function::AttentionOutput => Some(Branches {
                projected_width: queries + 2.0 * keys,
                inner_width: queries,
                attends: true,
                ..gated(1, 1, 0)
            }),
            Function::Down => Some(gated(1, 1, model.shape(module)[1])),
            Function::ExpertDown => Some(gated(mixture.experts, mixture.used, mixture.mlp_len)),
            _ => None,
        });
        Self {
            hidden: model.hidden_size as f64,
            vocabulary: model.vocabulary_len as f64,
            kv_cache_per_token: 2.0 * keys * model.layers as f64,
            branches: branches.collect(),
        }
    }

    /// The number of weights in one branch.
    pub fn weights(&self, branch: Branches) -> f64 {
        self.hidden * (branch.projected_width + branch.inner_width)
    }

    /// The peak bytes of the process, given the number of `f32` values that each branch needs.
    pub fn peak_bytes(&self, values: impl Fn(Branches) -> f64) -> f64 {
        let peak = self.branches.iter().copied().map(values).fold(0.0, f64::max);
        OVERHEAD_BYTES + peak * size_of::<f32>() as f64
    }

    /// The peak bytes of a backward pass over `tokens` tokens, including an input Hessian.
    pub fn backward_bytes(&self, tokens: f64) -> f64 {
        let layers = self.branches.iter().filter(|branch| branch.attends).count() as f64;
        self.peak_bytes(|branch| {
            let layer =
                self.weights(branch) + 3.0 * tokens * (branch.projected_width + branch.inner_width);
            let hessian = 3.0 * branch.inner_width.max(self.hidden).powi(2);
            layer + hessian + (layers + 10.0) * tokens * self.hidden
        })
    }

    /// The peak bytes of a forward pass over `tokens` tokens.
    pub fn forward_bytes(&self, tokens: f64) -> f64 {
        self.peak_bytes(|branch| {
            let layer =
                self.weights(branch) + tokens * (branch.projected_width + branch.inner_width);
            layer.max(2.0 * tokens * HEAD_PART_LEN as f64) + 5.0 * tokens * self.hidden
        })
    }
}

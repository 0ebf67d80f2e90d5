//! The sizes of a model that decide the memory and the time that running it takes.

use super::network::HEAD_PART_LEN;
use crate::family::Architecture;
use crate::family::decoder::Function;

/// What a process takes before it runs a model, with a large tokenizer.
const OVERHEAD_BYTES: f64 = 80e6;

#[derive(Debug)]
pub(super) struct Sizes {
    pub hidden: f64,
    pub vocabulary: f64,
    /// The keys and values of one token, in all layers.
    pub cached: f64,
    /// Those of every layer.
    pub branches: Vec<Branches>,
}

/// The branches of one kind in one layer.
#[derive(Clone, Copy, Debug)]
pub(super) struct Branches {
    pub count: f64,
    /// How many of them a token passes through.
    pub used: f64,
    /// The outputs of one's input projections, together.
    pub projected: f64,
    /// The inputs of one's output projection.
    pub combined: f64,
    pub attends: bool,
}

impl Sizes {
    pub fn of(model: &Architecture) -> Self {
        let queries = model.heads as f64 * model.head_len as f64;
        let keys = model.kv_heads as f64 * model.head_len as f64;
        let gated = |count: usize, used: usize, len: usize| Branches {
            count: count as f64,
            used: used as f64,
            projected: 2.0 * len as f64,
            combined: len as f64,
            attends: false,
        };
        let mixture = model.mixture;
        let modules = (0..model.layers).flat_map(|layer| model.modules(layer));
        let branches = modules.filter_map(|module| match module.function {
            Function::AttentionOutput => Some(Branches {
                projected: queries + 2.0 * keys,
                combined: queries,
                attends: true,
                ..gated(1, 1, 0)
            }),
            Function::Down => Some(gated(1, 1, model.shape(module)[1])),
            Function::ExpertDown => Some(gated(mixture.experts, mixture.used, mixture.mlp_len)),
            _ => None,
        });
        Self {
            hidden: model.hidden_len as f64,
            vocabulary: model.vocabulary_len as f64,
            cached: 2.0 * keys * model.layers as f64,
            branches: branches.collect(),
        }
    }

    /// The weights of one branch.
    pub fn weights(&self, own: Branches) -> f64 {
        self.hidden * (own.projected + own.combined)
    }

    /// The bytes of a process that holds, at its peak, so many values for some kind of branch.
    pub fn peak_bytes(&self, values: impl Fn(Branches) -> f64) -> f64 {
        let peak = self.branches.iter().copied().map(values).fold(0.0, f64::max);
        OVERHEAD_BYTES + peak * size_of::<f32>() as f64
    }

    /// The bytes that a backward pass over so many tokens takes, with the Hessian of its inputs.
    pub fn going_back(&self, tokens: f64) -> f64 {
        let layers = self.branches.iter().filter(|own| own.attends).count() as f64;
        self.peak_bytes(|own| {
            let layer = self.weights(own) + 3.0 * tokens * (own.projected + own.combined);
            let hessian = 3.0 * own.combined.max(self.hidden).powi(2);
            layer + hessian + (layers + 10.0) * tokens * self.hidden
        })
    }

    /// The bytes that a forward pass over so many tokens takes.
    pub fn running(&self, tokens: f64) -> f64 {
        self.peak_bytes(|own| {
            let layer = self.weights(own) + tokens * (own.projected + own.combined);
            layer.max(2.0 * tokens * HEAD_PART_LEN as f64) + 5.0 * tokens * self.hidden
        })
    }
}

//! Finding out before the work whether its memory is to be had, as running short would abort.

use std::hint::black_box;

use crate::error::{Result, ensure};
use crate::family::Architecture;

/// The sizes that decide how many values are in memory at once.
pub(super) struct Footprint {
    hidden: f64,
    /// The widest that a token's activations get.
    widest: f64,
    layer: f64,
    vocabulary: f64,
    /// The keys and values of one token, in all layers.
    cached: f64,
}

impl Footprint {
    pub fn of(model: &Architecture) -> Self {
        let (hidden, mlp) = (model.hidden_len as f64, model.mlp_len as f64);
        let queries = model.heads as f64 * model.head_len as f64;
        let keys = model.kv_heads as f64 * model.head_len as f64;
        Self {
            hidden,
            widest: mlp.max(queries).max(hidden),
            layer: hidden * (2.0 * (queries + keys) + 3.0 * mlp),
            vocabulary: model.vocabulary_len as f64,
            cached: 2.0 * keys * model.layers as f64,
        }
    }

    pub fn check_evaluating(&self, tokens: usize, logit_rows: usize) -> Result<()> {
        let heads = 2.0 * self.vocabulary * (self.hidden + logit_rows as f64);
        check("evaluating", self.running(tokens).max(heads) + 2.0 * self.hidden * tokens as f64)
    }

    pub fn check_sampling(&self, cached_tokens: usize) -> Result<()> {
        let head = self.vocabulary * self.hidden;
        check("sampling", self.layer + head + self.cached * cached_tokens as f64)
    }

    /// Fitting holds several forms of the widest weights, and their inputs' moments twice.
    pub fn check_calibrating(&self, tokens: usize) -> Result<()> {
        let Self { hidden, widest, layer, .. } = *self;
        let tokens = tokens as f64;
        let activations = 4.0 * hidden * tokens + widest * (tokens + tokens.max(2.0 * widest));
        check("calibrating", layer + 9.0 * hidden * widest + activations)
    }

    fn running(&self, tokens: usize) -> f64 {
        self.layer + 2.0 * self.widest * tokens as f64
    }
}

fn check(work: &str, values: f64) -> Result<()> {
    let bytes = values * size_of::<f32>() as f64;
    let mut room = Vec::<u8>::new();
    let is_granted = room.try_reserve_exact(bytes as usize).is_ok();
    black_box(room);
    ensure!(is_granted, Io, "not enough memory: {work} takes about {:.1} GB", bytes / 1e9);
    Ok(())
}

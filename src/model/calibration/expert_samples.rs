//! The calibration tokens of one branch, and their weights in its Hessian. A MoE expert that the
//! router sends too few tokens borrows others from its layer.

use crate::model::routing::RoutedTokens;

/// An expert with fewer tokens than this borrows the rest.
pub const ENOUGH_TOKENS: usize = 1024;
/// The weight of a borrowed token, relative to the mean weight of the routed tokens.
const BORROWED_WEIGHT: f32 = 0.5;

/// The tokens that one expert, MLP or attention is calibrated on.
pub(super) struct ExpertSamples {
    /// The routed tokens, and borrowed ones, whose routing weight is zero.
    pub routed: RoutedTokens,
    /// The multiplier of each token's errors.
    pub weights: Vec<f32>,
    pub borrows: bool,
}

impl ExpertSamples {
    /// Weights each routed token by its routing weight. Borrowed tokens are spread over all of the
    /// layer's `tokens`, so the fewer an expert has, the more it relies on the layer's statistics.
    pub fn new(routed: &RoutedTokens, tokens: usize, enough: usize) -> Self {
        let lacking = enough.min(tokens).saturating_sub(routed.tokens.len());
        let mut routing_weights = vec![None; tokens];
        for index in 0..lacking {
            routing_weights[(index as u64 * tokens as u64 / lacking as u64) as usize] = Some(0.0);
        }
        routed
            .tokens
            .iter()
            .zip(&routed.routing_weights)
            .for_each(|(&token, &routing_weight)| routing_weights[token] = Some(routing_weight));
        let present = routing_weights
            .into_iter()
            .enumerate()
            .filter_map(|(token, routing_weight)| Some((token, routing_weight?)));
        let (tokens, routing_weights): (Vec<_>, Vec<f32>) = present.unzip();

        let total: f32 = routed.routing_weights.iter().sum();
        let usual = if total > 0.0 { total / routed.routing_weights.len() as f32 } else { 1.0 };
        let weight = |&routing_weight: &f32| {
            if routing_weight == 0.0 { BORROWED_WEIGHT } else { (routing_weight / usual).max(1e-6) }
        };
        let weights = routing_weights.iter().map(weight).collect();
        Self { routed: RoutedTokens { tokens, routing_weights }, weights, borrows: lacking > 0 }
    }
}

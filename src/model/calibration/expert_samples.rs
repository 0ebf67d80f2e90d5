//! The tokens that one branch learns from, and how much each counts.

use crate::model::routing::Share;

/// An expert with fewer tokens than this borrows the rest.
pub(super) const ENOUGH_TOKENS: usize = 1024;
/// Relative to the mean of its own tokens.
const BORROWED_WEIGHT: f32 = 0.5;

pub(super) struct Lesson {
    /// The branch's own tokens, and borrowed ones, whose gain is zero.
    pub share: Share,
    /// What the errors of each token are multiplied by.
    pub weights: Vec<f32>,
    pub borrows: bool,
}

impl Lesson {
    /// A token counts as much as its gain. Borrowed ones are spread over all of the layer's
    /// `tokens`, so that the fewer an expert has, the more it learns from the layer's statistics.
    pub fn new(own: &Share, tokens: usize) -> Self {
        let enough = ENOUGH_TOKENS.min(tokens);
        let lacking = enough.saturating_sub(own.tokens.len());
        let mut gains = vec![None; tokens];
        for index in 0..lacking {
            gains[(index as u64 * tokens as u64 / lacking as u64) as usize] = Some(0.0);
        }
        own.tokens.iter().zip(&own.gains).for_each(|(&token, &gain)| gains[token] = Some(gain));
        let present =
            gains.into_iter().enumerate().filter_map(|(token, gain)| Some((token, gain?)));
        let (tokens, gains): (Vec<_>, Vec<f32>) = present.unzip();

        let total: f32 = own.gains.iter().sum();
        let usual = if total > 0.0 { total / own.gains.len() as f32 } else { 1.0 };
        let weight =
            |&gain: &f32| if gain == 0.0 { BORROWED_WEIGHT } else { (gain / usual).max(1e-6) };
        let weights = gains.iter().map(weight).collect();
        Self { share: Share { tokens, gains }, weights, borrows: lacking > 0 }
    }
}

//! Holds a GGUF's mix against llama.cpp's own Q4_K_M, in speed and, for the default, in loss.
//!
//! On a CPU, Q5_K and IQ4_XS generate tokens far more slowly than their size suggests, so a mix chosen
//! by its loss alone is a quarter slower than Q4_K_M.

use super::groups::Group;
use super::knapsack::Offer;
use crate::checkpoint::layout::gguf::type_in_q4_k_m;
use crate::encoding::Encoding;
use crate::family::{Role, View};
use crate::ggml::GgmlFormat;

/// The time that a mix may take for a token, relative to Q4_K_M, up to Q4_K_M's size.
const SLOWEST: f64 = 1.14;
/// Above that size, the time may grow this much faster than the size, as it does to Q5_K_M.
const GROWTH: f64 = 3.0;
/// The prices of time to try, as the share of the loss that the whole time of a token is worth.
const PRICES: [f64; 13] = [0.0, 0.05, 0.1, 0.15, 0.2, 0.3, 0.4, 0.55, 0.7, 1.0, 1.4, 2.0, 3.0];

/// The share of the layers' weights that the default has in MXFP4.
const MX_SHARE: f64 = 0.55;
/// The share is smaller where the default would otherwise lose more than this much of Q4_K_M's loss.
const MOST_LOSS: f64 = 0.9;

/// For each group, an offer for each of its candidates.
type Offers = Vec<Vec<Offer>>;

/// The time for a weight, relative to Q4_K's, as `llama-bench` measures it on two cores of a Zen 5.
fn time_of(encoding: Option<Encoding>) -> f64 {
    match encoding {
        Some(Encoding::Ggml(GgmlFormat::Q3_K | GgmlFormat::IQ4_XS)) => 1.6,
        Some(Encoding::Ggml(GgmlFormat::Q5_K | GgmlFormat::Q5_0)) => 1.7,
        Some(Encoding::Mx(format)) if format.bits_per_weight() < 8.0 => 1.1,
        // The others wait for memory alone.
        _ => encoding.map_or(16.0, Encoding::bits_per_weight) / GgmlFormat::Q4_K.bits_per_weight(),
    }
}

/// What Q4_K_M makes of a model's groups.
pub(super) struct Q4KM {
    /// For each group, the index of the candidate that Q4_K_M has, or else of the widest.
    picks: Vec<usize>,
    /// The time that each candidate of each group adds to a token.
    times: Vec<Vec<f64>>,
}

impl Q4KM {
    pub fn new(
        groups: &[Group],
        layers: usize,
        is_tied: bool,
        active_experts: Option<usize>,
    ) -> Self {
        let multiplied = |view: &View| match view.role {
            Role::Embedding if !is_tied => 0,
            role if role.is_expert() => {
                view.len() / view.matrices()
                    * active_experts.unwrap_or(usize::MAX).min(view.matrices())
            }
            _ => view.len(),
        } as f64;
        let times_of = |group: &Group| {
            let weights: f64 = group.outputs.iter().map(multiplied).sum();
            group.encodings().map(|encoding| weights * time_of(encoding)).collect()
        };
        let pick_of = |group: &Group| {
            let bits = type_in_q4_k_m(&group.outputs[0], layers, is_tied).bits_per_weight();
            let is_as_wide = |encoding: Option<Encoding>| {
                encoding.is_none_or(|found| found.bits_per_weight() >= bits)
            };
            group.encodings().position(is_as_wide).unwrap_or(group.candidates.len() - 1)
        };
        Self {
            picks: groups.iter().map(pick_of).collect(),
            times: groups.iter().map(times_of).collect(),
        }
    }

    /// Leaves the least sensitive groups only their first offer, which is MXFP4. `pick` chooses a mix.
    pub fn hold_to_mxfp4(
        &self,
        groups: &[Group],
        offers: &Offers,
        pick: impl Fn(&Offers) -> Vec<usize>,
    ) -> Offers {
        let mut order: Vec<_> =
            (0..groups.len()).filter(|&index| !groups[index].is_vocabulary()).collect();
        let sensitivity = |index: usize| offers[index][0].loss / groups[index].weights() as f64;
        order.sort_by(|&a, &b| sensitivity(a).total_cmp(&sensitivity(b)));
        let weights = |indices: &[usize]| {
            indices.iter().map(|&index| groups[index].weights() as f64).sum::<f64>()
        };
        let holding = |count: usize| {
            let mut offers = offers.clone();
            order[..count].iter().for_each(|&index| offers[index].truncate(1));
            offers
        };
        let can_add_one = |&count: &usize| {
            weights(&order[..count]) < MX_SHARE * weights(&order)
                && loss(offers, &pick(&holding(count + 1))) <= MOST_LOSS * loss(offers, &self.picks)
        };
        holding(Vec::from_iter(0..order.len()).partition_point(can_add_one))
    }

    /// The offers, with their time added to their loss at the lowest price under which `pick` chooses
    /// a mix that is fast enough. `relative_size` is the mix's size over Q4_K_M's. Where no price is
    /// enough, as when only Q3_K fits, the loss alone decides.
    pub fn price_time(
        &self,
        offers: &Offers,
        relative_size: f64,
        pick: impl Fn(&Offers) -> Vec<usize>,
    ) -> Offers {
        let time = |picks: &[usize]| {
            self.times.iter().zip(picks).map(|(times, &pick)| times[pick]).sum::<f64>()
        };
        let allowed = SLOWEST * time(&self.picks) * (1.0 + GROWTH * (relative_size - 1.0).max(0.0));
        let unit = loss(offers, &pick(offers)) / time(&self.picks).max(1.0);
        let at = |price: f64| -> Offers {
            let priced = |(offer, time): (&Offer, &f64)| Offer {
                loss: offer.loss + price * unit * time,
                ..*offer
            };
            let each = offers.iter().zip(&self.times);
            each.map(|(offers, times)| offers.iter().zip(times).map(priced).collect()).collect()
        };
        let too_low = PRICES.partition_point(|&price| time(&pick(&at(price))) > allowed);
        at(*PRICES.get(too_low).unwrap_or(&0.0))
    }
}

fn loss(offers: &Offers, picks: &[usize]) -> f64 {
    offers.iter().zip(picks).map(|(offers, &pick)| offers[pick].loss).sum()
}

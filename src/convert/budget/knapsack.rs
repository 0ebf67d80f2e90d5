//! A multiple-choice knapsack solver for the target size: picks one offer (bytes and loss) per
//! group, so that they fit together with the least loss.
//!
//! Dynamic programming adds the groups one by one, and keeps only the best partial choice in each
//! size class. Choices are compared at the final price of a byte (a Lagrange multiplier), so that a
//! group far smaller than a size class is still decided correctly.

use std::ops::RangeInclusive;

/// The most size classes per group, and the most for all groups together.
const MOST_SIZES: usize = 1 << 12;
const MOST_LINKS: usize = 1 << 22;

/// A choice below the wanted sizes is taken only if those within them lose this much more.
const SHORTFALL_PENALTY: f64 = 1.5;

/// One candidate format of a group: its extra bytes, and its loss.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Offer {
    pub bytes: u64,
    pub loss: f64,
}

/// A back-pointer: how a partial choice came about.
#[derive(Clone, Copy, Default)]
struct Link {
    /// The size class of the partial choice that this one extends.
    from: u16,
    offer: u8,
}

/// Picks the index of an offer for each group. A group's first offer must take no bytes. The total
/// never exceeds `wanted`, and is below it only if no good choice within it was found.
pub(super) fn pick(groups: &[Vec<Offer>], wanted: RangeInclusive<u64>) -> Vec<usize> {
    let room = *wanted.end();
    let classes = (MOST_LINKS / groups.len().max(1)).clamp(16, MOST_SIZES);
    let class_bytes = room / classes as u64 + 1;
    let price = price(groups, room);

    let mut sums = vec![Some(Offer::default())];
    let mut trail = Vec::new();
    for offers in groups {
        // More bytes for more loss would only fill the room.
        let is_worthwhile = |(_, offer): &(_, &Offer)| {
            !offers.iter().any(|other| other.bytes < offer.bytes && other.loss < offer.loss)
        };
        let worthwhile: Vec<_> = offers.iter().enumerate().filter(is_worthwhile).collect();
        let mut next = vec![None::<Offer>; classes];
        let mut links = vec![Link::default(); classes];
        for (from, sum) in sums.iter().enumerate().filter_map(|(at, sum)| Some((at, (*sum)?))) {
            for &(index, offer) in &worthwhile {
                let sum = Offer { bytes: sum.bytes + offer.bytes, loss: sum.loss + offer.loss };
                let class = (sum.bytes / class_bytes) as usize;
                if sum.bytes <= room
                    && next[class].is_none_or(|best| sum.cost(price) < best.cost(price))
                {
                    next[class] = Some(sum);
                    links[class] = Link { from: from as u16, offer: index as u8 };
                }
            }
        }
        sums = next;
        trail.push(links);
    }

    let found = sums.iter().enumerate().filter_map(|(class, sum)| Some((class, (*sum)?)));
    let rank =
        |sum: &Offer| sum.loss * if wanted.contains(&sum.bytes) { 1.0 } else { SHORTFALL_PENALTY };
    // Of equals, the largest is taken.
    let best = found.rev().min_by(|(_, a), (_, b)| rank(a).total_cmp(&rank(b)));
    let (mut class, _) = best.expect("the first offers always fit");
    let mut picks = vec![0; groups.len()];
    for (pick, links) in picks.iter_mut().zip(&trail).rev() {
        (*pick, class) = (links[class].offer.into(), links[class].from.into());
    }
    picks
}

impl Offer {
    fn cost(self, price: f64) -> f64 {
        self.loss + price * self.bytes as f64
    }
}

/// Bisects for the lowest price, in loss per byte, at which the groups fit if each takes its
/// cheapest offer.
fn price(groups: &[Vec<Offer>], room: u64) -> f64 {
    let demand = |price: f64| -> u64 {
        let order = |a: &&Offer, b: &&Offer| a.cost(price).total_cmp(&b.cost(price));
        groups
            .iter()
            .filter_map(|offers| offers.iter().min_by(order))
            .map(|offer| offer.bytes)
            .sum()
    };
    let mut low = 1e-40_f64;
    let mut high = 1e40;
    for _ in 0..40 {
        let middle = (low * high).sqrt();
        if demand(middle) > room { low = middle } else { high = middle }
    }
    high
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::element::random_bits;

    fn group(seed: u64, unit: u64) -> Vec<Offer> {
        let len = unit * (1 + random_bits(seed) % 9);
        let importance = (random_bits(!seed) % 99) as f64;
        let offer =
            |(bits, error): (u64, f64)| Offer { bytes: bits * len, loss: importance * error };
        [(0, 1.0), (1, 0.6), (8, 0.06), (16, 0.05)].map(offer).into()
    }

    fn sum(groups: &[Vec<Offer>], picks: impl IntoIterator<Item = usize>) -> Offer {
        let add = |a: Offer, b: Offer| Offer { bytes: a.bytes + b.bytes, loss: a.loss + b.loss };
        groups.iter().zip(picks).map(|(offers, pick)| offers[pick]).fold(Offer::default(), add)
    }

    #[test]
    fn it_finds_what_trying_every_choice_finds() {
        for seed in 0..20 {
            let groups: Vec<_> = (0..6).map(|index| group(seed * 6 + index, 1000)).collect();
            let wanted = seed * 9_000..=seed * 10_000;
            let choices = (0..4096).map(|code| sum(&groups, (0..6).map(|at| code >> (2 * at) & 3)));
            let least =
                choices.filter(|total| wanted.contains(&total.bytes)).map(|total| total.loss);
            let found = sum(&groups, pick(&groups, wanted.clone()));
            assert!(wanted.contains(&found.bytes), "{found:?} for {wanted:?}");
            assert_eq!(found.loss, least.fold(f64::MAX, f64::min));
        }
    }

    #[test]
    fn tiny_groups_are_widened_beside_huge_ones() {
        let unit = |index: u64| if index.is_multiple_of(2) { 1 << 30 } else { 1 };
        let groups: Vec<_> = (0..200).map(|index| group(index, unit(index))).collect();
        let picks = pick(&groups, 0..=(1000 << 30) + (1 << 20));
        for (offers, &pick) in groups.iter().zip(&picks).skip(1).step_by(2) {
            assert_eq!(offers[pick].loss, offers[3].loss);
        }
    }
}

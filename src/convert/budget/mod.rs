//! Mixed-precision bit allocation for `Recipe::target_size`: chooses a format for each group of
//! weights, so that the output fits the size with the least loss.
//!
//! The loss is modelled as a sum over the tensors of importance (sensitivity) times relative
//! squared quantization error. The outcome is an ordinary recipe, with a pattern for each choice.

mod groups;
mod knapsack;
mod survey;

use groups::{Candidate, Group};
use knapsack::Offer;
use survey::Survey;

use super::Recipe;
use super::plan::Plan;
use super::planning::draft::Draft;
use super::recipe::Pattern;
use super::report::summary::{size, size_rounded_up};
use crate::checkpoint::{Checkpoint, Target};
use crate::error::{Result, ensure};
use crate::family::{Role, Weight, importances};
use crate::progress::Monitor;
use crate::warning::warning;

/// The share of the size that may stay unused, if some mix comes as close.
const SLACK: f64 = 0.02;
/// The most mixes to try. Headers and configs change with the mix, so its size is known only once
/// it is laid out.
const ATTEMPTS: usize = 8;

/// A target size, and the groups of weights that it is spent on.
pub(super) struct Budget<'a, 'r> {
    source: &'a Checkpoint,
    target: Target,
    recipe: &'r Recipe,
    bytes: u64,
    groups: Vec<Group>,
    is_tied: bool,
}

impl<'a, 'r> Budget<'a, 'r> {
    /// `baseline` is the recipe's plan without regard to the size.
    pub fn new(
        source: &'a Checkpoint,
        baseline: Plan<'_>,
        target: Target,
        recipe: &'r Recipe,
        bytes: u64,
    ) -> Result<Self> {
        let target = target.layout(baseline.summary.layout);
        let draft = Draft::for_recipe(source, target.clone(), recipe)?;
        // Without a head, the embedding stands in for one.
        let is_tied = draft.stored.iter().all(|view| view.role != Role::Head);
        Ok(Self {
            source,
            target,
            recipe,
            bytes,
            groups: groups::find(&draft, &baseline, recipe)?,
            is_tied,
        })
    }

    /// Plans the best mix that fits. `measure` gives each source tensor's importance, if it can.
    pub fn spend(
        self,
        measure: impl FnOnce() -> Result<Option<Vec<f64>>>,
        monitor: &Monitor<'_>,
    ) -> Result<Plan<'a>> {
        let smallest = self.lay_out(&vec![0; self.groups.len()])?.summary.total_bytes;
        ensure!(
            smallest <= self.bytes,
            InvalidArgument,
            "does not fit in {} bytes; the smallest possible output takes {smallest} bytes, or {}",
            self.bytes,
            size_rounded_up(smallest)
        );
        let surveys = survey::take(self.source, &self.groups, monitor)?;
        let guessed = self.offers(&surveys, &self.guess_importances(&surveys));
        let mut plan =
            self.lay_out(&guessed.iter().map(|offers| widest(offers)).collect::<Vec<_>>())?;
        if plan.summary.total_bytes > self.bytes {
            drop(plan);
            let measured = measure()?.map(|importances| self.offers(&surveys, &importances));
            plan = self.fill(&measured.unwrap_or(guessed), smallest)?;
        }
        self.note_size(&mut plan);
        Ok(plan)
    }

    fn guess_importances(&self, surveys: &[Vec<Survey>]) -> Vec<f64> {
        let members = self.groups.iter().flat_map(|group| &group.members);
        let weights: Vec<_> = members
            .zip(surveys.iter().flatten())
            .map(|(view, survey)| Weight { view, peak: survey.peak })
            .collect();
        let mut by_tensor = vec![0.0; self.source.tensors().len()];
        for (Weight { view, .. }, value) in weights.iter().zip(importances(&weights, self.is_tied))
        {
            by_tensor[view.first_tensor()] = value;
        }
        by_tensor
    }

    /// An offer for each candidate of each group.
    fn offers(&self, surveys: &[Vec<Survey>], importances: &[f64]) -> Vec<Vec<Offer>> {
        let of_group = |(group, surveys): (&Group, &Vec<Survey>)| {
            let offer = |(index, candidate): (usize, &Candidate)| {
                let members = group.members.iter().map(|view| importances[view.first_tensor()]);
                let losses = members
                    .zip(surveys)
                    .map(|(importance, survey)| importance * survey.errors[index]);
                Offer { bytes: candidate.bytes - group.candidates[0].bytes, loss: losses.sum() }
            };
            group.candidates.iter().enumerate().map(offer).collect()
        };
        self.groups.iter().zip(surveys).map(of_group).collect()
    }

    /// The best mix that fits, given the size of the `smallest`.
    fn fill(&self, offers: &[Vec<Offer>], smallest: u64) -> Result<Plan<'a>> {
        let mut best = vec![0; offers.len()];
        let mut best_bytes = smallest;
        let mut room = self.bytes - smallest;
        for _ in 0..ATTEMPTS {
            let picks = knapsack::pick(offers, room.saturating_sub(self.slack())..=room);
            let plan = self.lay_out(&picks)?;
            let bytes = plan.summary.total_bytes;
            if (self.bytes - self.slack()..=self.bytes).contains(&bytes) {
                return Ok(plan);
            }
            let used: u64 =
                offers.iter().zip(&picks).map(|(offers, &pick)| offers[pick].bytes).sum();
            if (best_bytes..=self.bytes).contains(&bytes) {
                (best, best_bytes) = (picks, bytes);
            }
            room = (used + self.bytes).saturating_sub(bytes);
        }
        self.lay_out(&best)
    }

    /// The plan in which each group has the candidate of this index.
    fn lay_out(&self, picks: &[usize]) -> Result<Plan<'a>> {
        let mut patterns = Vec::new();
        for (group, &pick) in self.groups.iter().zip(picks) {
            if let Some(method) = group.candidates[pick].method {
                let pattern = |glob| Pattern { glob, format: Some(method.format) };
                patterns.extend(group.globs().into_iter().map(pattern));
            }
        }
        patterns.extend_from_slice(&self.recipe.patterns);
        let recipe = Recipe { patterns, target_size: None, ..self.recipe.clone() };
        Draft::for_recipe(self.source, self.target.clone(), &recipe)?.follow(&recipe)
    }

    fn slack(&self) -> u64 {
        (self.bytes as f64 * SLACK) as u64
    }

    fn note_size(&self, plan: &mut Plan<'_>) {
        plan.summary.target_bytes = Some(self.bytes);
        let left = self.bytes - plan.summary.total_bytes;
        if left > self.slack() {
            plan.summary.warn([warning!(
                RoomLeft,
                "the output is {} under the target size: no wider mix is both supported and small enough",
                size(left)
            )]);
        }
    }
}

/// The index of the offer that loses least among the largest.
fn widest(offers: &[Offer]) -> usize {
    let order = |a: &Offer, b: &Offer| a.bytes.cmp(&b.bytes).then(b.loss.total_cmp(&a.loss));
    (0..offers.len()).max_by(|&a, &b| order(&offers[a], &offers[b])).expect("a group has offers")
}

//! Mixed-precision bit allocation: chooses a format for each group of weights, so that an output
//! fits its size with the least loss.
//!
//! The loss is modelled as a sum over the tensors of importance (sensitivity) times relative
//! squared quantization error. The outcome is an ordinary recipe, with a pattern for each choice.

mod groups;
#[cfg(feature = "model")]
pub(super) mod in_memory;
mod knapsack;
mod q4_k_m;
mod survey;

use super::plan::Plan;
use super::planning::draft::Draft;
use super::recipe::{Pattern, Recipe, SizeLimit};
use super::report::summary::{size, size_rounded_up};
use crate::checkpoint::layout::gguf::active_experts;
use crate::checkpoint::{Checkpoint, Layout, Target};
use crate::error::{Result, ensure};
use crate::family::{Role, View, Weight, importances, layer_of};
use crate::progress::Monitor;
use crate::warning::warning;
use groups::{Candidate, Group};
use knapsack::Offer;
use q4_k_m::Q4KM;
use survey::Survey;

/// The share of the size that may stay unused, if some mix comes as close.
const SLACK: f64 = 0.02;
/// The most mixes to try. Headers and configs change with the mix, so its size is known only once
/// it is laid out.
const ATTEMPTS: usize = 8;

/// The groups of weights that a size is spent on.
pub(super) struct Budget<'a, 'r> {
    source: &'a Checkpoint,
    pub layout: Layout,
    recipe: &'r Recipe,
    groups: Vec<Group>,
    /// The bytes of the tensors outside the groups.
    fixed_bytes: u64,
    /// The number of all weights.
    weights: f64,
    is_tied: bool,
    layers: usize,
    q4_k_m: Option<Q4KM>,
}

/// A [`SizeLimit`] for one output, in bytes of whatever it counts.
struct Room {
    target: Target,
    limit: SizeLimit,
    smallest: u64,
    most: u64,
}

impl<'a, 'r> Budget<'a, 'r> {
    /// `baseline` is the recipe's plan for `target` without regard to a size.
    pub fn new(
        source: &'a Checkpoint,
        baseline: Plan<'_>,
        target: &Target,
        recipe: &'r Recipe,
    ) -> Result<Self> {
        let layout = baseline.summary.layout;
        let draft = Draft::for_recipe(source, target.clone().layout(layout), recipe)?;
        let groups = groups::find(&draft, &baseline, recipe)?;
        let grouped: u64 = groups.iter().map(|group| group.baseline_bytes).sum();
        let layers = baseline
            .own_tasks()
            .filter_map(|task| layer_of(&task.view.name))
            .max()
            .map_or(0, |last| last + 1);
        // Without a head, the embedding stands in for one.
        let is_tied = baseline.tasks.iter().all(|task| task.view.role != Role::Head);
        let q4_k_m = (layout == Layout::GGUF)
            .then(|| Q4KM::new(&groups, layers, is_tied, active_experts(&draft.model)));
        Ok(Self {
            source,
            layout,
            recipe,
            fixed_bytes: tensor_bytes(&baseline) - grouped,
            weights: baseline.report().tensors.iter().map(|tensor| tensor.weights()).sum(),
            groups,
            is_tied,
            layers,
            q4_k_m,
        })
    }

    /// Whether some mix is within each target's limit.
    pub fn fits(&self, targets: &[Target]) -> bool {
        self.rooms(targets).is_ok()
    }

    /// Plans the best mix for each target, within the recipe's limit of the same index. `measure`
    /// gives each source tensor's importance, if it can.
    pub fn spend(
        self,
        targets: &[Target],
        measure: impl FnOnce() -> Result<Option<Vec<f64>>>,
        monitor: &Monitor<'_>,
    ) -> Result<Vec<Plan<'a>>> {
        let rooms = self.rooms(targets)?;
        let surveys = survey::take(
            self.source,
            &self.groups,
            self.recipe.importance_matrix.as_ref(),
            monitor,
        )?;
        let widest = self.bytes_with(|candidates| candidates.last())
            - self.bytes_with(|candidates| candidates.first());
        let is_tight = rooms.iter().any(|room| room.smallest + widest > room.most);
        let importances = match is_tight.then(measure).transpose()?.flatten() {
            Some(measured) => self.outputs().map(|view| self.share_of(&measured, view)).collect(),
            None => self.guess_importances(&surveys),
        };

        let offers = self.offers(&surveys, importances);
        rooms
            .iter()
            .map(|room| self.fill(offers.clone(), room).map(|plan| room.note(plan)))
            .collect()
    }

    fn outputs(&self) -> impl Iterator<Item = &View> {
        self.groups.iter().flat_map(|group| &group.outputs)
    }

    /// The bytes of all tensors, if each group takes the candidate that `pick` gives.
    fn bytes_with(&self, pick: fn(&[Candidate]) -> Option<&Candidate>) -> u64 {
        let picked = self.groups.iter().filter_map(|group| pick(&group.candidates));
        self.fixed_bytes + picked.map(|candidate| candidate.bytes).sum::<u64>()
    }

    fn rooms(&self, targets: &[Target]) -> Result<Vec<Room>> {
        targets
            .iter()
            .zip(&self.recipe.limits)
            .map(|(target, &limit)| self.room(target, limit))
            .collect()
    }

    /// Refuses a limit that no mix fits.
    fn room(&self, target: &Target, limit: SizeLimit) -> Result<Room> {
        let target = target.clone().layout(self.layout);
        let mut smallest = self.bytes_with(|candidates| candidates.first());
        let most = match limit {
            SizeLimit::Bytes(bytes) => {
                smallest = self.lay_out(&target, &vec![0; self.groups.len()])?.summary.total_bytes;
                ensure!(
                    smallest <= bytes,
                    InvalidArgument,
                    "does not fit in {bytes} bytes; the smallest possible output takes {smallest} bytes, or {}",
                    size_rounded_up(smallest)
                );
                bytes
            }
            SizeLimit::Bits(bits) => {
                let fewest = 8.0 * smallest as f64 / self.weights;
                ensure!(
                    fewest <= bits,
                    InvalidArgument,
                    "does not fit in {bits} bits a weight; the smallest possible output takes {}",
                    (fewest * 100.0).ceil() / 100.0
                );
                (bits.min(64.0) * self.weights / 8.0) as u64
            }
            SizeLimit::Usual => self.usual_bytes()?,
        };
        Ok(Room { target, limit, smallest, most: most.max(smallest) })
    }

    /// The bytes of all tensors, if the groups were as in the engine's usual 4-bit file.
    fn usual_bytes(&self) -> Result<u64> {
        let bits_of =
            self.layout.writable()?.usual_bits().expect("the limit comes from the layout");

        let bits =
            self.outputs().map(|view| view.len() as f64 * bits_of(view, self.layers, self.is_tied));
        Ok(self.fixed_bytes + (bits.sum::<f64>() / 8.0) as u64)
    }

    /// An output tensor's share of the importance of the source tensors that it has rows of.
    fn share_of(&self, measured: &[f64], view: &View) -> f64 {
        let tensors = || view.sources().iter().map(|source| source.tensor);
        let len_of =
            |tensor: usize| self.source.tensors()[tensor].shape().iter().product::<usize>();
        let share = view.len() as f64 / tensors().map(len_of).sum::<usize>() as f64;
        share * tensors().map(|tensor| measured[tensor]).sum::<f64>()
    }

    fn guess_importances(&self, surveys: &[Vec<Survey>]) -> Vec<f64> {
        let surveyed = self.outputs().zip(surveys.iter().flatten());
        let weights: Vec<_> =
            surveyed.map(|(view, survey)| Weight { view, peak: survey.peak }).collect();
        importances(&weights, self.is_tied)
    }

    /// An offer for each candidate of each group. `importances` has one entry per output tensor.
    fn offers(&self, surveys: &[Vec<Survey>], importances: Vec<f64>) -> Vec<Vec<Offer>> {
        let mut importances = importances.into_iter();
        let of_group = |(group, surveys): (&Group, &Vec<Survey>)| {
            let weighted: Vec<_> = surveys.iter().zip(importances.by_ref()).collect();
            let offer = |(index, candidate): (usize, &Candidate)| {
                let losses =
                    weighted.iter().map(|(survey, importance)| importance * survey.errors[index]);
                Offer { bytes: candidate.bytes - group.candidates[0].bytes, loss: losses.sum() }
            };
            group.candidates.iter().enumerate().map(offer).collect()
        };
        self.groups.iter().zip(surveys).map(of_group).collect()
    }

    /// The best mix that fits.
    fn fill(&self, mut offers: Vec<Vec<Offer>>, room: &Room) -> Result<Plan<'a>> {
        let mut best = (vec![0; offers.len()], room.smallest);
        let mut spare = room.most - room.smallest;
        let pick = |offers: &Vec<_>, spare: u64| {
            knapsack::pick(offers, spare.saturating_sub(room.slack())..=spare)
        };
        if let Some(q4_k_m) = &self.q4_k_m {
            if room.limit == SizeLimit::Usual {
                offers = q4_k_m.hold_to_mxfp4(&self.groups, &offers, |offers| pick(offers, spare));
            }
            let bytes = self.bytes_with(|candidates| candidates.first()) as f64 + spare as f64;
            offers = q4_k_m.price_time(&offers, bytes / self.usual_bytes()? as f64, |offers| {
                pick(offers, spare)
            });
        }
        for _ in 0..ATTEMPTS {
            let picks = pick(&offers, spare);
            let plan = self.lay_out(&room.target, &picks)?;
            let bytes = room.used_by(&plan);
            let used: u64 =
                offers.iter().zip(&picks).map(|(offers, &pick)| offers[pick].bytes).sum();
            let corrected = (used + room.most).saturating_sub(bytes);
            if bytes <= room.most && (corrected == spare || bytes >= room.most - room.slack()) {
                return Ok(plan);
            } else if (best.1..=room.most).contains(&bytes) {
                best = (picks, bytes);
            }
            spare = corrected;
        }
        self.lay_out(&room.target, &best.0)
    }

    /// The plan in which each group has the candidate of this index.
    fn lay_out(&self, target: &Target, picks: &[usize]) -> Result<Plan<'a>> {
        let mut patterns = Vec::new();
        for (group, &pick) in self.groups.iter().zip(picks) {
            if let Some(method) = group.candidates[pick].method {
                let pattern = |glob| Pattern { glob, format: Some(method.encoding) };
                patterns.extend(group.globs().into_iter().map(pattern));
            }
        }
        patterns.extend_from_slice(&self.recipe.patterns);
        let recipe =
            Recipe { patterns, limits: Vec::new(), is_default: false, ..self.recipe.clone() };
        Draft::for_recipe(self.source, target.clone(), &recipe)?.follow(&recipe)
    }
}

impl Room {
    fn used_by(&self, plan: &Plan<'_>) -> u64 {
        if let SizeLimit::Bytes(_) = self.limit {
            plan.summary.total_bytes
        } else {
            tensor_bytes(plan)
        }
    }

    fn slack(&self) -> u64 {
        (self.most as f64 * SLACK) as u64
    }

    /// Adds the size that was asked for to a plan's report.
    fn note<'a>(&self, mut plan: Plan<'a>) -> Plan<'a> {
        if let SizeLimit::Bytes(bytes) = self.limit {
            plan.summary.target_bytes = Some(bytes);
        }
        let left = self.most - self.used_by(&plan);
        if left > self.slack() && self.limit != SizeLimit::Usual {
            plan.summary.warn([warning!(
                RoomLeft,
                "the output is {} under the target size: no larger mix is supported, small enough and as good",
                size(left)
            )]);
        }
        plan
    }
}

fn tensor_bytes(plan: &Plan<'_>) -> u64 {
    plan.own_tasks().map(|task| plan.slots(task).bytes()).sum()
}

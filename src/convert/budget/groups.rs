//! Finds the weights whose format a target size may choose, groups those that must share a format
//! (fused weights, MoE experts, tied embeddings), and lists each group's candidate formats.

use std::collections::BTreeMap;

use crate::block::ScaleRule;
use crate::checkpoint::layout::{Container, Content, Item};
use crate::checkpoint::{Activations, Layout};
use crate::convert::Recipe;
use crate::convert::engines::{Mixing, TargetEngines};
use crate::convert::plan::Plan;
use crate::convert::planning::draft::Draft;
use crate::convert::planning::selection::{along_inputs, fused_sets, vocabulary};
use crate::convert::recipe::SizeLimit;
use crate::convert::recipe::patterns::{last_matches, literal};
use crate::convert::task::Task;
use crate::encoding::Encoding;
use crate::encoding::method::Method;
use crate::error::Result;
use crate::family::{ExpertBlock, Family, Role, View, for_all_experts};
use crate::tensor::Format;

/// Tensors that get one format together.
pub(super) struct Group {
    /// Tensors of the source, with rows along their inputs.
    pub members: Vec<View>,
    /// The output's tensors that they become.
    pub outputs: Vec<View>,
    /// Their size in the baseline plan.
    pub baseline_bytes: u64,
    /// The formats that the group may take, the smallest first.
    pub candidates: Vec<Candidate>,
}

pub(super) struct Candidate {
    /// `None` leaves the group dense.
    pub method: Option<Method>,
    pub bytes: u64,
}

/// Tensors that share a format, and the tasks that write them.
#[derive(Default)]
struct Set<'a> {
    members: Vec<View>,
    tasks: Vec<&'a Task>,
}

/// Finds the groups. `baseline` is the recipe's plan without regard to the target size.
pub(super) fn find(draft: &Draft<'_>, baseline: &Plan<'_>, recipe: &Recipe) -> Result<Vec<Group>> {
    let grouper = Grouper {
        draft,
        baseline,
        recipe,
        engines: TargetEngines::of(&baseline.summary, &draft.model, recipe.gpu),
    };
    let leaders = leaders(draft.stored.len(), grouper.ties());
    let mut sets = BTreeMap::<_, Set<'_>>::new();
    for (view, &leader) in draft.stored.iter().zip(&leaders) {
        sets.entry(leader).or_default().members.push(along_inputs(draft.source, view));
    }
    for task in baseline.own_tasks() {
        sets.entry(leaders[task.view.first_tensor()]).or_default().tasks.push(task);
    }

    let matches = last_matches(&recipe.patterns, &draft.stored)?;
    let vocabulary = vocabulary(draft);
    let is_free = |view: &View| {
        let tensor = view.first_tensor();
        let info = draft.source.tensor_of(view);
        matches[tensor].is_none()
            && (view.role.reason_to_keep().is_none() || vocabulary.contains(&tensor))
            && draft.source.extra_file_of(info).is_none()
            && info.check_decodable().is_ok()
    };
    let mut groups = Vec::new();
    for Set { members, tasks } in sets.into_values() {
        if members.iter().all(is_free) && !tasks.is_empty() {
            groups.push(Group {
                candidates: grouper.candidates(&members, &tasks)?,
                members,
                outputs: tasks.iter().map(|task| task.view.clone()).collect(),
                baseline_bytes: grouper.baseline_bytes(&tasks),
            });
        }
    }
    Ok(groups)
}

struct Grouper<'a> {
    draft: &'a Draft<'a>,
    baseline: &'a Plan<'a>,
    recipe: &'a Recipe,
    engines: TargetEngines,
}

impl Grouper<'_> {
    /// The sets of tensors that must share a format.
    fn ties(&self) -> Vec<Vec<usize>> {
        let Draft { stored, model, .. } = self.draft;
        let mut ties = fused_sets(self.draft);
        // In every layout, experts share a format so that they can still be stacked.
        let blocks = ExpertBlock::among(stored, model.published_form());
        ties.extend(blocks.iter().flat_map(ExpertBlock::projections).map(<[_]>::to_vec));
        if self.draft.writable.container() != Container::Gguf {
            // transformers joins each expert's gate and up projections.
            ties.extend(blocks.iter().map(|block| block.projections()[..2].concat()));
        }
        if model.config.as_ref().is_some_and(Family::ties_head) {
            ties.push(vocabulary(self.draft));
        }
        let mixing = self.engines.mixing(model);
        let is_bound = |&tensor: &usize| match mixing {
            Mixing::Free => false,
            Mixing::OneForExperts => stored[tensor].role.is_expert(),
            Mixing::OneForAll => true,
        };
        let quantized = (0..stored.len()).filter(|&tensor| self.baseline.reasons[tensor].is_none());
        ties.push(quantized.filter(is_bound).collect());
        ties
    }

    /// The candidates of a group, which always include the baseline plan's choice.
    fn candidates(&self, members: &[View], tasks: &[&Task]) -> Result<Vec<Candidate>> {
        let usual = self.baseline.output.manifest.items[tasks[0].item].encoding();
        let mut candidates = Vec::new();
        let others = self.draft.writable.mixes(members[0].geometry().row_len).into_iter();
        let stored = self.draft.source.fp8_format_of(&members[0]).map(Encoding::Fp8);
        let mut named: Vec<_> = [self.recipe.format].into_iter().chain(stored).collect();
        named.dedup();
        named.retain(|named| !others.as_slice().contains(named));
        let others = others.chain(named).filter(|&format| Some(format) != usual);
        let others = others.filter(|&format| self.allows(members, format, usual.is_none()));
        for format in usual.into_iter().chain(others) {
            candidates.push(self.candidate(tasks, format)?);
        }
        if usual.is_none() {
            candidates.push(Candidate { method: None, bytes: self.baseline_bytes(tasks) });
        }
        candidates.sort_by_key(|candidate| candidate.bytes);
        Ok(candidates)
    }

    fn baseline_bytes(&self, tasks: &[&Task]) -> u64 {
        tasks.iter().map(|task| self.baseline.slots(task).bytes()).sum()
    }

    /// Whether a format may take the place of the recipe's: a wider one, or any of ggml's if the
    /// recipe names none and the size is the user's.
    fn may_replace(&self, role: Role, format: Encoding) -> bool {
        let (Recipe { is_default, limits, .. }, base) = (self.recipe, self.recipe.format_for(role));
        let is_open = *is_default && !limits.contains(&SizeLimit::Usual) && format.is_ggml();
        is_open || format == base || format.bits_per_weight() > base.bits_per_weight()
    }

    fn allows(&self, members: &[View], format: Encoding, is_dense: bool) -> bool {
        let Draft { writable, model, measures_inputs, .. } = self.draft;
        let takes = |view: &View| {
            writable.reason_against(model, view, format).is_none()
                && !self.draft.lacks_input_global_scale(self.recipe, view, format)
                && self.engines.runs(model, view.role, format)
        };
        let needs_calibration = format == Format::NVFP4
            && model.activations == Activations::Dynamic
            && writable.needs_input_global_scales()
            && !measures_inputs;
        let would_stand_out = is_dense && self.engines.mixing(model) == Mixing::OneForAll;
        // MLX has nothing between FP4 and 8 bits, so its usual size needs an embedding in FP4.
        let is_too_narrow = self.draft.layout == Layout::GGUF
            && self.recipe.limits.contains(&SizeLimit::Usual)
            && members[0].role.is_vocabulary()
            && format == self.recipe.format;
        self.may_replace(members[0].role, format)
            && !needs_calibration
            && !would_stand_out
            && !is_too_narrow
            && members.iter().all(takes)
    }

    fn candidate(&self, tasks: &[&Task], format: Encoding) -> Result<Candidate> {
        let manifest = &self.baseline.output.manifest;
        let mut method = self.recipe.method(format);
        if self.recipe.calibrates() {
            // Calibration searches the scales too.
            method.rule = Some(ScaleRule::Mse);
        }
        let mut bytes = 0;
        for task in tasks {
            let content = Content::quantized(format, task.view.axis);
            let item = Item { content, ..manifest.items[task.item].clone() };
            let placement = self.draft.writable.place(&manifest.model, &item)?;
            bytes += placement.bytes();
            method.has_global_scale = placement.global_scales.is_some();
        }
        Ok(Candidate { method: Some(method), bytes })
    }
}

impl Group {
    /// The encoding of each candidate; `None` for the dense one.
    pub fn encodings(&self) -> impl Iterator<Item = Option<Encoding>> {
        self.candidates.iter().map(|candidate| Some(candidate.method?.encoding))
    }

    pub fn weights(&self) -> usize {
        self.outputs.iter().map(View::len).sum()
    }

    pub fn is_vocabulary(&self) -> bool {
        self.members[0].role.is_vocabulary()
    }

    /// Globs that match the members: one for each, or one for all experts of a layer.
    pub fn globs(&self) -> Vec<String> {
        let glob = |view: &View| {
            let exact = literal(&view.name);
            let is_expert = matches!(view.role, Role::Expert { .. });
            for_all_experts(&exact).filter(|_| is_expert).unwrap_or(exact)
        };
        let mut globs: Vec<_> = self.members.iter().map(glob).collect();
        globs.sort();
        globs.dedup();
        globs
    }
}

/// Connected components: for each tensor, the lowest index that a chain of sets ties it to.
fn leaders(count: usize, ties: Vec<Vec<usize>>) -> Vec<usize> {
    let mut leaders: Vec<_> = (0..count).collect();
    let mut has_changed = true;
    while std::mem::take(&mut has_changed) {
        for set in &ties {
            let Some(first) = set.iter().map(|&tensor| leaders[tensor]).min() else { continue };
            for &tensor in set {
                has_changed |= std::mem::replace(&mut leaders[tensor], first) != first;
            }
        }
    }
    leaders
}

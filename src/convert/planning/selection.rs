//! Applies a recipe to each source tensor: a format, or a reason to keep it dense. Weights that
//! engines fuse (QKV, gate and up, MoE experts) get the same choice.

use std::collections::HashMap;

use super::draft::Draft;
use super::relayout::carried_fp8;
use crate::checkpoint::Checkpoint;
use crate::convert::Recipe;
use crate::convert::recipe::Pattern;
use crate::convert::recipe::patterns::last_matches;
use crate::encoding::Encoding;
use crate::encoding::method::Method;
use crate::error::{Result, error};
use crate::family::{
    ExpertBlock, KeepCode, Reason, Role, View, experts_of, fused_name, short_name,
};

/// What becomes of one tensor of the source.
#[derive(Clone, Debug)]
pub(in crate::convert) enum Choice {
    Quantize {
        method: Method,
        axis: usize,
    },
    /// Keep the source's codes and scales.
    CarryOver,
    /// Write dense values.
    Dense,
    /// Write dense values, for a reason that is reported to the user.
    Keep(Reason),
    /// Keep the source's FP8, for a reason that is reported to the user.
    KeepFp8(Reason),
    /// Write dense values, and fail if the dtype would round any.
    DecodeExactly,
}

impl Choice {
    pub fn is_kept(&self) -> bool {
        matches!(self, Self::Keep(_) | Self::KeepFp8(_))
    }

    pub fn quantizes(&self) -> bool {
        matches!(self, Self::Quantize { .. })
    }

    pub fn into_reason(self) -> Option<Reason> {
        if let Self::Keep(reason) | Self::KeepFp8(reason) = self { Some(reason) } else { None }
    }
}

/// One choice for each tensor of the source.
pub(in crate::convert) fn select(recipe: &Recipe, draft: &Draft<'_>) -> Result<Vec<Choice>> {
    let views = &draft.stored;
    let matches = last_matches(&recipe.patterns, views)?;
    let fused = fused_sets(draft);
    let asked = spread_matches(matches.clone(), &fused);
    let mut vocabulary = vocabulary(draft);
    vocabulary.retain(|&tensor| {
        recipe.quantizes_vocabulary && !draft.can_copy_ggml_blocks(&draft.source.tensors()[tensor])
    });
    let choose = |(tensor, view): (usize, &View)| {
        let is_direct = asked[tensor] == matches[tensor];
        let request =
            asked[tensor].map(|index| Request { pattern: &recipe.patterns[index], is_direct });
        let is_quantized_anyway = request.is_none() && vocabulary.contains(&tensor);
        let default =
            draft.writable.vocabulary_encoding(recipe.format).filter(|_| is_quantized_anyway);
        let quantized = default.map(|encoding| quantize(recipe, draft, view, encoding));
        quantized.filter(Choice::quantizes).unwrap_or_else(|| choose(recipe, draft, view, request))
    };
    let mut choices: Vec<_> = views.iter().enumerate().map(choose).collect();
    fused.iter().for_each(|set| keep_together(set, views, &mut choices));

    draft.given.check(draft.source, &choices)?;
    check_something_is_quantized(recipe, &asked, views, &choices)?;
    pass_fp8_through(draft, &fused, &mut choices);
    Ok(choices)
}

/// Leaves the source's FP8 as it is, wherever a tensor is kept or is to have that format.
fn pass_fp8_through(draft: &Draft<'_>, fused: &[Vec<usize>], choices: &mut [Choice]) {
    let mut formats: Vec<_> = draft.stored.iter().map(|view| carried_fp8(draft, view)).collect();
    for set in fused {
        if set.iter().any(|&tensor| formats[tensor] != formats[set[0]]) {
            set.iter().for_each(|&tensor| formats[tensor] = None);
        }
    }
    for (choice, format) in choices.iter_mut().zip(formats) {
        *choice = match (&*choice, format) {
            (Choice::Keep(reason), Some(format)) => Choice::KeepFp8(Reason::new(
                reason.code,
                format!("{}, in the source's {format}", reason.text),
            )),
            (Choice::Quantize { method, .. }, Some(format))
                if method.encoding == Encoding::Fp8(format) =>
            {
                Choice::CarryOver
            }
            _ => continue,
        };
    }
}

/// Refuses a recipe, or a pattern with a format, that leaves all its tensors dense.
fn check_something_is_quantized(
    recipe: &Recipe,
    asked: &[Option<usize>],
    views: &[View],
    choices: &[Choice],
) -> Result<()> {
    let mut decided = vec![Vec::new(); recipe.patterns.len()];
    for (tensor, pattern) in asked.iter().enumerate() {
        if let Some(pattern) = *pattern {
            decided[pattern].push(tensor);
        }
    }
    for (Pattern { glob, format }, tensors) in recipe.patterns.iter().zip(&decided) {
        if format.is_none() || tensors.is_empty() {
            continue;
        }
        if let Some(reasons) = all_kept(tensors, views, choices) {
            return Err(error!(
                InvalidArgument,
                "`{glob}` matches nothing that can be quantized{reasons}"
            ));
        }
    }
    // An embedding that is quantized by default alone does not make a quantized model.
    let is_asked_for = |&tensor: &usize| {
        choices[tensor].is_kept() || asked[tensor].is_some() || !views[tensor].role.is_vocabulary()
    };
    let all: Vec<_> = (0..views.len()).filter(is_asked_for).collect();
    match all_kept(&all, views, choices) {
        Some(reasons) => Err(error!(InvalidArgument, "nothing is left to quantize{reasons}")),
        None => Ok(()),
    }
}

/// Gives all tensors of a set the last pattern that matches any of them.
pub(in crate::convert) fn spread_matches(
    mut matches: Vec<Option<usize>>,
    sets: &[Vec<usize>],
) -> Vec<Option<usize>> {
    for set in sets {
        let last = set.iter().map(|&tensor| matches[tensor]).max().flatten();
        set.iter().for_each(|&tensor| matches[tensor] = last);
    }
    matches
}

/// The pattern that decides a tensor.
#[derive(Clone, Copy)]
struct Request<'a> {
    pattern: &'a Pattern,
    /// Whether the pattern matches the tensor itself, and not only one that is fused with it.
    is_direct: bool,
}

impl Request<'_> {
    fn reason_to_keep(self) -> Reason {
        let glob = &self.pattern.glob;
        match self.is_direct {
            true => Reason::new(KeepCode::Pattern, format!("matches `{glob}`")),
            false => {
                Reason::new(KeepCode::Fused, format!("engines fuse it with a match of `{glob}`"))
            }
        }
    }
}

fn choose(recipe: &Recipe, draft: &Draft<'_>, view: &View, request: Option<Request<'_>>) -> Choice {
    let asked = request.and_then(|request| request.pattern.format);
    let asked = asked.filter(|_| view.role.input_axis(view.shape.len()).is_some());
    if asked.is_none() {
        let by_pattern = || request.map(Request::reason_to_keep);
        let by_file = || {
            let file = draft.source.extra_file_of(draft.source.tensor_of(view))?;
            Some(Reason::new(KeepCode::OutsideModel, format!("in `{file}`, outside the model")))
        };
        if let Some(reason) = view.role.reason_to_keep().or_else(by_pattern).or_else(by_file) {
            return Choice::Keep(reason);
        }
    }
    quantize(recipe, draft, view, asked.unwrap_or(recipe.format_for(view.role)))
}

/// Quantizes a tensor, unless the layout cannot hold that.
fn quantize(recipe: &Recipe, draft: &Draft<'_>, view: &View, encoding: Encoding) -> Choice {
    let rows = along_inputs(draft.source, view);
    let encoding = encoding.for_rows(rows.geometry().row_len);
    let unmeasured = draft.lacks_input_global_scale(recipe, view, encoding).then(|| {
        Reason::new(
            KeepCode::Layout,
            "calibration never sees its inputs, which nvfp4 needs a scale for",
        )
    });
    match draft.writable.reason_against(&draft.model, &rows, encoding).or(unmeasured) {
        Some(reason) => Choice::Keep(reason),
        None => Choice::Quantize { method: recipe.method(encoding), axis: rows.axis },
    }
}

/// The token embedding and the output heads (`lm_head`).
pub(in crate::convert) fn vocabulary(draft: &Draft<'_>) -> Vec<usize> {
    let matrices = || {
        draft.stored.iter().filter(|view| {
            view.shape.len() == 2
                && draft.source.extra_file_of(draft.source.tensor_of(view)).is_none()
        })
    };
    let embeddings = matrices().filter(|view| view.role == Role::Embedding);
    let rank = |view: &&View| (draft.source.has_vocabulary_of(view.shape[0]), view.len());
    let Some(largest) = embeddings.max_by_key(rank) else { return Vec::new() };
    let is_alike = |view: &&View| view.role.is_vocabulary() && view.shape[0] == largest.shape[0];
    matrices().filter(is_alike).map(View::first_tensor).collect()
}

/// The view of a stored tensor whose rows run along the axis that it would be quantized along.
pub(in crate::convert) fn along_inputs(source: &Checkpoint, view: &View) -> View {
    let input_axis = view.role.input_axis(view.shape.len());
    let axis =
        input_axis.filter(|_| source.tensor_of(view).format().is_none()).unwrap_or(view.axis);
    view.clone().along(axis).expect("it is whole")
}

/// The sets of tensors that become one in the output or in its engines, and so share a format.
pub(in crate::convert) fn fused_sets(draft: &Draft<'_>) -> Vec<Vec<usize>> {
    if draft.writable.naming().is_none() {
        return Vec::new();
    }
    let blocks = ExpertBlock::among(&draft.stored, draft.model.published_form());
    if !draft.writable.is_for_servers() {
        return blocks.iter().flat_map(ExpertBlock::projections).map(<[_]>::to_vec).collect();
    }
    fused_by_engines(&draft.stored, &blocks)
}

/// The sets that an engine runs as one, if it fuses layers and all experts of a block.
pub(in crate::convert) fn fused_by_engines(
    views: &[View],
    blocks: &[ExpertBlock],
) -> Vec<Vec<usize>> {
    let mut by_name = HashMap::<_, Vec<_>>::new();
    for (tensor, view) in views.iter().enumerate() {
        let name = experts_of(&view.name).map(str::to_owned).or_else(|| fused_name(&view.name));
        if let Some(name) = name.filter(|_| matches!(view.role, Role::Linear | Role::Stack(_))) {
            by_name.entry(name).or_default().push(tensor);
        }
    }
    blocks.iter().map(|block| block.tensors().collect()).chain(by_name.into_values()).collect()
}

/// Keeps all tensors of a fused set dense if any one must stay dense.
fn keep_together(set: &[usize], views: &[View], choices: &mut [Choice]) {
    let Some(&kept) = set.iter().find(|&&tensor| choices[tensor].is_kept()) else {
        return;
    };
    let leaf = short_name(&views[kept].name).rsplit('.').next().unwrap_or_default();
    for &tensor in set {
        if !choices[tensor].is_kept() {
            let text = format!("engines fuse it with a `{leaf}` that stays dense");
            choices[tensor] = Choice::Keep(Reason::new(KeepCode::Fused, text));
        }
    }
}

/// The reasons of the largest tensors, to append to a message, if all these tensors stay dense.
fn all_kept(indices: &[usize], views: &[View], choices: &[Choice]) -> Option<String> {
    let reason = |&index: &usize| match &choices[index] {
        Choice::Keep(reason) => Some((&views[index], &reason.text)),
        _ => None,
    };
    let mut kept = indices.iter().map(reason).collect::<Option<Vec<_>>>()?;
    kept.sort_by_key(|(view, _)| std::cmp::Reverse(view.len()));
    Some(kept.iter().take(3).map(|(view, reason)| format!("; `{}`: {reason}", view.name)).collect())
}

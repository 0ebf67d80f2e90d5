//! Choosing a format for each tensor, or a reason to keep it.

use std::collections::HashMap;

use globset::{Glob, GlobMatcher};

use super::Recipe;
use super::draft::Draft;
use super::method::Method;
use crate::error::{Result, ensure, error, near_misses};
use crate::family::{Block, KeepCode, Reason, Role, View, experts_of, fused_name};
use crate::tensor::Format;

/// What becomes of one tensor of the source.
#[derive(Clone, Debug)]
pub(super) enum Choice {
    Quantize {
        method: Method,
        axis: usize,
    },
    /// It keeps its codes and scales.
    CarryOver,
    /// It is written as plain values.
    Dense,
    /// The same, for a reason that the user is told.
    Keep(Reason),
    /// The same, and it is an error if that rounds one.
    DecodeExactly,
}

impl Choice {
    pub fn into_reason(self) -> Option<Reason> {
        if let Self::Keep(reason) = self { Some(reason) } else { None }
    }
}

struct Pattern<'a> {
    text: &'a str,
    glob: GlobMatcher,
    /// `None` keeps.
    format: Option<Format>,
}

/// One choice for each tensor of the source.
pub(super) fn select(recipe: &Recipe, draft: &Draft<'_>) -> Result<Vec<Choice>> {
    let views = &draft.stored;
    let patterns = recipe.patterns.iter().map(|(text, format)| Pattern::new(text, *format, views));
    let patterns = patterns.collect::<Result<Vec<_>>>()?;
    let last_match = |view| patterns.iter().rposition(|pattern| pattern.matches(view));
    let mut asked: Vec<_> = views.iter().map(last_match).collect();
    let fused = fused_sets(draft);
    for set in &fused {
        let last = set.iter().map(|&tensor| asked[tensor]).max().flatten();
        set.iter().for_each(|&tensor| asked[tensor] = last);
    }
    let choose = |(view, asked): (&View, &Option<usize>)| {
        choose(recipe, draft, view, asked.map(|index| &patterns[index]))
    };
    let mut choices: Vec<_> = views.iter().zip(&asked).map(choose).collect();
    fused.iter().for_each(|set| keep_together(set, views, &mut choices));

    for (index, Pattern { text, .. }) in
        patterns.iter().enumerate().filter(|(_, pattern)| pattern.format.is_some())
    {
        let own: Vec<_> = (0..views.len()).filter(|&view| asked[view] == Some(index)).collect();
        if let Some(reasons) = all_kept(&own, views, &choices).filter(|_| !own.is_empty()) {
            return Err(error!(
                InvalidArgument,
                "`{text}` matches nothing that can be quantized{reasons}"
            ));
        }
    }
    let all: Vec<_> = (0..views.len()).collect();
    match all_kept(&all, views, &choices) {
        Some(reasons) => Err(error!(InvalidArgument, "nothing is left to quantize{reasons}")),
        None => Ok(choices),
    }
}

fn choose(
    recipe: &Recipe,
    draft: &Draft<'_>,
    view: &View,
    pattern: Option<&Pattern<'_>>,
) -> Choice {
    let input_axis = view.role.input_axis(view.shape.len());
    let asked = pattern.and_then(|pattern| pattern.format).filter(|_| input_axis.is_some());
    let tensor = draft.source.behind(view);
    if asked.is_none() {
        let by_role = view.role.reason_to_keep();
        let by_pattern = || pattern.map(|pattern| pattern.reason_to_keep(view));
        let by_file = || {
            draft.source.extra_file_of(tensor).map(|file| {
                Reason::new(KeepCode::OutsideModel, format!("in `{file}`, outside the model"))
            })
        };
        if let Some(reason) = by_role.or_else(by_pattern).or_else(by_file) {
            return Choice::Keep(reason);
        }
    }
    let axis = input_axis.filter(|_| tensor.format().is_none()).unwrap_or(view.axis);
    let format = asked.unwrap_or(recipe.format);
    let rows = view.clone().along(axis).expect("it is whole");
    match draft.writable.objection(&draft.model, &rows, format) {
        Some(objection) => Choice::Keep(objection),
        None => Choice::Quantize { method: recipe.method(format), axis },
    }
}

impl<'a> Pattern<'a> {
    fn new(text: &'a str, format: Option<Format>, views: &[View]) -> Result<Self> {
        let glob = Glob::new(text).map_err(|cause| error!(InvalidArgument, "{cause}"))?;
        let pattern = Self { text, glob: glob.compile_matcher(), format };
        ensure!(
            views.iter().any(|view| pattern.matches(view)),
            InvalidArgument,
            "`{text}` matches no tensor (a pattern covers the whole name, as in `*.down_proj`){}",
            near_misses(text, views.iter().map(|view| &*view.name))
        );
        Ok(pattern)
    }

    fn matches(&self, view: &View) -> bool {
        self.glob.is_match(&*view.name)
            || view.module().is_some_and(|module| self.glob.is_match(module))
    }

    fn reason_to_keep(&self, view: &View) -> Reason {
        match self.matches(view) {
            true => Reason::new(KeepCode::Pattern, format!("matches `{}`", self.text)),
            false => Reason::new(
                KeepCode::Fused,
                format!("engines fuse it with a match of `{}`", self.text),
            ),
        }
    }
}

/// The sets of tensors that become one in the output or in its engines, and so share a format.
fn fused_sets(draft: &Draft<'_>) -> Vec<Vec<usize>> {
    if draft.writable.naming().is_none() {
        return Vec::new();
    }
    let blocks = Block::among(&draft.stored, draft.model.published_form());
    if !draft.writable.fuses_layers() {
        return blocks.iter().flat_map(Block::projections).map(<[_]>::to_vec).collect();
    }
    let mut by_name = HashMap::<_, Vec<_>>::new();
    for (tensor, view) in draft.stored.iter().enumerate() {
        let name = experts_of(&view.name).map(str::to_owned).or_else(|| fused_name(&view.name));
        if let Some(name) = name.filter(|_| matches!(view.role, Role::Linear | Role::Stack(_))) {
            by_name.entry(name).or_default().push(tensor);
        }
    }
    blocks.iter().map(|block| block.tensors().collect()).chain(by_name.into_values()).collect()
}

/// If one of a set must stay dense, all do.
fn keep_together(set: &[usize], views: &[View], choices: &mut [Choice]) {
    let Some(&kept) = set.iter().find(|&&tensor| matches!(choices[tensor], Choice::Keep(_))) else {
        return;
    };
    for &tensor in set {
        if !matches!(choices[tensor], Choice::Keep(_)) {
            let leaf = views[kept]
                .module()
                .unwrap_or(&views[kept].name)
                .rsplit('.')
                .next()
                .unwrap_or_default();
            let text = format!("engines fuse it with a `{leaf}` that stays dense");
            choices[tensor] = Choice::Keep(Reason::new(KeepCode::Fused, text));
        }
    }
}

/// If all of these are kept, the reasons of the largest, to append to a message.
fn all_kept(indices: &[usize], views: &[View], choices: &[Choice]) -> Option<String> {
    let reason = |&index: &usize| match &choices[index] {
        Choice::Keep(reason) => Some((&views[index], &reason.text)),
        _ => None,
    };
    let mut kept = indices.iter().map(reason).collect::<Option<Vec<_>>>()?;
    kept.sort_by_key(|(view, _)| std::cmp::Reverse(view.len()));
    Some(kept.iter().take(3).map(|(view, reason)| format!("; `{}`: {reason}", view.name)).collect())
}

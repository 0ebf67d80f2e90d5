//! Choosing a format for each tensor, or a reason to keep it.

use std::collections::HashMap;

use globset::{Glob, GlobMatcher};

use super::Recipe;
use crate::checkpoint::{Item, Model, TensorInfo, Writable};
use crate::error::{Result, ensure, error, near_misses};
use crate::family::{Role, experts_of, fused_name};
use crate::tensor::Format;

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Choice {
    Quantize { format: Format, axis: usize },
    Keep(String),
}

/// One choice for each item.
pub(super) fn select(
    recipe: &Recipe,
    layout: &dyn Writable,
    model: &Model<'_>,
    sources: &[TensorInfo],
    items: &[Item],
) -> Result<Vec<Choice>> {
    let globs =
        recipe.patterns.iter().map(|(glob, _)| compile(glob, items)).collect::<Result<Vec<_>>>()?;
    let last_match = |item: &Item| globs.iter().rposition(|glob| is_match(glob, item));
    let mut asked: Vec<_> = items.iter().map(last_match).collect();
    if layout.fuses_layers() {
        spread_over_fused(items, &mut asked);
    }
    let choose = |((item, source), pattern): ((&Item, &TensorInfo), &Option<usize>)| {
        let axis = item
            .role
            .input_axis(item.shape.len())
            .map(|axis| source.plain().map_or(source.row_axis(), |_| axis));
        let wanted = match (
            pattern.map(|index| (&recipe.patterns[index], &globs[index])),
            item.role.reason_to_keep(),
        ) {
            (Some(((_, Some(format)), _)), _) if axis.is_some() => *format,
            (_, Some(reason)) => return Choice::Keep(reason.into()),
            (Some(((text, _), glob)), _) if is_match(glob, item) => {
                return Choice::Keep(format!("matches `{text}`"));
            }
            (Some(((text, _), _)), _) => {
                return Choice::Keep(format!("engines fuse it with a match of `{text}`"));
            }
            (None, None) => recipe.format,
        };
        let axis = axis.expect("roles without an axis have a reason to be kept");
        match (&item.extra_file, layout.objection(model, item, wanted, axis)) {
            (Some(file), _) if pattern.is_none() => {
                Choice::Keep(format!("in `{file}`, outside the model"))
            }
            (_, Some(objection)) => Choice::Keep(objection),
            _ => Choice::Quantize { format: wanted, axis },
        }
    };
    let choices: Vec<_> = items.iter().zip(sources).zip(&asked).map(choose).collect();

    for (index, (glob, _)) in
        recipe.patterns.iter().enumerate().filter(|(_, (_, format))| format.is_some())
    {
        let own: Vec<_> = (0..items.len()).filter(|&item| asked[item] == Some(index)).collect();
        if let Some(reasons) = all_kept(&own, items, &choices).filter(|_| !own.is_empty()) {
            return Err(error!(
                InvalidArgument,
                "`{glob}` matches nothing that can be quantized{reasons}"
            ));
        }
    }
    let all: Vec<_> = (0..items.len()).collect();
    match all_kept(&all, items, &choices) {
        Some(reasons) => Err(error!(InvalidArgument, "nothing is left to quantize{reasons}")),
        None => Ok(choices),
    }
}

fn is_match(glob: &GlobMatcher, item: &Item) -> bool {
    glob.is_match(&item.name) || item.module().is_some_and(|module| glob.is_match(module))
}

fn compile(text: &str, items: &[Item]) -> Result<GlobMatcher> {
    let glob =
        Glob::new(text).map_err(|cause| error!(InvalidArgument, "{cause}"))?.compile_matcher();
    ensure!(
        items.iter().any(|item| is_match(&glob, item)),
        InvalidArgument,
        "`{text}` matches no tensor (a pattern covers the whole name, as in `*.down_proj`){}",
        near_misses(text, items.iter().map(|item| item.name.as_str()))
    );
    Ok(glob)
}

/// Gives all weights that an engine fuses the last pattern that matched any of them.
fn spread_over_fused(items: &[Item], asked: &mut [Option<usize>]) {
    let group = |item: &Item| {
        let group = experts_of(&item.name).map(str::to_owned).or_else(|| fused_name(&item.name));
        group.filter(|_| matches!(item.role, Role::Linear | Role::Experts(_)))
    };
    let mut by_group = HashMap::<_, usize>::new();
    for (item, pattern) in items.iter().zip(&*asked) {
        if let (Some(pattern), Some(group)) = (*pattern, group(item)) {
            let last = by_group.entry(group).or_default();
            *last = pattern.max(*last);
        }
    }
    for (item, pattern) in items.iter().zip(asked) {
        *pattern = group(item).and_then(|group| by_group.get(&group).copied()).or(*pattern);
    }
}

/// If all of these are kept, the reasons of the largest, to append to a message.
fn all_kept(indices: &[usize], items: &[Item], choices: &[Choice]) -> Option<String> {
    let reason = |&index: &usize| match &choices[index] {
        Choice::Keep(reason) => Some((&items[index], reason)),
        Choice::Quantize { .. } => None,
    };
    let mut kept = indices.iter().map(reason).collect::<Option<Vec<_>>>()?;
    kept.sort_by_key(|(item, _)| std::cmp::Reverse(item.shape.iter().product::<usize>()));
    Some(kept.iter().take(3).map(|(item, reason)| format!("; `{}`: {reason}", item.name)).collect())
}

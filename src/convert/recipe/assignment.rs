//! Applies a recipe to the tensor names and shapes of an in-memory model, such as a PyTorch module,
//! without a checkpoint.

use std::collections::HashMap;

use ndarray::Axis;

use super::patterns::last_matches;
use crate::block::ScaleRule;
use crate::convert::Recipe;
use crate::convert::planning::selection::{fused_by_engines, spread_matches};
use crate::error::{Locate, Result, ensure, error};
use crate::family::{
    Config, ExpertBlock, ExpertForm, TensorHeader, Values, View, fused_name, roles,
};
use crate::tensor::{Format, checked_len};

/// How a [`Recipe`] would [quantize](assign) one tensor.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Assignment {
    /// The tensor's format.
    pub format: Format,
    /// The scale rule, or `None` for the format's default.
    pub scale_rule: Option<ScaleRule>,
    /// The input axis, along which blocks run.
    pub block_axis: Axis,
    /// The fusion group: engines fuse tensors with the same number, so they share one NVFP4 global
    /// scale.
    pub group: usize,
    /// Whether a pattern has decided the format.
    pub is_set: bool,
}

/// Assigns a format to each float tensor of a model, given its name and shape: `None` for one that
/// stays dense. Whether a layout could store the result is not checked.
///
/// ```
/// use microscale::{Format, Recipe, assign};
///
/// let names = ["attn.q_proj.weight", "attn.v_proj.weight", "attn.o_proj.weight", "lm_head.weight"];
/// let recipe = Recipe::new(Format::MXFP4).set("*.v_proj", Format::NVFP4);
/// let assigned = assign(&recipe, names.map(|name| (name, &[64, 64][..])))?;
/// let [Some(q), Some(v), Some(o), None] = assigned[..] else { panic!("the head stays dense") };
/// assert_eq!([q.format, v.format, o.format], [Format::NVFP4, Format::NVFP4, Format::MXFP4]);
/// assert!(q.group == v.group && q.group != o.group);
/// # Ok::<(), microscale::Error>(())
/// ```
///
/// # Errors
///
/// If a pattern matches nothing, if a format is FP8 or one of ggml's, or if a shape is too large.
pub fn assign<'t>(
    recipe: &Recipe,
    tensors: impl IntoIterator<Item = (&'t str, &'t [usize])>,
) -> Result<Vec<Option<Assignment>>> {
    if let Some(other) = recipe.formats().find(|format| format.format().is_none()) {
        return Err(error!(
            Unsupported,
            "{other} exists only in a checkpoint, and not as a tensor in memory"
        ));
    }
    let outline = |(name, shape)| TensorHeader { name, shape, values: Values::Floats };
    let views = views_of(&tensors.into_iter().map(outline).collect::<Vec<_>>())?;
    let fused = fused_by_engines(&views, &ExpertBlock::among(&views, ExpertForm::ONE_BY_ONE));
    let asked = spread_matches(last_matches(&recipe.patterns, &views)?, &fused);

    let mut groups = HashMap::new();
    let assignment = |(index, view): (usize, &View)| {
        let format = match asked[index] {
            Some(pattern) => recipe.patterns[pattern].format?,
            None => view.role.reason_to_keep().is_none().then_some(recipe.format)?,
        };
        let group = fused_name(&view.name).map(|name| *groups.entry(name).or_insert(index));
        Some(Assignment {
            format: format.format()?,
            scale_rule: recipe.method(format).rule,
            block_axis: Axis(view.role.input_axis(view.shape.len())?),
            group: group.unwrap_or(index),
            is_set: asked[index].is_some(),
        })
    };
    Ok(views.iter().enumerate().map(assignment).collect())
}

fn views_of(outlines: &[TensorHeader<'_>]) -> Result<Vec<View>> {
    for TensorHeader { name, shape, .. } in outlines {
        check_len(shape).in_tensor(name)?;
    }
    // Passing a config, even an empty one, has the names read as those of a model.
    let roles = roles(outlines, Some(&Config::default()));
    let view = |(index, TensorHeader { name, shape, .. }): (usize, &TensorHeader<'_>)| {
        View::new(index, (*name).into(), shape, shape.len().saturating_sub(1), roles[index])
    };
    Ok(outlines.iter().enumerate().map(view).collect())
}

fn check_len(shape: &[usize]) -> Result<()> {
    ensure!(checked_len(shape).is_some(), Shape, "shape {shape:?} is too large");
    Ok(())
}

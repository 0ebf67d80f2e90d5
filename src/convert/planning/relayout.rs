//! Checks for `Plan::relayout`: whether a tensor's codes, scales and NVFP4 global scales can be
//! carried into another layout without loss.

use super::draft::Draft;
use super::selection::Choice;
use crate::block::TensorFactor;
use crate::checkpoint::Layout;
use crate::checkpoint::decode::blocks::GlobalScaleForm;
use crate::checkpoint::layout::inputs::Scheme;
use crate::checkpoint::layout::{Content, Item, Naming};
use crate::checkpoint::write::slots::Slots;
use crate::convert::task::Task;
use crate::encoding::fp8::Fp8Format;
use crate::error::{Error, Result, error};
use crate::family::{KeepCode, Role, View};
use crate::tensor::Format;
use crate::warning::{Warning, warning};

/// Chooses how the draft's layout stores a source tensor without loss.
pub(in crate::convert) fn carry_over(draft: &Draft<'_>, view: &View) -> Result<Choice> {
    let tensor = draft.source.tensor_of(view);
    if tensor.plain().is_some() {
        return Ok(Choice::Dense);
    } else if draft.can_copy_ggml_blocks(tensor) || carried_fp8(draft, view).is_some() {
        return Ok(Choice::CarryOver);
    }
    // mlx-lm quantizes MoE routers, often in its affine scheme; other engines need them dense.
    let is_for_another_engine = draft.writable.naming().is_some_and(|naming| naming != Naming::Mlx);
    if view.role == Role::Router && (is_for_another_engine || tensor.format().is_none()) {
        return Ok(Choice::DecodeExactly);
    }
    // The embedding and the head are in a wide format of their layout's, which others may lack.
    if view.role.is_vocabulary()
        && !tensor.format().is_some_and(|format| draft.layout.can_write(format))
    {
        return Ok(Choice::DecodeExactly);
    }
    let Some(format) = tensor.format() else {
        return Err(lossy(
            draft.layout,
            &format!("it is {}, which that layout cannot hold", tensor.encoding()),
        ));
    };
    draft.layout.check_format(format.into())?;
    match draft.writable.unsupported_reason(&draft.model, view, format) {
        None if view.role.is_vocabulary() && would_lose_global_scale(draft, view)? => {
            Ok(Choice::DecodeExactly)
        }
        None => Ok(Choice::CarryOver),
        // MLX quantizes embeddings, which others hold dense.
        Some(_) if view.role.is_vocabulary() => Ok(Choice::DecodeExactly),
        Some(unsupported_reason) => Err(lossy(draft.layout, &unsupported_reason.text)),
    }
}

/// The format of a source tensor in FP8, if the draft's layout can store it unchanged.
pub(in crate::convert) fn carried_fp8(draft: &Draft<'_>, view: &View) -> Option<Fp8Format> {
    let Draft { source, writable, model, .. } = draft;
    let format = source.fp8_format_of(view).filter(|_| view.role.is_layer())?;
    let objection = writable.reason_against(model, view, format.into());
    let inputs = source.activations().declarations.inputs_of(source.tensor_of(view));
    let fits = writable.holds_encoding(format.into())
        && view.role.input_axis(view.shape.len()) == Some(view.axis)
        // Tiles that are cut short run no worse than they do in the source.
        && objection.is_none_or(|reason| reason.code == KeepCode::RaggedRows)
        // FP8 is always written with rounded inputs.
        && inputs != Some(&Scheme::Dense);
    fits.then_some(format)
}

fn would_lose_global_scale(draft: &Draft<'_>, view: &View) -> Result<bool> {
    let item = Item::of(view, Content::blocks(Format::NVFP4, view.axis));
    let has_global_scale =
        draft.source.read_global_scales(view)?.iter().any(|scale| scale.apply(1.0) != 1.0);
    Ok(has_global_scale && draft.writable.place(&draft.model, &item)?.global_scales.is_none())
}

pub(in crate::convert) fn check_global_scales_fit(
    global_scales: &[TensorFactor],
    slots: &Slots,
    layout: Layout,
) -> Result<()> {
    let fit = match slots.global_scale_form() {
        None => global_scales.iter().all(|global_scale| global_scale.apply(1.0) == 1.0),
        Some(_) => global_scales.len() == 1 || global_scales.len() == slots.global_scale_count(),
    };
    if fit {
        Ok(())
    } else {
        Err(lossy(layout, "that layout has no place for its nvfp4 global scale factor"))
    }
}

fn lossy(layout: Layout, why: &str) -> Error {
    error!(
        Unsupported,
        "cannot be converted to {layout} without loss: {why}; quantize it again instead"
    )
}

/// Warns if global scales are inverted, because one layout multiplies by them and the other
/// divides.
pub(in crate::convert) fn inversion_warning(tasks: &[Task], slots: &[Slots]) -> Option<Warning> {
    let is_inverted = |task: &Task| {
        let forms = task
            .action
            .global_scales()
            .map(GlobalScaleForm::fitting)
            .zip(slots[task.item].global_scale_form());
        forms.is_some_and(|(given, stored)| given != stored)
    };
    tasks.iter().any(is_inverted).then(|| {
        warning!(
            FactorInverted,
            "this layout stores the reciprocal of nvfp4's global scale factor, which can move values by 2^-23 of their size"
        )
    })
}

/// Whether weights that an engine fuses come with different formats or global scales.
pub(in crate::convert) fn is_uneven(group: &[Task], items: &[Item]) -> bool {
    group.array_windows().any(|[a, b]| {
        items[a.item].encoding() != items[b.item].encoding()
            || a.action.global_scales() != b.action.global_scales()
    })
}

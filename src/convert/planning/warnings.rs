//! Checks on a recipe's choices: warnings about dense MoE experts and double quantization, and
//! errors where quantizing would lose a LoRA adapter's update.

use super::selection::Choice;
use crate::checkpoint::{Checkpoint, TensorInfo};
use crate::container::Dtype;
use crate::convert::recipe::Recipe;
use crate::convert::report::summary::first_and_more;
use crate::error::{Result, error};
use crate::family::{View, is_low_rank};
use crate::warning::{Warning, warning};

/// Warns of dense experts, requantizing and widening. `views` and `choices` are per source tensor.
pub(in crate::convert) fn recipe_warnings(
    source: &Checkpoint,
    views: &[View],
    choices: &[Choice],
) -> Vec<Warning> {
    let mut warnings = Vec::new();
    let is_kept_stack = |(view, choice): &(&View, &Choice)| {
        view.role.is_expert() && view.shape.len() == 3 && matches!(choice, Choice::Keep(_))
    };
    if let count @ 1.. = views.iter().zip(choices).filter(is_kept_stack).count() {
        warnings.push(warning!(
            ExpertsKept,
            "{count} tensors of fused experts, usually most of such a model, were NOT quantized; see the reasons"
        ));
    }

    let quantizes = |test: fn(&TensorInfo) -> bool| {
        let mut all = source.tensors().iter().zip(choices);
        all.any(|(tensor, choice)| choice.quantizes() && test(tensor))
    };
    if quantizes(|tensor| tensor.is_quantized() || tensor.dtype().is_some_and(Dtype::is_fp8)) {
        warnings.push(warning!(
            QuantizedTwice,
            "the source is already quantized; quantizing twice loses more than starting from the original"
        ));
    }
    let is_widened = |(tensor, choice): &(&TensorInfo, &Choice)| {
        tensor.tiles().is_some() && matches!(choice, Choice::Keep(_))
    };
    let widened = source.tensors().iter().zip(choices).filter(is_widened);
    if let Some(names) = first_and_more(widened.map(|(tensor, _)| tensor.name())) {
        warnings.push(warning!(FormatWidened, "the source's FP8 is widened to dense values in {names}, since this layout's engines do not take it as it is"));
    }
    warnings
}

/// Warns of layers whose rows are too short for the recipe's format, and so take a wider one.
pub(in crate::convert) fn widening_warning(
    recipe: &Recipe,
    views: &[View],
    choices: &[Choice],
) -> Option<Warning> {
    let format = recipe.format;
    let wider = format.for_rows(1);
    let is_widened = |(view, choice): &(&View, &Choice)| matches!(choice, Choice::Quantize { method, axis } if method.encoding == wider && format.for_rows(view.shape[*axis]) != format);
    let names =
        first_and_more(views.iter().zip(choices).filter(is_widened).map(|(view, _)| &*view.name))?;
    Some(warning!(
        FormatWidened,
        "{format} needs rows that are multiples of 256, so {wider} stands in for it in {names}"
    ))
}

/// Refuses to quantize what would lose an adapter's update.
pub(in crate::convert) fn check_adapters(source: &Checkpoint, choices: &[Choice]) -> Result<()> {
    for (tensor, choice) in source.tensors().iter().zip(choices) {
        let Choice::Quantize { method, .. } = choice else { continue };
        let bits = 8.0 * tensor.unmerged().stored_bytes() as f64
            / tensor.shape().iter().product::<usize>() as f64;
        // If the new format is far coarser, the old rounding matters no more than bf16's.
        let is_coarser = method.encoding.bits_per_weight() + 2.0 <= bits;
        let cause = if is_low_rank(tensor.name()) {
            "is a factor of a LoRA, which no engine takes quantized; to merge a PEFT adapter, name its folder"
        } else if tensor.is_merged() && tensor.is_quantized() && !is_coarser {
            "is quantized already, so rounding it again would undo most of the adapter's update; merge the adapter into the unquantized model"
        } else {
            continue;
        };
        return tensor
            .locate_error(Err(error!(Unsupported, "{cause}; `Recipe::keep` leaves it dense")));
    }
    Ok(())
}

//! What a user should know of a recipe's choices, which go ahead all the same.

use super::selection::Choice;
use crate::checkpoint::{Checkpoint, TensorInfo};
use crate::container::Dtype;
use crate::family::View;
use crate::family::lora::is_low_rank;
use crate::warning::{Warning, warning};

/// `views` and `choices` go by the source's tensors.
pub(in crate::convert) fn cautions(
    source: &Checkpoint,
    views: &[View],
    choices: &[Choice],
) -> Vec<Warning> {
    let mut warnings = Vec::new();
    let is_kept_stack = |(view, choice): &(&View, &Choice)| {
        view.role.is_expert() && view.shape.len() == 3 && choice.is_kept()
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
    if source.is_quantized() || quantizes(|tensor| tensor.dtype().is_some_and(Dtype::is_fp8)) {
        warnings.push(warning!(
            QuantizedTwice,
            "the source is already quantized; quantizing twice loses more than starting from the original"
        ));
    }
    if quantizes(|tensor| tensor.is_merged() && tensor.is_quantized()) {
        warnings.push(warning!(
            UpdateLost,
            "weights that were quantized before round back to their old values, which can undo most of the adapter; merge it into the dense base, or keep them dense"
        ));
    }
    if quantizes(|tensor| is_low_rank(tensor.name())) {
        warnings.push(warning!(
            UnmergedAdapter,
            "the source holds the factors of a LoRA, which no engine takes quantized; to merge one of PEFT's, name its folder"
        ));
    }
    warnings
}

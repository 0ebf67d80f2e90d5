//! Weights in quantization schemes that this crate does not decode, such as GPTQ, AWQ or
//! bitsandbytes. Their codes are grouped with their scales and zero points, so that they can be
//! listed and are never misread as plain values.

use super::description::{Description, LayoutHints};
use super::pool::Pool;
use crate::checkpoint::decode::tensor_info::{Foreign, TensorInfo};
use crate::container::{Dtype, Scalar, TensorEntry};

/// The tensor names that quantized codes have within a module.
const CODES: [&str; 4] = ["weight", "weight_packed", "qweight", "W_q"];

/// The fallback layout for any other `quant_method`, such as GPTQ, AWQ or bitsandbytes.
pub(super) struct Other;

impl Description for Other {
    fn name(&self) -> &'static str {
        "other"
    }

    fn claims(&self, hints: &LayoutHints<'_>, _: &Pool) -> bool {
        !hints.config.quantization().is_null()
    }
}

/// Marks as undecodable every module whose weight is codes with companion tensors, such as scales.
/// It runs in every layout, on what that layout has left ungrouped.
pub(super) fn group_codes_with_scales(pool: &mut Pool, method: &str) {
    for module in CODES.into_iter().flat_map(|codes| modules_with(pool, codes)).collect::<Vec<_>>()
    {
        mark_undecodable(pool, &module, method);
    }
    // Stacked MoE experts are not named `weight`; their scales add a suffix to their own name.
    let codes = pool.parts().filter(|part| !part.dtype.is_dense_float() && part.shape.len() >= 2);
    for name in codes.map(|part| part.name.clone()).collect::<Vec<_>>() {
        let suffixes = pool.starting_with(&name).map(|other| &other[name.len()..]);
        let scales = suffixes.filter(|suffix| suffix.starts_with('_') && suffix.contains("scale"));
        let scales: Vec<_> = scales.map(str::to_owned).collect();
        if !scales.is_empty() {
            group(pool, &name, "", &scales, method);
        }
    }
}

/// Marks as undecodable any remaining tensor that may be codes: an unknown scheme may use any name.
pub(super) fn mark_remaining_codes(pool: &mut Pool, method: &str) {
    let may_be_codes = |part: &&TensorEntry| {
        // Position tables and attention masks have a leading axis of length 1.
        let has_rows = part.shape.len() >= 2 && part.shape[0] > 1;
        let is_mask_or_index = matches!(part.dtype, Dtype::Scalar(Scalar::BOOL | Scalar::I64));
        has_rows && !is_mask_or_index && !part.dtype.is_dense_float()
    };
    let names: Vec<_> = pool.parts().filter(may_be_codes).map(|part| part.name.clone()).collect();
    for name in names {
        group(pool, &name, "", &[], method);
    }
}

fn modules_with(pool: &Pool, leaf: &str) -> Vec<String> {
    let mut stems = pool.stems(leaf);
    stems.retain(|stem| stem.is_empty() || stem.ends_with('.'));
    stems
}

pub(super) fn mark_undecodable(pool: &mut Pool, module: &str, method: &str) {
    let is_codes =
        |leaf: &&str| pool.get(module, leaf).is_some_and(|t| !t.part.dtype.is_dense_float());
    let Some(leaf) = CODES.into_iter().find(is_codes) else { return };
    let is_companion = |other: &&str| {
        let known =
            ["scale", "zero", "g_idx", "biases", "SCB"].iter().any(|word| other.contains(word));
        *other != leaf && (other.starts_with("weight") || known && !other.contains('.'))
    };
    let leaves = pool.starting_with(module).map(|name| &name[module.len()..]);
    let others: Vec<_> = leaves.filter(is_companion).map(str::to_owned).collect();
    if !others.is_empty() {
        group(pool, module, leaf, &others, method);
    }
}

/// Groups codes with the tensors that decode them. `codes` and `others` are suffixes of `stem`.
fn group(pool: &mut Pool, stem: &str, codes: &str, others: &[String], method: &str) {
    let name = if codes.is_empty() { stem.to_owned() } else { format!("{stem}weight") };
    if let Some(codes) = pool.take(stem, codes) {
        let others = others.iter().filter_map(|other| pool.take(stem, other)).collect();
        let shape = codes.part.shape.clone();
        let scheme = format!("{method} in {}", codes.part.dtype);
        pool.add(TensorInfo {
            name: name.into(),
            shape,
            storage: Foreign { scheme, codes, others }.into(),
        });
    }
}

//! The GGUF layout, as llama.cpp loads it. This file reads: it maps ggml types to formats, and
//! pairs each weight with its `.scale` tensor, which is the global scale for NVFP4.

mod write;

pub(crate) use write::{
    active_experts, architecture, predicting_layers, type_in_q4_k_m, yarn_flags,
};

use super::description::{Description, LayoutHints};
use super::pool::Pool;
use super::writable::Writable;
use crate::checkpoint::decode::blocks::{Blocks, GlobalScaleForm, Packing, Scales};
use crate::checkpoint::decode::ggml_blocks;
use crate::checkpoint::decode::other_schemes::Scaled;
use crate::checkpoint::decode::tensor_info::{Foreign, Storage, TensorInfo};
use crate::container::gguf::TRUE_SHAPE;
use crate::container::{Dtype, StoredTensor, TensorEntry};
use crate::error::Result;
use crate::family::{ggml, short_name};
use crate::ggml::BlockType;
use crate::tensor::Format;

pub(crate) const ARCHITECTURE_KEY: &str = "general.architecture";

pub(super) struct Gguf;

/// The name of the global scale that belongs to a weight.
fn global_scale_name(weight: &str) -> String {
    format!("{}.scale", short_name(weight))
}

/// The name of a weight's `.scale`, if the file has one. Gemma 4 has a parameter of its router there.
fn scale_of(pool: &Pool, weight: &str) -> Option<String> {
    let name = global_scale_name(weight);
    let of_router =
        name.strip_suffix("ffn_down_exps.scale").map(|layer| format!("{layer}ffn_gate_inp.scale"));
    let has = |name: &str| pool.get(name, "").is_some();
    (has(&name) && !of_router.is_some_and(|name| has(&name))).then_some(name)
}

impl Description for Gguf {
    fn name(&self) -> &'static str {
        "gguf"
    }

    fn claims(&self, hints: &LayoutHints<'_>, _: &Pool) -> bool {
        hints.is_gguf
    }

    fn gather(&self, hints: &LayoutHints<'_>, pool: &mut Pool) -> Result<()> {
        for TensorEntry { name, dtype, .. } in pool.parts().cloned().collect::<Vec<_>>() {
            let true_shape = hints.metadata.get(&format!("{TRUE_SHAPE}{name}"));
            let has_scale = ggml::is_matmul_weight(&name) && scale_of(pool, &name).is_some();
            if matches!(dtype, Dtype::Scalar(_)) && true_shape.is_none() && !has_scale {
                continue;
            }
            let stored = pool.require(&name, "")?;
            let tensor = match true_shape {
                Some(shape) => reshaped(stored, shape),
                None => TensorInfo::whole(stored, storage_of),
            };
            add_with_scale(pool, tensor)?;
        }
        Ok(())
    }

    fn owns_metadata(&self, key: &str, _: &str) -> bool {
        key.starts_with(TRUE_SHAPE)
    }

    fn writable(&self) -> Option<&dyn Writable> {
        Some(self)
    }
}

/// Gives a tensor the original shape that the metadata records. `shape` is a JSON list.
fn reshaped(stored: StoredTensor, shape: &str) -> TensorInfo {
    let TensorEntry { name, dtype, .. } = &stored.part;
    let part = serde_json::from_str::<Vec<usize>>(shape)
        .map(|shape| TensorEntry::new(name.clone(), *dtype, shape));
    match part.ok().filter(|part| part.check().is_ok() && part.len() == stored.part.len()) {
        Some(part) => TensorInfo::whole(StoredTensor { part, ..stored }, storage_of),
        None => {
            let scheme = format!("ggml {dtype} across the rows of its `orig_shape`");
            TensorInfo::whole(stored, |codes| Foreign { scheme, codes, others: Vec::new() }.into())
        }
    }
}

/// Adds a weight with its `.scale` tensor. llama.cpp multiplies the matmul's output by that scale,
/// whatever the weight's type.
fn add_with_scale(pool: &mut Pool, mut tensor: TensorInfo) -> Result<()> {
    let name = scale_of(pool, &tensor.name).unwrap_or_default();
    if tensor.format() == Some(Format::NVFP4) {
        let global_scales = pool.take(&name, "");
        return pool.add_blocks(tensor, global_scales.zip(Some(GlobalScaleForm::Multiply)));
    }
    let matrices = if let [experts, _, _] = *tensor.shape() { experts } else { 1 };
    let is_scaled = ggml::is_matmul_weight(&tensor.name)
        && tensor.check_decodable().is_ok()
        && pool
            .get(&name, "")
            .is_some_and(|scales| [1, matrices.max(1)].contains(&scales.part.len()));
    if is_scaled {
        let scaled = Scaled { base: tensor.clone(), scales: pool.require(&name, "")? };
        tensor.storage = Storage::Scaled(Box::new(scaled));
    }
    pool.add(tensor);
    Ok(())
}

fn storage_of(elements: StoredTensor) -> Storage {
    let dtype = elements.part.dtype;
    if let Dtype::Scalar(_) = dtype {
        return Storage::Plain(elements);
    } else if BlockType::of(dtype).is_some() {
        return Storage::Ggml(elements);
    }
    let Some(format) = ggml_blocks::format_of(dtype) else {
        return Foreign { scheme: format!("ggml {dtype}"), codes: elements, others: Vec::new() }
            .into();
    };
    Storage::Blocks(Box::new(Blocks {
        format,
        axis: elements.part.shape.len() - 1,
        elements,
        packing: Packing::Ggml,
        scales: Scales::Interleaved,
        global_scales: None,
    }))
}

//! GGUF, as llama.cpp loads it.

pub(crate) mod packing;
mod restore;
mod tokenizer;
mod write;

pub(super) use restore::restore;
pub(crate) use write::architecture;

use super::description::{Description, Evidence};
use super::pool::Pool;
use super::writable::Writable;
use crate::checkpoint::read::blocks::{Blocks, FactorRole, Packing, Scales};
use crate::checkpoint::read::tensor_info::{Foreign, Storage, TensorInfo};
use crate::container::{Dtype, GgmlType, Part, Stored};
use crate::error::Result;
use crate::family::short_name;
use crate::tensor::Format;

const ARCHITECTURE_KEY: &str = "general.architecture";

pub(super) struct Gguf;

/// The name of the factor that belongs to a weight.
fn factor_name(weight: &str) -> String {
    format!("{}.scale", short_name(weight))
}

impl Description for Gguf {
    fn name(&self) -> &'static str {
        "gguf"
    }

    fn claims(&self, evidence: &Evidence<'_>, _: &Pool) -> bool {
        evidence.is_gguf
    }

    fn gather(&self, _: &Evidence<'_>, pool: &mut Pool) -> Result<()> {
        let quantized = pool.parts().filter(|part| matches!(part.dtype, Dtype::Ggml(_)));
        for Part { name, dtype, .. } in quantized.cloned().collect::<Vec<_>>() {
            let format = packing::format_of(dtype);
            let has_factor = format == Some(Format::NVFP4);
            let factors = has_factor.then(|| pool.take(&factor_name(&name), "")).flatten();
            let tensor = TensorInfo::whole(pool.require(&name, "")?, storage_of);
            pool.add_blocks(tensor, factors.zip(Some(FactorRole::Multiply)))?;
        }
        Ok(())
    }

    fn writable(&self) -> Option<&dyn Writable> {
        Some(self)
    }
}

fn storage_of(elements: Stored) -> Storage {
    let dtype = elements.part.dtype;
    if dtype == Dtype::from(GgmlType::Q8_0) {
        return Storage::Q8_0(elements);
    }
    let Some(format) = packing::format_of(dtype) else {
        return Foreign { scheme: format!("ggml {dtype}"), codes: elements, others: Vec::new() }
            .into();
    };
    Storage::Blocks(Box::new(Blocks {
        format,
        axis: elements.part.shape.len() - 1,
        elements,
        packing: Packing::Blocks,
        scales: Scales::Interleaved,
        factors: None,
    }))
}

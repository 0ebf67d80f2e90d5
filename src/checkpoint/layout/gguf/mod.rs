//! GGUF: read for any model, and written for the Llama architecture.

mod llama;
pub(crate) mod packing;
mod tokenizer;

use super::description::{Description, Evidence};
use super::item::{Content, Item, Placement};
use super::pool::Pool;
use super::spelling::Spelling;
use super::writable::{Container, Labels, Model, Writable, misfit};
use crate::checkpoint::read::blocks::{Blocks, FactorRole, Packing, Scales};
use crate::checkpoint::read::tensor_info::{Storage, TensorInfo};
use crate::container::gguf::Value;
use crate::container::{Dtype, GgmlType, Part, Scalar};
use crate::error::{Result, ensure, error};
use crate::family::{Role, View};
use crate::tensor::Format;

pub(super) struct Gguf;

fn dtype_of(format: Format) -> Option<Dtype> {
    packing::TYPES.iter().find(|(own, _)| *own == format).map(|&(_, ty)| ty.into())
}

/// The name of the factor that belongs to a weight.
fn factor_name(weight: &str) -> String {
    format!("{}.scale", weight.strip_suffix(".weight").unwrap_or(weight))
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
        for Part { name, dtype, shape } in quantized.cloned().collect::<Vec<_>>() {
            let format = packing::TYPES
                .iter()
                .find(|&&(_, ty)| dtype == Dtype::from(ty))
                .map(|(format, _)| *format);
            let has_factor = format == Some(Format::NVFP4);
            let factors = has_factor.then(|| pool.take(&factor_name(&name), "")).flatten();
            let tensor = TensorInfo::whole(pool.require(&name, "")?, |elements| match format {
                Some(format) => {
                    let (axis, packing, scales) =
                        (shape.len() - 1, Packing::Blocks, Scales::Interleaved);
                    Storage::Blocks(Box::new(Blocks {
                        format,
                        axis,
                        elements,
                        packing,
                        scales,
                        factors: None,
                    }))
                }
                None if dtype == Dtype::from(GgmlType::Q8_0) => Storage::Q8_0(elements),
                None => Storage::Foreign {
                    scheme: format!("ggml {dtype}"),
                    codes: elements,
                    others: Vec::new(),
                },
            });
            pool.add_blocks(tensor, factors.zip(Some(FactorRole::Multiply)))?;
        }
        Ok(())
    }

    fn writable(&self) -> Option<&dyn Writable> {
        Some(self)
    }
}

impl Writable for Gguf {
    fn loaded_by(&self) -> &[&str] {
        &["llama.cpp"]
    }

    fn container(&self) -> Container {
        Container::Gguf
    }

    fn holds_dense_models(&self) -> bool {
        true
    }

    fn holds(&self, format: Format) -> bool {
        dtype_of(format).is_some()
    }

    fn check_model(&self, model: &Model<'_>, views: &[View]) -> Result<()> {
        llama::check(model.config()?, views)
    }

    fn objection(&self, _: &Model<'_>, view: &View, format: Format) -> Option<String> {
        if format == Format::NVFP4 && matches!(view.role, Role::Embedding | Role::Head) {
            return Some("llama.cpp has no nvfp4 factor for embeddings or the output head".into());
        }
        misfit(view, &Spelling::usual(format), dtype_of(format)?.unit_len())
    }

    fn arrange(&self, model: &Model<'_>, views: Vec<View>) -> Result<Vec<View>> {
        llama::arrange(model.config()?, views)
    }

    fn place(&self, _: &Model<'_>, item: &Item) -> Result<Placement> {
        let name = &item.name;
        let dtype = match item.content {
            Content::Blocks { format, .. } => {
                dtype_of(format).ok_or_else(|| error!(Unsupported, "it cannot hold {format}"))?
            }
            Content::Plain(dtype) => {
                ensure!(
                    dtype.is_wide_float(),
                    Unsupported,
                    "llama.cpp cannot compute with {dtype}"
                );
                // llama.cpp aborts on norms and biases of any other type.
                if item.shape.len() == 1 || dtype == Scalar::F64 {
                    Scalar::F32.into()
                } else {
                    dtype
                }
            }
        };
        let factor = (Part::new(factor_name(name), Scalar::F32, [1]), FactorRole::Multiply);
        let factors = (item.format() == Some(Format::NVFP4)).then_some(factor);
        Ok(Placement { factors, ..Part::new(name, dtype, &*item.shape).into() })
    }

    fn label(&self, model: &Model<'_>, items: &[Item], labels: &mut Labels) -> Result<()> {
        let config = model.config()?;
        llama::label(config, labels)?;
        let file_types = [(Format::MXFP4, 38), (Format::NVFP4, 39)];
        let is_used = |format| items.iter().any(|item| item.format() == Some(format));
        if let Some((_, file_type)) = file_types.into_iter().find(|&(format, _)| is_used(format)) {
            labels.gguf_keys.push(("general.file_type".into(), Value::U32(file_type)));
            labels.gguf_keys.push(("general.quantization_version".into(), Value::U32(2)));
        }
        let folder = model.folder.ok_or_else(|| error!(Unsupported, "it needs a model folder"))?;
        labels.gguf_keys.extend(tokenizer::keys(folder, config)?);
        Ok(())
    }
}

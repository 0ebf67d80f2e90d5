//! Writing the GGUF layout: the ggml type of each tensor, and the GGUF metadata that llama.cpp
//! needs. The source is a model of a known family, or any other GGUF.

use std::collections::BTreeMap;

use super::{ARCHITECTURE_KEY, Gguf, global_scale_name};
use crate::checkpoint::decode::blocks::{GlobalScaleForm, Packing};
use crate::checkpoint::decode::ggml_blocks;
use crate::checkpoint::layout::item::{Content, Item, Placement};
use crate::checkpoint::layout::schema::StorageSchema;
use crate::checkpoint::layout::writable::{
    Container, Derived, IsQuantized, OutputMetadata, UsualBits, Writable, misfit,
};
use crate::checkpoint::layout::{Model, Naming};
use crate::container::gguf::Value;
use crate::container::{Dtype, Scalar, TensorEntry};
use crate::encoding::Encoding;
use crate::error::{Locate, Result, ensure, error};
use crate::family::ggml::{Ggml, Settings};
use crate::family::{Reason, Role, View, ggml, layer_of};
use crate::ggml::{GgmlFormat, SUPER_BLOCK_LEN};
use crate::tensor::Format;
use crate::warning::warning;

const FILE_TYPE_KEY: &str = "general.file_type";
const VERSION_KEY: &str = "general.quantization_version";
const PATH_KEYS: [&str; 2] = ["quantize.imatrix.file", "quantize.imatrix.dataset"];
/// The `general.file_type` that says "mostly this type", by the type's name.
#[rustfmt::skip]
const FILE_TYPES: [(&str, u32); 13] = [
    ("F32", 0), ("F16", 1), ("Q8_0", 7), ("Q5_0", 8), ("Q3_K", 11), ("Q4_K", 14), ("Q5_K", 16),
    ("Q6_K", 18), ("IQ4_NL", 25), ("IQ4_XS", 30), ("BF16", 32), ("MXFP4", 38), ("NVFP4", 39),
];

impl Writable for Gguf {
    fn container(&self) -> Container {
        Container::Gguf
    }

    fn naming(&self) -> Option<Naming> {
        Some(Naming::Gguf)
    }

    fn holds_dense_models(&self) -> bool {
        true
    }

    fn holds(&self, format: Format) -> bool {
        ggml_blocks::dtype_of(format).is_some()
    }

    fn check_model(&self, model: &Model, _: &[View]) -> Result<()> {
        if model.gguf_keys.is_none() {
            Settings::new(model.config()?, false)?;
        }
        Ok(())
    }

    /// Metal has no NVFP4 product, and a true Q8_0 loses less than MXINT8.
    fn mixes(&self, len: usize) -> Vec<Encoding> {
        use GgmlFormat as G;
        let wider: &[_] = match len.is_multiple_of(SUPER_BLOCK_LEN) {
            true => &[G::Q3_K, G::IQ4_XS, G::Q4_K, G::Q5_K, G::Q6_K, G::Q8_0],
            false => &[G::IQ4_NL, G::Q5_0, G::Q8_0],
        };
        [Format::MXFP4.into()]
            .into_iter()
            .chain(wider.iter().copied().map(Encoding::Ggml))
            .collect()
    }

    fn vocabulary_encoding(&self, linear: Encoding) -> Option<Encoding> {
        Some(
            if linear.bits_per_weight() < 8.0 { GgmlFormat::Q6_K } else { GgmlFormat::Q8_0 }.into(),
        )
    }

    /// A thousandth less than Q4_K_M, to make up for our longer header.
    fn usual_bits(&self) -> Option<UsualBits> {
        Some(|view, layers, is_tied| {
            0.999 * type_in_q4_k_m(view, layers, is_tied).bits_per_weight()
        })
    }

    fn unsupported_reason(&self, model: &Model, view: &View, format: Format) -> Option<Reason> {
        self.reason_against(model, view, format.into())
    }

    fn reason_against(&self, model: &Model, view: &View, format: Encoding) -> Option<Reason> {
        let may_be_head =
            view.role == Role::Embedding && model.config.as_ref().is_none_or(ggml::ties_head);
        if format == Format::NVFP4 && may_be_head {
            return Some(Reason::of_layout(
                "llama.cpp aborts on a tied nvfp4 embedding, which is the head too",
            ));
        } else if model.gguf_keys.is_some() && !ggml::is_matmul_weight(&view.name) {
            return Some(Reason::of_layout("llama.cpp may use this tensor outside a matmul"));
        } else if model.config.as_ref().is_some_and(|config| {
            model.gguf_keys.is_none() && ggml::stays_dense(config, &view.name)
        }) {
            return Some(Reason::of_layout("a GGUF holds towers, gates and latent keys dense"));
        }
        let dtype = match format {
            Encoding::Mx(format) => ggml_blocks::dtype_of(format)?,
            Encoding::Ggml(format) => format.dtype(),
            Encoding::Fp8(_) => return None,
        };
        misfit(view, &StorageSchema::usual(Format::MXFP4), dtype.unit_len())
    }

    fn takes_any_float(&self, model: &Model, view: &View) -> bool {
        model.gguf_keys.is_none() || ggml::is_matmul_weight(&view.name)
    }

    fn input_global_scale(
        &self,
        model: &Model,
        item: &Item,
        _: GlobalScaleForm,
    ) -> Option<(&'static str, GlobalScaleForm)> {
        has_global_scale(model, item).then_some(("input_scale", GlobalScaleForm::Multiply))
    }

    fn arrange(
        &self,
        model: &Model,
        views: Vec<View>,
        is_quantized: IsQuantized<'_>,
    ) -> Result<Vec<View>> {
        let mut config = model.config()?.clone();
        // An embedding model has no output head, and llama.cpp loads such a model as tied.
        let is_embedder = model.sentence_class.is_some()
            || config.get("architectures")[0]
                .as_str()
                .is_some_and(|class| class.ends_with("Model"));
        if is_embedder && views.iter().all(|view| view.role != Role::Head) {
            config.set_in_text("tie_word_embeddings", true.into());
        }
        let is_dense = !views.iter().any(is_quantized);
        ggml::arrange(&config, views, is_dense)
    }

    fn place(&self, model: &Model, item: &Item) -> Result<Placement> {
        let dtype = match item.content {
            Content::Blocks { format, .. } => ggml_blocks::dtype_of(format)
                .ok_or_else(|| error!(Unsupported, "GGUF cannot hold {format}"))?,
            Content::Ggml(format) => format.dtype(),
            Content::Fp8(format) => return self.place_fp8(item, format),
            Content::Dense(dtype) if model.gguf_keys.is_some() => dtype,
            Content::Dense(dtype) => dense_type(item, dtype)?,
        };
        let global_scales = has_global_scale(model, item).then(|| {
            let experts = if item.shape.len() == 3 { item.shape[0] } else { 1 };
            (
                TensorEntry::new(global_scale_name(&item.name), Scalar::F32, [experts]),
                GlobalScaleForm::Multiply,
            )
        });
        Ok(Placement { global_scales, packing: Packing::Ggml, ..item.stored_as(dtype) })
    }

    fn label(&self, model: &Model, items: &[Item], labels: &mut OutputMetadata) -> Result<()> {
        match &model.gguf_keys {
            Some(keys) => labels.gguf_keys.extend_from_slice(keys),
            None => label_from_config(model, items, labels)?,
        }
        if let Some(file_type) = file_type(model, items)? {
            labels.gguf_keys.retain(|(key, _)| key != FILE_TYPE_KEY && key != VERSION_KEY);
            labels.gguf_keys.push((FILE_TYPE_KEY.into(), Value::u32(file_type)));
            labels.gguf_keys.push((VERSION_KEY.into(), Value::u32(2)));
        }
        keep_inputs_dense(model, items, labels);

        // llama-quantize records the local paths of its imatrix and of the calibration text.
        labels.gguf_keys.retain(|(key, _)| !PATH_KEYS.contains(&&**key));
        let unscaled = items
            .iter()
            .filter(|item| item.format() == Some(Format::NVFP4) && !has_global_scale(model, item));
        if let count @ 1.. = unscaled.count() {
            labels.warnings.push(warning!(
                FactorOmitted,
                "nvfp4 has no global scale factor in {count} of the tensors, because llama.cpp \
                 would misapply it there; that costs accuracy on small weights"
            ));
        }
        Ok(())
    }
}

/// The file type of the type that most weights of the layers have, if it is one that is written here.
fn file_type(model: &Model, items: &[Item]) -> Result<Option<u32>> {
    let mut weights = BTreeMap::<_, usize>::new();
    for item in items.iter().filter(|item| !item.role.is_vocabulary()) {
        let stored = Gguf.place(model, item).in_tensor(&item.name)?.elements;
        *weights.entry(stored.dtype.to_string()).or_default() += stored.len();
    }
    let most = weights.into_iter().max_by_key(|&(_, weights)| weights).unwrap_or_default().0;
    Ok(FILE_TYPES.into_iter().find(|&(name, _)| name == most).map(|(_, file_type)| file_type))
}

/// The type of a weight in llama-quantize's Q4_K_M. Its rules for single families only widen some.
pub(crate) fn type_in_q4_k_m(view: &View, layers: usize, is_tied: bool) -> GgmlFormat {
    let is_favoured = layer_of(&view.name).is_some_and(|layer| {
        layer < layers / 8 || layer >= 7 * layers / 8 || (layer - layers / 8) % 3 == 2
    });
    let is_sensitive = [".attn_v.", ".ffn_down"].iter().any(|part| view.name.contains(part));
    let is_head = view.role == Role::Head || view.role == Role::Embedding && is_tied;
    let format =
        if is_head || is_favoured && is_sensitive { GgmlFormat::Q6_K } else { GgmlFormat::Q4_K };
    format.for_rows(view.geometry().row_len)
}

/// Opts FP4 weights out of the 4-bit activations that llama.cpp otherwise uses on Blackwell.
fn keep_inputs_dense(model: &Model, items: &[Item], labels: &mut OutputMetadata) {
    labels.gguf_keys.retain(|(key, _)| !key.starts_with("general.tensor_extra."));
    let has_input_scales = |item: &Item| {
        item.format() == Some(Format::NVFP4) && !model.scales.input_global_scales.is_empty()
    };
    let is_fp4 = |item: &&Item| [Format::MXFP4, Format::NVFP4].map(Some).contains(&item.format());
    let names: Vec<_> = items
        .iter()
        .filter(is_fp4)
        .filter(|item| !has_input_scales(item))
        .map(|item| &*item.name)
        .collect();
    if !names.is_empty() {
        labels.gguf_keys.extend([
            ("general.tensor_extra.prec_a4".into(), Value::bools(&vec![false; names.len()])),
            ("general.tensor_extra.name".into(), Value::strings(names.into_iter())),
        ]);
    }
}

fn dense_type(item: &Item, dtype: Dtype) -> Result<Dtype> {
    ensure!(dtype.is_dense_float(), Unsupported, "llama.cpp cannot compute with {dtype}");
    // llama.cpp aborts on norms and biases of any other type, and would round a router's inputs.
    let needs_f32 = item.shape.len() == 1 || matches!(item.role, Role::Small | Role::Router);
    Ok(if needs_f32 || dtype == Scalar::F64 { Scalar::F32.into() } else { dtype })
}

fn has_global_scale(model: &Model, item: &Item) -> bool {
    item.format() == Some(Format::NVFP4)
        && !item.role.is_vocabulary()
        && ggml::applies_scale(&architecture(model), &item.name, item.has_bias)
        // llama.cpp skips an MTP layer that does not draft, and then rejects its scales as strays.
        && layer_of(&item.name).is_none_or(|layer| layer < predicting_layers(model))
}

/// llama.cpp's name for the model's architecture.
pub(crate) fn architecture(model: &Model) -> String {
    let stored = model.gguf_keys.iter().flatten().find(|(key, _)| key == ARCHITECTURE_KEY);
    if let Some((_, name)) = stored {
        return name.to_json().as_str().unwrap_or_default().to_owned();
    }
    let ggml = model.config.as_ref().and_then(Ggml::of);
    ggml.map_or("", |ggml| ggml.architecture).to_owned()
}

/// The number of layers that llama.cpp runs for a token, if it is stated: those for multi-token
/// prediction come after them.
pub(crate) fn predicting_layers(model: &Model) -> usize {
    let count = |key| number(model, key).map(|count| count as usize);
    count("block_count")
        .unwrap_or(usize::MAX)
        .saturating_sub(count("nextn_predict_layers").unwrap_or(0))
}

/// The number of experts that a token passes through, if it is stated.
pub(crate) fn active_experts(model: &Model) -> Option<usize> {
    number(model, "expert_used_count").map(|count| count as usize)
}

/// The flags for YaRN's ramp, if it is not the usual one. llama.cpp does not read it from the file.
pub(crate) fn yarn_flags(model: &Model) -> Option<String> {
    let beta =
        |end, usual| number(model, &format!("rope.scaling.yarn_beta_{end}")).unwrap_or(usual);
    let (fast, slow) = (beta("fast", 32.0), beta("slow", 1.0));
    ((fast, slow) != (32.0, 1.0))
        .then(|| format!("--yarn-beta-fast {fast} --yarn-beta-slow {slow}"))
}

/// The number under one of the architecture's keys, in a GGUF source or from a config.
fn number(model: &Model, name: &str) -> Option<f64> {
    let Some(keys) = &model.gguf_keys else {
        return Settings::new(model.config.as_ref()?, false).ok()?.keys.get(name).as_f64();
    };
    let is_it = |key: &str| key.split_once('.').is_some_and(|(_, rest)| rest == name);
    keys.iter().find(|(key, _)| is_it(key))?.1.to_json().as_f64()
}

fn label_from_config(model: &Model, items: &[Item], labels: &mut OutputMetadata) -> Result<()> {
    let config = model.config()?;
    let has_mtp = items.iter().any(|item| item.name.contains(".nextn."));
    let Settings { architecture, keys, tables, warnings, .. } = Settings::new(config, has_mtp)?;
    labels.gguf_keys.push((ARCHITECTURE_KEY.into(), Value::string(architecture)));
    let keys =
        keys.entries().map(|(key, value)| (format!("{architecture}.{key}"), Value::of(&value)));
    labels.gguf_keys.extend(keys);
    labels.derived.extend(tables.iter().map(|(name, values)| Derived::floats(name, values)));
    labels.warnings.extend(warnings);
    labels.gguf_keys.extend_from_slice(&model.extra_gguf_keys);
    Ok(())
}

//! This crate's own safetensors layout, defined in SPEC.md. It holds every format, axis and shape,
//! and describes each quantized tensor in the header metadata.

use serde::{Deserialize, Serialize};
use serde_json::json;

use super::activations::ActivationScales;
use super::description::{Description, LayoutHints};
use super::inputs::{Declarations, Scheme};
use super::item::{Content, Item, Placement};
use super::model::{Model, Naming};
use super::pool::Pool;
use super::writable::{Activations, Container, OutputMetadata, Writable};
use crate::checkpoint::decode::blocks::{Blocks, GlobalScaleForm, Packing, Scales};
use crate::checkpoint::decode::tensor_info::{Storage, TensorInfo};
use crate::container::{MAX_RANK, Scalar, TensorEntry};
use crate::error::{Locate, Result, ensure, error};
use crate::tensor::{Format, checked_len};

const VERSION: &str = "1";
const VERSION_KEY: &str = "microscale.version";
const ACTIVATIONS_KEY: &str = "microscale.activations";
const LIKE_WEIGHTS: &str = "like-weights";
const TENSOR_KEY: &str = "microscale.tensor.";
const ELEMENTS: &str = ".mx_elements";
const SCALES: &str = ".mx_scales";
const GLOBAL_SCALES: &str = ".mx_factors";

/// The JSON that describes one quantized tensor in the header metadata.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Entry {
    format: Format,
    shape: Vec<usize>,
    axis: usize,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[serde(rename = "factor")]
    global_scale: Option<GlobalScaleForm>,
}

impl Entry {
    /// The stored tensors for the codes and the scales.
    fn parts(&self, name: &str) -> [TensorEntry; 2] {
        let mut outer = self.shape.clone();
        let (bytes, blocks) = self.format.plane_sizes(outer.remove(self.axis));
        [(ELEMENTS, bytes), (SCALES, blocks)].map(|(suffix, len)| {
            TensorEntry::new(format!("{name}{suffix}"), Scalar::U8, [&outer, &[len][..]].concat())
        })
    }
}

pub(super) struct Native;

impl Description for Native {
    fn name(&self) -> &'static str {
        "native"
    }

    fn claims(&self, hints: &LayoutHints<'_>, pool: &Pool) -> bool {
        hints.metadata.contains_key(VERSION_KEY)
            || pool.parts().any(|part| part.name.ends_with(ELEMENTS))
    }

    fn gather(&self, hints: &LayoutHints<'_>, pool: &mut Pool) -> Result<()> {
        let version = hints.metadata.get(VERSION_KEY);
        let version =
            version.ok_or_else(|| error!(InvalidFile, "its metadata lacks `{VERSION_KEY}`"))?;
        ensure!(
            version == VERSION,
            Unsupported,
            "has version {version} of the native layout, and this release reads version \
             {VERSION}; upgrade microscale"
        );
        for (key, text) in hints.metadata {
            if let Some(name) = key.strip_prefix(TENSOR_KEY) {
                gather_one(name, text, pool).in_tensor(name)?;
            }
        }
        let is_part = |part: &&TensorEntry| {
            [ELEMENTS, SCALES, GLOBAL_SCALES].iter().any(|end| part.name.ends_with(end))
        };
        pool.parts().find(is_part).map_or(Ok(()), |part| {
            Err(error!(InvalidFile, "is quantized, but has no header metadata entry"))
                .in_tensor(&part.name)
        })
    }

    fn activations(&self, hints: &LayoutHints<'_>) -> Option<ActivationScales> {
        let is_like_weights = hints.metadata.get(ACTIVATIONS_KEY)? == LIKE_WEIGHTS;
        let declarations = is_like_weights.then(|| Declarations::for_all(Scheme::LIKE_WEIGHTS));
        Some(ActivationScales {
            declarations: declarations.unwrap_or_default(),
            ..ActivationScales::default()
        })
    }

    fn owns_metadata(&self, key: &str, _: &str) -> bool {
        key == VERSION_KEY || key == ACTIVATIONS_KEY || key.starts_with(TENSOR_KEY)
    }

    fn writable(&self) -> Option<&dyn Writable> {
        Some(self)
    }
}

fn gather_one(name: &str, text: &str, pool: &mut Pool) -> Result<()> {
    let entry = serde_json::from_str::<Entry>(text);
    let entry =
        entry.map_err(|cause| error!(InvalidFile, "its metadata entry is malformed: {cause}"))?;
    let Entry { format, ref shape, axis, global_scale } = entry;
    let valid = axis < shape.len() && shape.len() <= MAX_RANK && checked_len(shape).is_some();
    ensure!(
        valid && global_scale.is_some() == format.has_global_scale(),
        InvalidFile,
        "its metadata entry is invalid: {text}"
    );
    let [elements, scales] = entry.parts(name).map(|needed| {
        let stored = pool.require(&needed.name, "")?;
        let found = &stored.part;
        ensure!(
            found.dtype == needed.dtype && found.shape == needed.shape,
            InvalidFile,
            "{format} of shape {shape:?} needs `{}` to be U8 {:?}, not {} {:?}",
            needed.name,
            needed.shape,
            found.dtype,
            found.shape
        );
        Ok(stored)
    });
    let elements = elements?;
    let scales = Scales::Rows(scales?);
    let blocks =
        Blocks { format, axis, elements, packing: Packing::Blocks, scales, global_scales: None };
    let global_scales =
        global_scale.map(|_| pool.require(name, GLOBAL_SCALES)).transpose()?.zip(global_scale);
    let storage = Storage::Blocks(Box::new(blocks));
    pool.add_blocks(
        TensorInfo { name: name.into(), shape: entry.shape.into(), storage },
        global_scales,
    )
}

impl Writable for Native {
    fn naming(&self) -> Option<Naming> {
        None
    }

    fn container(&self) -> Container {
        Container::FolderOrFile
    }

    fn holds(&self, _: Format) -> bool {
        true
    }

    fn carries_activations(&self) -> bool {
        true
    }

    fn input_global_scale(
        &self,
        _: &Model,
        _: &Item,
        exact: GlobalScaleForm,
    ) -> Option<(&'static str, GlobalScaleForm)> {
        Some((
            if exact == GlobalScaleForm::Divide { "input_global_scale" } else { "input_scale" },
            exact,
        ))
    }

    fn place(&self, _: &Model, item: &Item) -> Result<Placement> {
        let name = &item.name;
        let is_reserved = [ELEMENTS, SCALES, GLOBAL_SCALES].iter().any(|end| name.ends_with(end));
        ensure!(!is_reserved, InvalidArgument, "the native layout reserves this name's suffix");
        let (format, axis, count, form) = match item.content {
            Content::Dense(dtype) => return Ok(item.stored_as(dtype)),
            Content::Ggml(format) => return Err(error!(Unsupported, "only a GGUF holds {format}")),
            Content::Fp8(format) => return self.place_fp8(item, format),
            Content::Blocks { format, axis, global_scale_count, global_scale_form } => {
                (format, axis, global_scale_count, global_scale_form)
            }
        };
        let entry = Entry {
            format,
            shape: item.shape.to_vec(),
            axis,
            global_scale: format.has_global_scale().then_some(form),
        };
        let [elements, scales] = entry.parts(name);
        Ok(Placement {
            scales: Some(scales),
            global_scales: entry.global_scale.map(|form| {
                (TensorEntry::new(format!("{name}{GLOBAL_SCALES}"), Scalar::F32, [count]), form)
            }),
            metadata: Some((format!("{TENSOR_KEY}{name}"), json!(entry).to_string())),
            ..elements.into()
        })
    }

    fn label(&self, model: &Model, _: &[Item], labels: &mut OutputMetadata) -> Result<()> {
        if model.activations == Activations::Dynamic {
            labels.metadata.insert(ACTIVATIONS_KEY.into(), LIKE_WEIGHTS.into());
        } else if !model.scales.input_global_scales.is_empty() || !model.scales.cache.is_empty() {
            labels.metadata.insert(ACTIVATIONS_KEY.into(), "scales".into());
        }
        labels.metadata.insert(VERSION_KEY.into(), VERSION.into());
        labels.config.set("quantization_config", json!({"quant_method": "microscale"}));
        Ok(())
    }
}

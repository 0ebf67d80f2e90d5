//! The MLX layout, as mlx-lm writes and loads it: codes packed into U32 `weight` beside `scales`.
//! MXFP4, MXFP8 and NVFP4 are read and written; MLX's affine quantization is only read.

use serde_json::{Value, json};

use super::description::{Description, LayoutHints};
use super::item::Item;
use super::model::{Model, Naming};
use super::pool::Pool;
use super::schema::{PartSchema, StorageSchema};
use super::writable::{IsQuantized, OutputMetadata, UsualBits, Writable};
use crate::checkpoint::decode::blocks::GlobalScaleForm;
use crate::checkpoint::decode::other_schemes::Affine;
use crate::checkpoint::decode::tensor_info::{Storage, TensorInfo};
use crate::container::Scalar;
use crate::encoding::Encoding;
use crate::error::{Locate, Result, ensure, error};
use crate::family::{Reason, Role, View, experts_of, mlx, short_name};
use crate::tensor::Format;

const MODES: [(Format, &str); 3] =
    [(Format::MXFP4, "mxfp4"), (Format::MXFP8_E4M3, "mxfp8"), (Format::NVFP4, "nvfp4")];

pub(super) struct Mlx;

/// The settings of the module that holds the tensor `name`: its own, or else the model's.
fn settings<'a>(all: &'a Value, name: &str) -> &'a Value {
    let of_module = &all[short_name(name)];
    if of_module.is_object() { of_module } else { all }
}

fn settings_of(format: Format) -> Value {
    let mode = MODES.iter().find(|(known, _)| *known == format).map(|(_, mode)| mode);
    json!({"group_size": format.block_len(), "bits": format.element_type().bits(), "mode": mode})
}

impl Description for Mlx {
    fn name(&self) -> &'static str {
        "mlx"
    }

    fn claims(&self, hints: &LayoutHints<'_>, _: &Pool) -> bool {
        let config = hints.config;
        config.quant_method().is_none() && config.quantization()["bits"].is_number()
    }

    fn schemas(&self) -> Vec<StorageSchema> {
        let schema = |(format, _)| StorageSchema {
            elements: PartSchema::new("weight", Scalar::U32),
            scales: PartSchema::new("scales", Scalar::U8),
            global_scale: (format == Format::NVFP4)
                .then_some(("global_scale", GlobalScaleForm::Amax)),
            ..StorageSchema::usual(format)
        };
        MODES.map(schema).into()
    }

    fn declared(&self, hints: &LayoutHints<'_>, name: &str) -> Vec<Format> {
        let mode = &settings(hints.config.quantization(), name)["mode"];
        MODES.iter().filter(|(_, name)| mode == name).map(|(format, _)| *format).collect()
    }

    fn agrees_with(&self, hints: &LayoutHints<'_>, tensor: &TensorInfo) -> bool {
        let Some(needed) = tensor.format().map(settings_of) else { return true };
        // mlx-lm writes its settings twice.
        let stated = [hints.config.quantization(), hints.config.get("quantization")];
        let agrees = |all: &&Value| {
            let found = settings(all, tensor.name());
            ["bits", "group_size", "mode"].iter().all(|&key| found[key] == needed[key])
        };
        stated.iter().filter(|all| !all.is_null()).all(agrees)
    }

    fn gather(&self, hints: &LayoutHints<'_>, pool: &mut Pool) -> Result<()> {
        for stem in pool.stems("biases") {
            if pool.get(&stem, "weight").is_some_and(|codes| codes.part.dtype == Scalar::U32) {
                let name = format!("{stem}weight");
                gather_affine(settings(hints.config.quantization(), &name), &stem, pool)
                    .in_tensor(&name)?;
            }
        }
        pool.gather(&self.schemas(), |name| self.declared(hints, name))
    }

    fn writable(&self) -> Option<&dyn Writable> {
        Some(self)
    }
}

fn gather_affine(settings: &Value, stem: &str, pool: &mut Pool) -> Result<()> {
    let [codes, scales, biases] =
        ["weight", "scales", "biases"].map(|leaf| pool.require(stem, leaf));
    let codes = codes?;
    let scales = scales?;
    let biases = biases?;
    let [bits, group_len] =
        ["bits", "group_size"].map(|key| settings[key].as_u64().unwrap_or(0) as usize);
    let known = (1..=8).contains(&bits) && [32, 64, 128].contains(&group_len);
    let with_row = |len: &dyn Fn(usize) -> usize| {
        let (&groups, outer) = scales.part.shape.split_last().filter(|_| known)?;
        Some([outer, &[len(groups.checked_mul(group_len)?)]].concat())
    };
    let fits = with_row(&|len| len / 32 * bits).as_deref() == Some(&*codes.part.shape)
        && biases.part.shape == scales.part.shape;
    ensure!(
        fits,
        InvalidFile,
        "codes of shape {:?} and scales of shape {:?} do not fit {bits} bits in \
         groups of {group_len}",
        codes.part.shape,
        scales.part.shape
    );
    let name = codes.part.name.clone();
    let shape = with_row(&|len| len).unwrap_or_default();
    let storage = Storage::Affine(Box::new(Affine { codes, scales, biases, bits, group_len }));
    pool.add(TensorInfo { name, shape: shape.into(), storage });
    Ok(())
}

impl Writable for Mlx {
    fn naming(&self) -> Option<Naming> {
        Some(Naming::Mlx)
    }

    fn check_model(&self, model: &Model, views: &[View]) -> Result<()> {
        if let mlx::Verdict::Wrong { reason } = mlx::verdict(model.config()?) {
            return Err(error!(Unsupported, "mlx-lm would run it incorrectly: {reason}"));
        }
        for View { name, role, .. } in views {
            ensure!(*role != Role::Conv1d, Unsupported, "mlx-lm transposes `{name}` on load");
            ensure!(
                *role != Role::Linear || experts_of(name).is_none(),
                Unsupported,
                "mlx-lm needs experts stacked, and `{name}` is not one of a full set"
            );
        }
        Ok(())
    }

    fn unsupported_reason(&self, _: &Model, view: &View, format: Format) -> Option<Reason> {
        if mlx::is_split_on_load(&view.name) {
            return Some(Reason::of_layout("mlx-lm splits this tensor on load"));
        }
        self.check_name_and_width(view, format)
    }

    fn vocabulary_encoding(&self, _: Encoding) -> Option<Encoding> {
        Some(Format::MXFP8_E4M3.into())
    }

    /// `mlx_lm.convert -q` takes 4 bits, with a 16-bit scale and bias for each 64 weights.
    fn usual_bits(&self) -> Option<UsualBits> {
        Some(|_, _, _| 4.5)
    }

    fn arrange(&self, model: &Model, views: Vec<View>, _: IsQuantized<'_>) -> Result<Vec<View>> {
        mlx::arrange(model.config()?, views)
    }

    /// mlx-lm accepts `global_scale` on stacked experts only, and there not on every device.
    fn schema(&self, format: Format) -> Option<StorageSchema> {
        self.schema_of(format).map(|schema| StorageSchema { global_scale: None, ..schema })
    }

    fn label(&self, _: &Model, items: &[Item], labels: &mut OutputMetadata) -> Result<()> {
        let count = |format| items.iter().filter(|item| item.format() == Some(format)).count();
        let usual = MODES.map(|(format, _)| format).into_iter().max_by_key(|&format| count(format));
        let mut quantization = settings_of(usual.unwrap_or(Format::MXFP4));
        for item in items.iter().filter(|item| item.format() != usual) {
            if let (Some(module), Some(format)) = (item.module(), item.format()) {
                quantization[module] = settings_of(format);
            }
        }
        mlx::complete_config(&mut labels.config, items.iter().any(|item| item.role == Role::Head));
        labels.config.set("quantization", quantization.clone());
        labels.config.set("quantization_config", quantization);
        labels.metadata.insert("format".into(), "mlx".into());
        Ok(())
    }
}

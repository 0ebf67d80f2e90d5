//! Activation and KV cache quantization in a checkpoint: what the config declares, and the scale
//! tensors (`input_scale`, `k_scale`, ...). These are kept apart from the model's tensors, so that
//! a conversion can carry them over and evaluation can apply them.

use std::collections::{BTreeMap, HashSet};
use std::ops::Range;

use serde_json::Value;

use super::description::LayoutHints;
use super::inputs::Declarations;
use crate::block::TensorFactor;
use crate::checkpoint::decode::blocks::GlobalScaleForm;
use crate::checkpoint::decode::scalars::read_plain;
use crate::checkpoint::decode::tensor_info::TensorInfo;
use crate::container::{StoredTensor, TensorEntry};
use crate::error::Result;

/// Each vendor's tensor name for the global scale of a module's NVFP4 input activations.
const INPUT_GLOBAL_SCALES: [(&str, GlobalScaleForm); 4] = [
    ("input_scale_2", GlobalScaleForm::Multiply),
    ("input_global_scale", GlobalScaleForm::Divide),
    ("input_scale", GlobalScaleForm::Multiply),
    ("_weight_act_per_tensor_scale", GlobalScaleForm::Multiply),
];
/// Names of a quantized module's other activation scales, which no dense model has.
const MODULE_SCALES: [&str; 4] =
    ["input_zero_point", "output_scale", "activation_scale", "scale_input"];
const KV_CACHE_SCALES: [&str; 5] =
    ["q_scale", "k_scale", "v_scale", "kv_scale", "prob_output_scale"];

/// The KV cache quantization that a config declares.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum KvCacheScheme {
    Fp8,
    Other,
}

/// A checkpoint's declared activation and KV cache quantization, with its scale tensors.
#[derive(Clone, Debug, Default)]
pub(crate) struct ActivationScales {
    pub declarations: Declarations,
    pub cache: Option<KvCacheScheme>,
    /// The scale tensors, sorted by name.
    pub tensors: Vec<StoredTensor>,
    /// The weights whose input activations stay dense, whatever is declared for the whole model.
    pub dense_inputs: HashSet<String>,
}

pub(crate) struct InputGlobalScale {
    /// The index of its tensor in [`ActivationScales::tensors`].
    pub tensor: usize,
    pub global_scale: TensorFactor,
}

/// The activation and KV cache scales to write to the output.
#[derive(Debug, Default)]
pub(crate) struct CarriedScales {
    /// For each NVFP4 item, the input global scale of each of its matrices; or no entries at all.
    /// An empty inner list stands for one global scale that calibration has yet to measure.
    pub input_global_scales: Vec<(usize, Vec<TensorFactor>)>,
    /// The scales of keys and of values by attention module; `None` until calibration measures them.
    pub cache: BTreeMap<String, Option<[f32; 2]>>,
}

impl ActivationScales {
    /// Reads the config's declarations. `tensors` is filled later, by the pool.
    pub(super) fn declared(hints: &LayoutHints<'_>) -> Self {
        Self {
            declarations: hints.quantizations().find_map(Declarations::new).unwrap_or_default(),
            cache: hints.quantizations().find_map(kv_cache_scheme),
            ..Self::default()
        }
    }

    /// Whether a stored tensor of a quantized model is an activation or KV cache scale.
    pub(super) fn includes(&self, part: &TensorEntry, is_quantized: impl Fn(&str) -> bool) -> bool {
        let (module, leaf) = part.name.rsplit_once('.').unwrap_or_default();
        let of_module = MODULE_SCALES.contains(&leaf)
            || INPUT_GLOBAL_SCALES.iter().any(|(known, _)| *known == leaf);
        of_module && is_quantized(module)
            || KV_CACHE_SCALES.contains(&leaf) && (part.len() == 1 || self.cache.is_some())
            || self.cache.is_some() && cache_scale_of(&part.name).is_some()
    }

    /// The input global scale that applies to `row` of a weight with `rows` rows, if a usable one
    /// is stored.
    pub fn input_global_scale(
        &self,
        weight: &TensorInfo,
        row: usize,
        rows: usize,
    ) -> Result<Option<InputGlobalScale>> {
        let Some((tensor, form)) = self.find_input_global_scales(weight.name()) else {
            return Ok(None);
        };
        let count = self.tensors[tensor].part.len();
        if count != 1 && !matches!(weight.shape(), &[experts, _, _] if experts == count) {
            return Ok(None);
        }
        let scale = read_scale(&self.tensors[tensor], row / (rows / count))?;
        Ok(scale.map(|scale| InputGlobalScale { tensor, global_scale: form.load(scale) }))
    }

    /// The scales of keys and of values by attention module, if each has one FP8 scale for both.
    /// Where an FP8 cache is declared without scales, engines take 1 for each of the `attentions`.
    pub fn cache_scales<'a>(
        &self,
        attentions: impl Iterator<Item = &'a str>,
    ) -> Result<BTreeMap<String, [f32; 2]>> {
        let mut all = BTreeMap::new();
        for stored in &self.tensors {
            let is_stated = self.cache.is_some() || !stored.part.name.ends_with("output_scale");
            let Some((module, halves)) = cache_scale_of(&stored.part.name).filter(|_| is_stated)
            else {
                continue;
            };
            let scale = read_scale(stored, 0)?.filter(|_| stored.part.len() == 1);
            all.entry(module.to_owned()).or_insert([0.0; 2])[halves].fill(scale.unwrap_or(0.0));
        }
        if self.cache == Some(KvCacheScheme::Other)
            || all.values().flatten().any(|&scale| scale == 0.0)
        {
            all.clear();
        } else if self.cache.is_some() && all.is_empty() {
            all.extend(attentions.map(|module| (module.to_owned(), [1.0; 2])));
        }
        Ok(all)
    }

    fn find_input_global_scales(&self, weight: &str) -> Option<(usize, GlobalScaleForm)> {
        let module =
            weight.strip_suffix("weight").filter(|_| !self.dense_inputs.contains(weight))?;
        INPUT_GLOBAL_SCALES.into_iter().find_map(|(leaf, form)| {
            let name = [module, leaf].concat();
            Some((
                self.tensors.binary_search_by(|stored| (*stored.part.name).cmp(&name)).ok()?,
                form,
            ))
        })
    }
}

/// Reads one scale. `None` unless it is positive, and both it and its reciprocal are finite.
pub(super) fn read_scale(stored: &StoredTensor, index: usize) -> Result<Option<f32>> {
    if index >= stored.part.len() || !stored.part.dtype.is_dense_float() {
        return Ok(None);
    }
    let mut scale = [0.0_f32];
    read_plain(stored, index, &mut scale)?;
    Ok(Some(scale[0]).filter(|scale| scale.is_normal() && *scale > 0.0))
}

/// The attention module of a KV cache scale, and which of its keys (0) and values (1) it is for.
pub(crate) fn cache_scale_of(name: &str) -> Option<(&str, Range<usize>)> {
    let ends = [
        (".k_proj.k_scale", 0..1),
        (".v_proj.v_scale", 1..2),
        (".k_proj.output_scale", 0..1),
        (".v_proj.output_scale", 1..2),
        (".kv_scale", 0..2),
        (".k_scale", 0..1),
        (".v_scale", 1..2),
    ];
    ends.into_iter().find_map(|(end, halves)| Some((name.strip_suffix(end)?, halves)))
}

fn kv_cache_scheme(settings: &Value) -> Option<KvCacheScheme> {
    let scheme = &settings["kv_cache_scheme"];
    let algorithm = &settings["kv_cache_quant_algo"];
    let of_quark =
        settings["kv_cache_quant_config"].as_object().and_then(|all| all.values().next());
    let is_fp8 = scheme["num_bits"] == 8 && scheme["type"] == "float" && scheme["dynamic"] != true
        || algorithm == "FP8"
        || of_quark.is_some_and(|entry| entry["output_tensors"]["dtype"] == "fp8_e4m3");
    let is_stated = !scheme.is_null() || !algorithm.is_null() || of_quark.is_some();
    is_stated.then_some(if is_fp8 { KvCacheScheme::Fp8 } else { KvCacheScheme::Other })
}

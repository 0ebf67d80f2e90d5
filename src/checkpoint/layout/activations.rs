//! What a checkpoint says about quantizing activations and the key-value cache.

use std::collections::HashSet;

use serde_json::Value;

use super::description::Evidence;
use super::inputs::Declarations;
use crate::block::TensorFactor;
use crate::checkpoint::decode::blocks::GlobalScaleForm;
use crate::checkpoint::decode::scalars::read_plain;
use crate::checkpoint::decode::tensor_info::TensorInfo;
use crate::container::{Part, Stored};
use crate::error::Result;

/// What each vendor calls the global scale of a module's NVFP4 inputs.
const INPUT_GLOBAL_SCALES: [(&str, GlobalScaleForm); 4] = [
    ("input_scale_2", GlobalScaleForm::Multiply),
    ("input_global_scale", GlobalScaleForm::Divide),
    ("input_scale", GlobalScaleForm::Multiply),
    ("_weight_act_per_tensor_scale", GlobalScaleForm::Multiply),
];
/// The other scales of a quantized module's activations, which no dense model has.
const MODULE_SCALES: [&str; 4] =
    ["input_zero_point", "output_scale", "activation_scale", "scale_input"];
const CACHE_SCALES: [&str; 5] = ["q_scale", "k_scale", "v_scale", "kv_scale", "prob_output_scale"];

/// What engines are to quantize keys and values to.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum CacheScheme {
    Fp8,
    Other,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct ActivationScales {
    pub declarations: Declarations,
    pub cache: Option<CacheScheme>,
    /// In order of their names.
    pub tensors: Vec<Stored>,
    /// The weights whose inputs are not to be quantized, whatever is declared for all.
    pub wide_inputs: HashSet<String>,
}

pub(crate) struct InputGlobalScale {
    /// Which of the [`ActivationScales`] holds it.
    pub tensor: usize,
    pub global_scale: TensorFactor,
}

/// The scales that an output is to hold.
#[derive(Debug, Default)]
pub(crate) struct CarriedScales {
    /// For each item in NVFP4, the global scale of each matrix's inputs; or none at all. An empty
    /// list stands for one global scale that calibration is yet to measure.
    pub input_global_scales: Vec<(usize, Vec<TensorFactor>)>,
    /// Named as compressed-tensors names them.
    pub cache: Vec<(String, f32)>,
}

impl ActivationScales {
    /// As yet without tensors.
    pub(super) fn declared(evidence: &Evidence<'_>) -> Self {
        Self {
            declarations: evidence.quantizations().find_map(Declarations::new).unwrap_or_default(),
            cache: evidence.quantizations().find_map(cache),
            ..Self::default()
        }
    }

    /// Whether a tensor of a model that has quantized modules is one of the scales.
    pub(super) fn includes(&self, part: &Part, is_quantized: impl Fn(&str) -> bool) -> bool {
        let (module, leaf) = part.name.rsplit_once('.').unwrap_or_default();
        let of_module = MODULE_SCALES.contains(&leaf)
            || INPUT_GLOBAL_SCALES.iter().any(|(own, _)| *own == leaf);
        of_module && is_quantized(module)
            || CACHE_SCALES.contains(&leaf) && (part.len() == 1 || self.cache.is_some())
            || self.cache.is_some() && cache_places(&part.name).next().is_some()
    }

    /// The global scale of the inputs of a weight's row, out of `rows`, if it has one that can be used.
    pub fn input_global_scale(
        &self,
        weight: &TensorInfo,
        row: usize,
        rows: usize,
    ) -> Result<Option<InputGlobalScale>> {
        let Some((tensor, role)) = self.find_input_global_scales(weight.name()) else {
            return Ok(None);
        };
        let count = self.tensors[tensor].part.len();
        if count != 1 && !matches!(weight.shape(), &[experts, _, _] if experts == count) {
            return Ok(None);
        }
        let scale = read_scale(&self.tensors[tensor], row / (rows / count))?;
        Ok(scale.map(|scale| InputGlobalScale { tensor, global_scale: role.load(scale) }))
    }

    fn find_input_global_scales(&self, weight: &str) -> Option<(usize, GlobalScaleForm)> {
        let module =
            weight.strip_suffix("weight").filter(|_| !self.wide_inputs.contains(weight))?;
        INPUT_GLOBAL_SCALES.into_iter().find_map(|(leaf, role)| {
            let name = [module, leaf].concat();
            Some((self.tensors.binary_search_by(|own| (*own.part.name).cmp(&name)).ok()?, role))
        })
    }
}

/// `None` unless it is positive, and both it and its reciprocal are finite.
pub(crate) fn read_scale(stored: &Stored, index: usize) -> Result<Option<f32>> {
    if index >= stored.part.len() || !stored.part.dtype.is_wide_float() {
        return Ok(None);
    }
    let mut scale = [0.0_f32];
    read_plain(stored, index, &mut scale)?;
    Ok(Some(scale[0]).filter(|scale| scale.is_normal() && *scale > 0.0))
}

/// The names that a scale of the cache has in compressed-tensors; none for another tensor.
pub(crate) fn cache_places(name: &str) -> impl Iterator<Item = String> {
    let ends: [(&str, &[&str]); 7] = [
        ("k_proj.k_scale", &["k_scale"]),
        ("v_proj.v_scale", &["v_scale"]),
        ("k_proj.output_scale", &["k_scale"]),
        ("v_proj.output_scale", &["v_scale"]),
        ("kv_scale", &["k_scale", "v_scale"]),
        ("k_scale", &["k_scale"]),
        ("v_scale", &["v_scale"]),
    ];
    let found = ends.into_iter().find_map(|(end, leaves)| {
        Some((name.strip_suffix(end).filter(|module| module.ends_with('.'))?, leaves))
    });
    found
        .into_iter()
        .flat_map(|(module, leaves)| leaves.iter().map(move |leaf| [module, leaf].concat()))
}

fn cache(settings: &Value) -> Option<CacheScheme> {
    let scheme = &settings["kv_cache_scheme"];
    let algorithm = &settings["kv_cache_quant_algo"];
    let of_quark =
        settings["kv_cache_quant_config"].as_object().and_then(|all| all.values().next());
    let is_fp8 = scheme["num_bits"] == 8 && scheme["type"] == "float" && scheme["dynamic"] != true
        || algorithm == "FP8"
        || of_quark.is_some_and(|own| own["output_tensors"]["dtype"] == "fp8_e4m3");
    let is_stated = !scheme.is_null() || !algorithm.is_null() || of_quark.is_some();
    is_stated.then_some(if is_fp8 { CacheScheme::Fp8 } else { CacheScheme::Other })
}

//! What a checkpoint says about quantizing activations and the key-value cache.

use serde_json::Value;

use super::description::Evidence;
use crate::block::TensorFactor;
use crate::checkpoint::read::blocks::FactorRole;
use crate::container::{Part, Stored};

/// What each vendor calls the factor of a module's NVFP4 inputs.
const INPUT_FACTORS: [(&str, FactorRole); 4] = [
    ("input_scale_2", FactorRole::Multiply),
    ("input_global_scale", FactorRole::Divide),
    ("input_scale", FactorRole::Multiply),
    ("_weight_act_per_tensor_scale", FactorRole::Multiply),
];
/// The other scales of a quantized module's activations, which no dense model has.
const MODULE_SCALES: [&str; 3] = ["input_zero_point", "output_scale", "activation_scale"];
const CACHE_SCALES: [&str; 5] = ["q_scale", "k_scale", "v_scale", "kv_scale", "prob_output_scale"];

/// What engines are to do with the inputs of quantized layers.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Inputs {
    Dense,
    /// Quantize them to the format of the weights.
    LikeWeights,
    Other,
}

/// What engines are to quantize keys and values to.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Cache {
    Fp8,
    Other,
}

#[derive(Debug, Default)]
pub(crate) struct ActivationScales {
    /// `None` where the config is silent.
    pub inputs: Option<Inputs>,
    pub cache: Option<Cache>,
    /// In order of their names.
    pub tensors: Vec<Stored>,
}

/// The scales that an output is to hold.
#[derive(Debug, Default)]
pub(crate) struct CarriedScales {
    /// For each item in NVFP4, the factor of each matrix's inputs; or none at all.
    pub input_factors: Vec<(usize, Vec<TensorFactor>)>,
    /// Named as compressed-tensors names them.
    pub cache: Vec<(String, f32)>,
}

impl ActivationScales {
    /// As yet without tensors.
    pub(super) fn declared(evidence: &Evidence<'_>) -> Self {
        Self {
            inputs: evidence.quantizations().find_map(inputs),
            cache: evidence.quantizations().find_map(cache),
            tensors: Vec::new(),
        }
    }

    /// Whether a tensor of a model that has quantized modules is one of the scales.
    pub(super) fn includes(&self, part: &Part, is_quantized: impl Fn(&str) -> bool) -> bool {
        let (module, leaf) = part.name.rsplit_once('.').unwrap_or_default();
        let of_module =
            MODULE_SCALES.contains(&leaf) || INPUT_FACTORS.iter().any(|(own, _)| *own == leaf);
        of_module && is_quantized(module)
            || CACHE_SCALES.contains(&leaf) && (part.len() == 1 || self.cache.is_some())
            || self.cache.is_some() && cache_places(&part.name).next().is_some()
    }

    /// The index of the tensor with the factors of a weight's inputs.
    pub fn input_factor(&self, weight: &str) -> Option<(usize, FactorRole)> {
        let module = weight.strip_suffix("weight")?;
        INPUT_FACTORS.into_iter().find_map(|(leaf, role)| {
            let name = [module, leaf].concat();
            Some((self.tensors.binary_search_by(|own| (*own.part.name).cmp(&name)).ok()?, role))
        })
    }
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

fn inputs(settings: &Value) -> Option<Inputs> {
    let by_name = ["config_groups", "layer_quant_config", "layer_type_quant_config"];
    let groups = by_name.iter().filter_map(|key| settings[key].as_object());
    let groups =
        groups.flat_map(|groups| groups.values()).chain(settings.get("global_quant_config"));
    let of_groups =
        groups.map(inputs_of_group).reduce(|a, b| if a == b { a } else { Inputs::Other });
    let of_algorithm = || match settings["quant_algo"].as_str()? {
        "MIXED_PRECISION" => None,
        "NVFP4" | "MXFP4" | "MXFP8" => Some(Inputs::LikeWeights),
        other => Some(if other.contains("A16") { Inputs::Dense } else { Inputs::Other }),
    };
    let of_scheme = || match settings["activation_scheme"].as_str()? {
        "dynamic" if settings["quant_method"] == "mxfp8" => Some(Inputs::LikeWeights),
        _ => Some(Inputs::Other),
    };
    let of_torchao = || {
        let class = settings["quant_type"]["default"]["_type"].as_str()?;
        Some(match class {
            "NVFP4DynamicActivationNVFP4WeightConfig" => Inputs::LikeWeights,
            _ if class.contains("Activation") => Inputs::Other,
            _ => Inputs::Dense,
        })
    };
    of_groups.or_else(of_algorithm).or_else(of_scheme).or_else(of_torchao)
}

fn inputs_of_group(group: &Value) -> Inputs {
    // The second names are Quark's, which has a list of two stages for NVFP4.
    let [weights, inputs] =
        [["weights", "weight"], ["input_activations", "input_tensors"]].map(|keys| {
            let stated = group.get(keys[0]).unwrap_or(&group[keys[1]]);
            stated.get(0).unwrap_or(stated)
        });
    if inputs.is_null() {
        return Inputs::Dense;
    }
    let is_alike =
        ["num_bits", "type", "dtype", "group_size"].iter().all(|key| inputs[key] == weights[key]);
    if is_alike { Inputs::LikeWeights } else { Inputs::Other }
}

fn cache(settings: &Value) -> Option<Cache> {
    let (scheme, algorithm) = (&settings["kv_cache_scheme"], &settings["kv_cache_quant_algo"]);
    let of_quark =
        settings["kv_cache_quant_config"].as_object().and_then(|all| all.values().next());
    let is_fp8 = scheme["num_bits"] == 8 && scheme["type"] == "float" && scheme["dynamic"] != true
        || algorithm == "FP8"
        || of_quark.is_some_and(|own| own["output_tensors"]["dtype"] == "fp8_e4m3");
    let is_stated = !scheme.is_null() || !algorithm.is_null() || of_quark.is_some();
    is_stated.then_some(if is_fp8 { Cache::Fp8 } else { Cache::Other })
}

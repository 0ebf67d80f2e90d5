//! Parsing the activation quantization that a config declares for the inputs of quantized layers
//! (compressed-tensors, Quark, ModelOpt, DeepSeek, torchao, auto-round), so that evaluation can
//! simulate it and a conversion can carry it over.

use std::panic::AssertUnwindSafe;
use std::sync::{Arc, OnceLock};

use serde_json::Value;

use super::modules::Modules;
use crate::block::ScaleRule;
use crate::checkpoint::decode::tensor_info::TensorInfo;
use crate::encoding::fp8::TILE_LEN;
use crate::family::short_name;
use crate::tensor::Format;

/// A summary of all of a config's activation declarations.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum InputSummary {
    Dense,
    /// Quantized to the format of the weights.
    LikeWeights,
    Other,
}

/// The quantization scheme that a config declares for weights or activations.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Scheme {
    Dense,
    /// Block-scaled. `format` defaults to the weights' format, and `rule` to the usual scale rule.
    Blocks {
        format: Option<Format>,
        rule: Option<ScaleRule>,
    },
    /// FP8 E4M3, with one scale per [`Fp8Scope`].
    Fp8(Fp8Scope, Fp8Scale),
    /// An unsupported scheme, in the config's own words.
    Unknown(String),
}

/// The inputs of FP8 weights in tiles.
const TILED_FP8: Scheme = Scheme::Fp8(Fp8Scope::Channels(TILE_LEN), Fp8Scale::Dynamic);

/// The activations that share an FP8 scale: per tensor, per token, or per group of channels.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Fp8Scope {
    All,
    Token,
    Channels(usize),
}

/// Where an FP8 activation scale comes from.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Fp8Scale {
    /// Static: read from the checkpoint.
    Static,
    /// Dynamic: maps the activations' amax to the largest code.
    Dynamic,
    /// Dynamic, and rounded up to a power of two.
    PowerOfTwo,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Declarations(pub Vec<Declaration>);

/// The weight and activation schemes of one config group.
#[derive(Clone, Debug)]
pub(crate) struct Declaration {
    /// The target modules. Empty means every module that no other declaration names.
    targets: Vec<String>,
    /// `targets`, compiled lazily: few callers need it, and there may be thousands.
    compiled: OnceLock<Arc<AssertUnwindSafe<Modules>>>,
    /// The scheme of the weights that the declaration applies to, if stated.
    pub weights: Option<Scheme>,
    pub inputs: Scheme,
}

impl Scheme {
    /// Quantized to the weights' format, with its usual scale rule.
    pub(super) const LIKE_WEIGHTS: Self = Self::Blocks { format: None, rule: None };

    /// Whether the scheme matches `format`. A config may name only the element type.
    pub fn describes(&self, format: Format) -> bool {
        match self {
            Self::Blocks { format: declared, .. } => *declared == Some(format),
            Self::Unknown(element) => block_format(element, format.block_len()) == Some(format),
            Self::Dense | Self::Fp8(..) => false,
        }
    }
}

impl Declaration {
    fn new(targets: Vec<String>, weights: Option<Scheme>, inputs: Scheme) -> Self {
        Self { targets, compiled: OnceLock::new(), weights, inputs }
    }

    fn has_weights_in(&self, wanted: Format) -> bool {
        matches!(self.weights, Some(Scheme::Blocks { format, .. }) if format == Some(wanted))
    }

    /// Whether `targets` matches a module.
    pub fn names(&self, module: &str) -> bool {
        let compile = || Arc::new(AssertUnwindSafe(Modules::new(&self.targets)));
        self.compiled.get_or_init(compile).contains(module)
    }

    /// Whether this is the default for modules that no other declaration names.
    pub fn is_general(&self) -> bool {
        self.targets.is_empty()
    }
}

impl Declarations {
    /// Parses a quantization config. `None` if it says nothing about activations.
    pub(super) fn new(settings: &Value) -> Option<Self> {
        let mut all = by_groups(settings);
        if all.is_empty() {
            let layers = settings["quantized_layers"].as_object().into_iter().flatten();
            all.extend(layers.filter_map(|(module, layer)| {
                let targets = [module.clone(), format!("{module}.*")].into();
                let is_fp8 = layer["quant_algo"].as_str()?.starts_with("FP8");
                let weights = is_fp8.then_some(Scheme::Fp8(Fp8Scope::All, Fp8Scale::Static));
                Some(Declaration::new(targets, weights, by_algorithm(layer)?))
            }));
        }
        if !all.is_empty() {
            return Some(Self(all));
        }
        by_algorithm(settings)
            .or_else(|| by_method(settings))
            .or_else(|| by_class(settings))
            .or_else(|| by_activation_bits(settings))
            .map(Self::for_all)
    }

    pub(super) fn for_all(inputs: Scheme) -> Self {
        Self(vec![Declaration::new(Vec::new(), None, inputs)])
    }

    /// The input scheme of the declaration (config group) whose weight scheme matches how `weight` is
    /// stored. If several match and disagree, their target module names decide.
    pub fn inputs_of(&self, weight: &TensorInfo) -> Option<&Scheme> {
        let matches_weight = |declaration: &&Declaration| match declaration.weights {
            Some(Scheme::Blocks { format, .. }) => weight.format() == format,
            Some(Scheme::Dense) => false,
            Some(_) => weight.format().is_none(),
            None => true,
        };
        let matching: Vec<_> = self.0.iter().filter(matches_weight).collect();
        let first = matching.first().filter(|_| weight.is_quantized())?;
        if matching.iter().all(|declaration| declaration.inputs == first.inputs) {
            return Some(&first.inputs);
        }
        let module = short_name(weight.name());
        let named = matching.iter().find(|declaration| declaration.names(module));
        let found = named.or(matching.iter().find(|declaration| declaration.is_general()));
        found.map(|declaration| &declaration.inputs)
    }

    /// Summarizes the declarations, without those for FP8 weights. `None` if there are none.
    pub fn summary(&self) -> Option<InputSummary> {
        let of_one = |declaration: &Declaration| match declaration.inputs {
            Scheme::Dense => InputSummary::Dense,
            Scheme::Blocks { format: None, .. } => InputSummary::LikeWeights,
            Scheme::Blocks { format: Some(format), .. } if declaration.has_weights_in(format) => {
                InputSummary::LikeWeights
            }
            _ => InputSummary::Other,
        };
        let is_of_fp8 =
            |declaration: &&Declaration| matches!(declaration.weights, Some(Scheme::Fp8(..)));
        self.0
            .iter()
            .filter(|declaration| !is_of_fp8(declaration))
            .map(of_one)
            .reduce(|a, b| if a == b { a } else { InputSummary::Other })
    }
}

/// Parses compressed-tensors' `config_groups`, which ModelOpt writes too, and Quark's layer
/// configs.
fn by_groups(settings: &Value) -> Vec<Declaration> {
    let named = |key: &str| settings[key].as_object().into_iter().flatten();
    let target = |text: &str| (text != "Linear").then(|| text.to_owned());
    let listed = named("config_groups").map(|(_, group)| {
        let targets = group["targets"].as_array().into_iter().flatten().filter_map(Value::as_str);
        let mut targets: Vec<_> = targets.map(target).collect::<Option<_>>().unwrap_or_default();
        // ModelOpt names the routed experts of a layer together.
        let experts = targets.iter().filter(|target| target.ends_with(".experts"));
        targets.extend(experts.map(|experts| format!("{experts}.*")).collect::<Vec<_>>());
        (group, targets)
    });
    let of_layers = named("layer_quant_config").map(|(glob, group)| (group, vec![glob.clone()]));
    let general = named("layer_type_quant_config").map(|(_, group)| group);
    let general = general.chain(settings.get("global_quant_config"));

    let declare = |(group, targets): (&Value, Vec<String>)| {
        let [weights, inputs] = [["weights", "weight"], ["input_activations", "input_tensors"]]
            .map(|keys| scheme(group.get(keys[0]).unwrap_or(&group[keys[1]])));
        // ModelOpt states no inputs for FP8 in tiles, and every engine rounds them.
        let is_tiled =
            settings["quant_algo"].is_string() && group["weights"]["strategy"] == "block";
        Declaration::new(targets, Some(weights), if is_tiled { TILED_FP8 } else { inputs })
    };
    listed.chain(of_layers).chain(general.map(|group| (group, Vec::new()))).map(declare).collect()
}

fn scheme(stated: &Value) -> Scheme {
    // Quark has a list of two stages for NVFP4.
    let stated = stated.get(0).unwrap_or(stated);
    if stated.is_null() {
        return Scheme::Dense;
    }
    let either = |usual: &str, of_quark: &str| stated.get(usual).unwrap_or(&stated[of_quark]);
    let element = match stated["dtype"].as_str() {
        Some(dtype) => dtype.to_owned(),
        None => format!("{}{}", stated["type"].as_str().unwrap_or("int"), stated["num_bits"]),
    };
    let group_len = stated["group_size"].as_u64().filter(|&len| len > 0).map(|len| len as usize);
    if let Some(format) = group_len.and_then(|len| block_format(&element, len)) {
        return Scheme::Blocks {
            format: Some(format),
            rule: rule(&stated["scale_calculation_mode"]),
        };
    } else if !["float8", "fp8_e4m3"].contains(&&*element) {
        let groups = group_len.map(|len| format!(" in groups of {len}"));
        return Scheme::Unknown(element + &groups.unwrap_or_default());
    }
    let scope = match either("strategy", "qscheme").as_str() {
        Some("token" | "per_channel") => Fp8Scope::Token,
        _ => group_len.map_or(Fp8Scope::All, Fp8Scope::Channels),
    };
    let is_dynamic = either("dynamic", "is_dynamic") == true;
    Scheme::Fp8(scope, if is_dynamic { Fp8Scale::Dynamic } else { Fp8Scale::Static })
}

fn block_format(element: &str, len: usize) -> Option<Format> {
    Some(match (element, len) {
        ("float4" | "fp4" | "float4_e2m1fn_x2", 16) => Format::NVFP4,
        ("float4" | "fp4" | "float4_e2m1fn_x2", 32) => Format::MXFP4,
        ("float6" | "fp6_e2m3", 32) => Format::MXFP6_E2M3,
        ("fp6_e3m2", 32) => Format::MXFP6_E3M2,
        ("float8" | "fp8_e4m3" | "float8_e4m3fn", 32) => Format::MXFP8_E4M3,
        ("fp8_e5m2" | "float8_e5m2", 32) => Format::MXFP8_E5M2,
        _ => return None,
    })
}

fn rule(stated: &Value) -> Option<ScaleRule> {
    stated.as_str()?.parse().ok()
}

/// Parses ModelOpt's `quant_algo`.
fn by_algorithm(settings: &Value) -> Option<Scheme> {
    Some(match settings["quant_algo"].as_str()? {
        "MIXED_PRECISION" => return None,
        "NVFP4" | "MXFP4" | "MXFP8" => {
            Scheme::Blocks { format: None, rule: Some(ScaleRule::Rceil) }
        }
        "FP8" | "W4A8_MXFP4_FP8" | "W4A8_NVFP4_FP8" => Scheme::Fp8(Fp8Scope::All, Fp8Scale::Static),
        "FP8_PER_CHANNEL_PER_TOKEN" => Scheme::Fp8(Fp8Scope::Token, Fp8Scale::Dynamic),
        "FP8_PB_WO" | "FP8_BLOCK_SCALES" => TILED_FP8,
        other if other.contains("A16") => Scheme::Dense,
        other => Scheme::Unknown(other.into()),
    })
}

/// Parses DeepSeek's and MiniMax's `activation_scheme`.
fn by_method(settings: &Value) -> Option<Scheme> {
    let tile_len = settings["weight_block_size"][1].as_u64().filter(|&len| len > 0);
    let scope = tile_len.map_or(Fp8Scope::Token, |len| Fp8Scope::Channels(len as usize));
    Some(match settings["activation_scheme"].as_str()? {
        "dynamic" if settings["quant_method"] == "mxfp8" => Scheme::LIKE_WEIGHTS,
        "dynamic" if settings["scale_fmt"] == "ue8m0" => Scheme::Fp8(scope, Fp8Scale::PowerOfTwo),
        "dynamic" => Scheme::Fp8(scope, Fp8Scale::Dynamic),
        "static" => Scheme::Fp8(Fp8Scope::All, Fp8Scale::Static),
        other => Scheme::Unknown(other.into()),
    })
}

/// Parses auto-round's `act_bits`.
fn by_activation_bits(settings: &Value) -> Option<Scheme> {
    let bits = settings["act_bits"].as_u64().filter(|&bits| bits < 16)?;
    let is_alike = settings["bits"] == bits && settings["act_group_size"] == settings["group_size"];
    Some(if is_alike {
        Scheme::LIKE_WEIGHTS
    } else {
        Scheme::Unknown(format!("{bits} bits of {}", settings["act_data_type"]))
    })
}

/// Parses torchao's `quant_type` class.
fn by_class(settings: &Value) -> Option<Scheme> {
    let default = &settings["quant_type"]["default"];
    let class = default["_type"].as_str()?;
    let options = &default["_data"];
    let element = options["activation_dtype"]["_data"].as_str().unwrap_or_default();
    let format = block_format(element, 32);
    Some(match class {
        "NVFP4DynamicActivationNVFP4WeightConfig" => Scheme::LIKE_WEIGHTS,
        "MXDynamicActivationMXWeightConfig" if format.is_some() => {
            Scheme::Blocks { format, rule: rule(&options["scaling_mode"]["_data"]) }
        }
        _ if class.contains("Activation") => Scheme::Unknown(class.into()),
        _ => Scheme::Dense,
    })
}

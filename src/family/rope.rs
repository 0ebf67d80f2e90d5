//! Rotary position embedding (RoPE) and its scalings (linear, Llama 3, YaRN, LongRoPE), parsed from
//! a config as transformers does. Gives the frequencies for the forward pass and for GGUF.

use std::f64::consts::TAU;

use serde_json::{Map, Value};

use super::config::{check_magnitude, is_off};
use super::{CONFIG_FILE, Config};
use crate::error::{Result, ensure, error};

/// Bounds `head_dim`: RoPE tables are allocated from the config alone, before any tensor can
/// contradict it.
const MAX_HEAD_LEN: usize = 1 << 16;
/// The numeric RoPE keys that have a default.
#[rustfmt::skip]
const NUMBERS: [&str; 9] = [
    "rope_theta", "partial_rotary_factor", "original_max_position_embeddings", "factor",
    "attention_factor", "beta_slow", "beta_fast", "mscale", "mscale_all_dim",
];

/// A model's RoPE settings. `base` is `rope_theta`.
#[derive(Clone, Debug)]
pub(crate) struct Rope {
    pub base: f64,
    /// The base of the layers with a sliding window, if they have their own. They are not scaled.
    pub local_base: Option<f64>,
    /// The number of rotated channels in a head (the rotary dimension).
    pub len: usize,
    pub scaling: Scaling,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Scaling {
    None,
    Linear {
        factor: f64,
    },
    /// Channel pairs with fewer than `low_rotations` over the original context have their frequency
    /// divided by the whole factor. Those with more than `high_rotations` are not scaled.
    Llama3 {
        factor: f64,
        low_rotations: f64,
        high_rotations: f64,
        original_len: f64,
    },
    Yarn(Yarn),
    /// LongRoPE: a frequency divisor per pair, `short` within the original context, else `long`.
    Long {
        short: Vec<f64>,
        long: Vec<f64>,
        original_len: f64,
        attention_factor: f64,
    },
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Yarn {
    pub factor: f64,
    pub original_len: f64,
    /// The multiplier of queries and keys (`attention_factor`, or mscale).
    pub attention_factor: f64,
    pub low_rotations: f64,
    pub high_rotations: f64,
    /// Whether the ramp between the two rotation counts is widened to whole pairs.
    pub truncates: bool,
}

/// The RoPE of one layer, with scaling applied.
pub(crate) struct RopeFrequencies {
    /// Each channel pair's angle per position (`inv_freq`).
    pub frequencies: Vec<f64>,
    /// The multiplier of the rotated channels (`attention_factor`).
    pub attention_factor: f64,
}

/// The RoPE parameters in one object, as transformers gathers them from old and new configs.
pub(super) fn parameters(settings: &Config) -> Map<String, Value> {
    let object = |value: &Value| value.as_object().cloned().unwrap_or_default();
    let mut stated = object(settings.get("rope_scaling"));
    let newer = settings.get("rope_parameters");
    let original = "original_max_position_embeddings";
    if newer["full_attention"].is_object() || settings.has("rope_local_base_freq") {
        stated = object(&newer["full_attention"]).into_iter().chain(stated).collect();
        stated.shift_remove("truncate");
    } else {
        if stated.is_empty() {
            stated = object(newer);
        }
        stated.extend(settings.as_json().get(original).map(|len| (original.into(), len.clone())));
        stated.entry("truncate").and_modify(|truncates| *truncates = (!is_off(truncates)).into());
    }
    let loose = ["rope_theta", "partial_rotary_factor"]
        .map(|key| (key.to_owned(), settings.get(key).clone()));
    let mut all: Map<_, _> =
        loose.into_iter().chain(stated).filter(|(_, value)| !value.is_null()).collect();
    if let Some(kind) = all.get("rope_type").or(all.get("type")).cloned() {
        all.extend([("rope_type".to_owned(), kind.clone()), ("type".to_owned(), kind)]);
    }
    all
}

pub(super) fn local_base(settings: &Config) -> Option<f64> {
    let stated = &settings.get("rope_parameters")["sliding_attention"]["rope_theta"];
    stated.as_f64().or(settings.get("rope_local_base_freq").as_f64())
}

/// YaRN's mscale: the multiplier of queries and keys, unless the config says otherwise.
pub(super) fn yarn_mscale(factor: f64, weight: f64) -> f64 {
    1.0 + 0.1 * weight * factor.max(1.0).ln()
}

impl Rope {
    /// `may_be_partial` is for the families that read `partial_rotary_factor`.
    pub(super) fn new(settings: &Config, head_dim: usize, may_be_partial: bool) -> Result<Self> {
        ensure!(
            head_dim <= MAX_HEAD_LEN,
            InvalidFile,
            "{CONFIG_FILE} has a `head_dim` of {head_dim}; the limit is {MAX_HEAD_LEN}"
        );
        let mut stated = RopeParameters(parameters(settings).into());
        if !may_be_partial {
            stated.0["partial_rotary_factor"] = Value::Null;
        } else if settings.model_type() == "phi3" && stated.0["rope_type"] == "yarn" {
            // Its first configs misnamed their scaling.
            stated.0["rope_type"] = "longrope".into();
        }
        let base = stated.optional("rope_theta").unwrap_or(10_000.0);
        if let Some(lost) = settings.get("rope_parameters")["rope_theta"].as_f64() {
            ensure!(
                lost == base
                    || is_off(settings.get("rope_scaling"))
                    || !settings.get("rope_scaling")["rope_theta"].is_null(),
                InvalidFile,
                "{CONFIG_FILE} has `rope_scaling` beside `rope_parameters`, so transformers drops the latter's `rope_theta` of {lost}; move the scaling into `rope_parameters`"
            );
        }
        NUMBERS.iter().try_for_each(|key| check_magnitude(key, &stated.0[key]))?;
        let len =
            (head_dim as f64 * stated.optional("partial_rotary_factor").unwrap_or(1.0)) as usize;
        ensure!(
            (2..=head_dim).contains(&len) && len.is_multiple_of(2),
            InvalidFile,
            "`partial_rotary_factor` rotates {len} of a head's {head_dim} channels; that must be an even number from 2 to {head_dim}"
        );
        let local_kind = &settings.get("rope_parameters")["sliding_attention"]["rope_type"];
        ensure!(
            local_kind.is_null() || local_kind == "default",
            Unsupported,
            "rope scaling {local_kind} in the layers with a sliding window is not supported"
        );
        let context_len = settings.size("max_position_embeddings", Some(2048))? as f64;
        Ok(Self {
            base,
            local_base: local_base(settings).filter(|_| settings.has("rope_local_base_freq")),
            len,
            scaling: stated.scaling(len / 2, context_len)?,
        })
    }

    /// What each pair's frequency is divided by, if that is all that the scaling changes.
    pub fn freq_factors(&self) -> Option<Vec<f64>> {
        self.frequencies(self.base).map(|frequency| self.scaling.freq_factor(frequency)).collect()
    }

    fn frequencies(&self, base: f64) -> impl Iterator<Item = f64> {
        (0..self.len / 2).map(move |pair| base.powf(-2.0 * pair as f64 / self.len as f64))
    }
}

impl Rope {
    /// The rotation of the sliding-window layers, if they have their own base.
    pub(super) fn local_rotation(&self) -> Option<RopeFrequencies> {
        Some(RopeFrequencies {
            frequencies: self.frequencies(self.local_base?).collect(),
            attention_factor: 1.0,
        })
    }

    /// The rotation for a sequence of `tokens`, whose length matters only to LongRoPE.
    pub(super) fn rotation(&self, tokens: usize) -> RopeFrequencies {
        let (freq_factors, attention_factor) = match &self.scaling {
            Scaling::Yarn(yarn) => (self.yarn_freq_factors(yarn), yarn.attention_factor),
            Scaling::Long { short, long, original_len, attention_factor } => (
                if tokens as f64 > *original_len { long } else { short }.clone(),
                *attention_factor,
            ),
            _ => (self.freq_factors().expect("the other scalings only divide frequencies"), 1.0),
        };
        let pairs = self.frequencies(self.base).zip(freq_factors);
        RopeFrequencies {
            frequencies: pairs.map(|(plain, freq_factor)| plain / freq_factor).collect(),
            attention_factor,
        }
    }

    /// YaRN's frequency divisors: like Llama 3's, but the ramp is linear in the pair's index.
    fn yarn_freq_factors(&self, yarn: &Yarn) -> Vec<f64> {
        let pairs = self.len as f64 / 2.0;
        let pair_with =
            |rotations: f64| pairs * (yarn.original_len / (rotations * TAU)).log(self.base);
        let mut first = pair_with(yarn.high_rotations);
        let mut last = pair_with(yarn.low_rotations);
        if yarn.truncates {
            (first, last) = (first.floor(), last.ceil());
        }
        let first = first.max(0.0);
        let last = last.min(self.len as f64 - 1.0);
        let width = if first == last { 1e-3 } else { last - first };
        let freq_factor = |pair: usize| {
            let interpolated = ((pair as f64 - first) / width).clamp(0.0, 1.0);
            (interpolated / yarn.factor + 1.0 - interpolated).recip()
        };
        (0..self.len / 2).map(freq_factor).collect()
    }
}

impl Scaling {
    /// The `rope_type` that configs use.
    pub fn name(&self) -> &'static str {
        match self {
            Self::None => "default",
            Self::Linear { .. } => "linear",
            Self::Llama3 { .. } => "llama3",
            Self::Yarn(_) => "yarn",
            Self::Long { .. } => "longrope",
        }
    }

    fn freq_factor(&self, frequency: f64) -> Option<f64> {
        match *self {
            Self::None => Some(1.0),
            Self::Linear { factor } => Some(factor),
            Self::Llama3 { factor, low_rotations, high_rotations, original_len } => {
                let rotations = original_len * frequency / TAU;
                let extrapolated = ((rotations - low_rotations) / (high_rotations - low_rotations))
                    .clamp(0.0, 1.0);
                Some(((1.0 - extrapolated) / factor + extrapolated).recip())
            }
            Self::Yarn(_) | Self::Long { .. } => None,
        }
    }
}

/// The [`parameters`] of a config.
struct RopeParameters(Value);

impl RopeParameters {
    fn optional(&self, key: &str) -> Option<f64> {
        self.0[key].as_f64().filter(|&number| number > 0.0)
    }

    fn number(&self, key: &str) -> Result<f64> {
        let missing = || error!(InvalidFile, "the rope scaling in {CONFIG_FILE} needs `{key}`");
        self.optional(key).ok_or_else(missing)
    }

    fn list(&self, key: &str, len: usize) -> Result<Vec<f64>> {
        let numbers = serde_json::from_value::<Vec<f64>>(self.0[key].clone()).ok();
        numbers.filter(|numbers| numbers.len() == len).ok_or_else(|| {
            error!(InvalidFile, "the rope scaling in {CONFIG_FILE} needs {len} numbers in `{key}`")
        })
    }

    fn scaling(&self, pairs: usize, context_len: f64) -> Result<Scaling> {
        let original_len = self.optional("original_max_position_embeddings").unwrap_or(context_len);
        let implied_factor = self.optional("factor").unwrap_or(context_len / original_len);
        Ok(match self.0["rope_type"].as_str().unwrap_or("default") {
            // Text is at the same position on each of the axes that `mrope` has for images.
            "default" | "mrope" => Scaling::None,
            "linear" => Scaling::Linear { factor: self.number("factor")? },
            "llama3" => Scaling::Llama3 {
                factor: self.number("factor")?,
                low_rotations: self.number("low_freq_factor")?,
                high_rotations: self.number("high_freq_factor")?,
                original_len,
            },
            "yarn" => Scaling::Yarn(self.yarn(implied_factor, original_len)),
            "longrope" | "su" => Scaling::Long {
                short: self.list("short_factor", pairs)?,
                long: self.list("long_factor", pairs)?,
                original_len,
                attention_factor: self.optional("attention_factor").unwrap_or_else(|| {
                    (1.0 + implied_factor.max(1.0).ln() / original_len.ln()).sqrt()
                }),
            },
            other => return Err(error!(Unsupported, "rope scaling `{other}` is not supported")),
        })
    }

    fn yarn(&self, factor: f64, original_len: f64) -> Yarn {
        let usual = match self.optional("mscale").zip(self.optional("mscale_all_dim")) {
            Some((mscale, all)) => yarn_mscale(factor, mscale) / yarn_mscale(factor, all),
            None => yarn_mscale(factor, 1.0),
        };
        Yarn {
            factor,
            original_len,
            attention_factor: self.optional("attention_factor").unwrap_or(usual),
            low_rotations: self.optional("beta_slow").unwrap_or(1.0),
            high_rotations: self.optional("beta_fast").unwrap_or(32.0),
            truncates: self.0["truncate"] != false,
        }
    }
}

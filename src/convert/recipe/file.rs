//! Recipe serialization: the JSON recipe file, and the one-line description in model cards and GGUF
//! metadata.

use std::collections::HashSet;
use std::fmt;
use std::path::Path;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use super::Pattern;
use super::patterns::literal;
use crate::block::ScaleRule;
use crate::checkpoint::discover::json::{MAX_CONFIG, read_json};
use crate::checkpoint::{Activations, KvCache};
use crate::convert::{DenseType, Recipe};
use crate::encoding::Encoding;
use crate::error::{Error, Locate, Result, ensure, error};
use crate::text::serde_as_text;

const VERSION: u32 = 1;
/// The word that a pattern has in place of a format, to keep tensors dense.
const KEEP: &str = "keep";
/// The most patterns that the one-line description lists.
const MOST_LISTED: usize = 8;

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields, expecting = "an object with a `version` and a `format`")]
struct RecipeFile {
    version: u32,
    format: Encoding,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    expert_format: Option<Encoding>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    quantize_vocabulary: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    scale_rule: Option<ScaleRule>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    dtype: Option<DenseType>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    dynamic_activations: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    kv_cache: Option<KvCache>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    #[serde(rename = "weigh_tokens")]
    is_mix: bool,
    #[serde(default)]
    patterns: Vec<Pattern>,
}

impl Recipe {
    /// Reads a file with the text of [`to_json`](Self::to_json).
    ///
    /// # Errors
    ///
    /// If it cannot be read or exceeds 16 MiB, or if it has a key or a value that is not known.
    pub fn read(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        read_json::<RecipeFile>(path, MAX_CONFIG)?.into_recipe().in_file(path)
    }

    /// The recipe as JSON for people to edit, without its calibration, target size and prequantized
    /// tensors.
    ///
    /// ```
    /// use microscale::{Format, Recipe};
    ///
    /// let recipe = Recipe::new(Format::NVFP4).set("*.v_proj", Format::MXINT8).keep("*.0.*");
    /// assert_eq!(
    ///     recipe.to_json().split_whitespace().collect::<String>(),
    ///     r#"{"version":1,"format":"nvfp4","quantize_vocabulary":true,"patterns":["*.v_proj=mxint8","*.0.*=keep"]}"#
    /// );
    /// ```
    pub fn to_json(&self) -> String {
        let file = RecipeFile {
            version: VERSION,
            format: self.format,
            expert_format: self.expert_format,
            quantize_vocabulary: self.quantizes_vocabulary,
            scale_rule: self.scale_rule,
            dtype: self.dtype,
            dynamic_activations: self.activations == Activations::Dynamic,
            kv_cache: self.kv_cache,
            is_mix: self.is_mix,
            patterns: self.patterns.clone(),
        };
        serde_json::to_string_pretty(&file).expect("all keys are text") + "\n"
    }

    /// The recipe in one line, for a model card. `shares` are those of the encodings that it gives.
    pub(in crate::convert) fn to_line(&self, shares: &[(Encoding, f64)]) -> String {
        let mut words = match shares {
            [(only, _)] => vec![format!("format {only}")],
            _ => shares
                .iter()
                .map(|&(encoding, share)| format!("{} {encoding}", percent(share)))
                .collect(),
        };
        match self.method(self.format).rule {
            _ if self.calibrates() => words.push("calibrated".into()),
            _ if self.importance_matrix.is_some() => words.push("with an importance matrix".into()),
            _ if !shares.iter().any(|&(encoding, _)| encoding == self.format) => {}
            rule => words.extend(rule.map(|rule| format!("scale rule {rule}"))),
        }
        words.extend(
            (self.activations == Activations::Dynamic).then(|| "dynamic activations".into()),
        );
        words.extend((self.kv_cache == Some(KvCache::Fp8)).then(|| "an FP8 cache".into()));
        words.extend(self.dtype.map(|dtype| format!("the rest in {dtype}")));
        words.extend(self.patterns_in_words());
        match self.tensors.len() {
            0 => words.join(", "),
            given => format!(
                "{given} of the tensors as they were given; any others by {}",
                words.join(", ")
            ),
        }
    }

    fn patterns_in_words(&self) -> Vec<String> {
        let of_given: HashSet<_> = self.tensors.keys().map(|name| literal(name)).collect();
        let mut seen = HashSet::new();
        let is_wanted = |pattern: &&Pattern| {
            !of_given.contains(&pattern.glob) && seen.insert(pattern.to_string())
        };
        let patterns: Vec<_> = self.patterns.iter().filter(is_wanted).collect();
        let is_listed = !self.is_mix && patterns.len() <= MOST_LISTED;
        patterns.into_iter().filter(|_| is_listed).map(Pattern::to_string).collect()
    }
}

fn percent(share: f64) -> String {
    if share < 0.005 { "under 1%".into() } else { format!("{:.0}%", 100.0 * share) }
}

impl RecipeFile {
    fn into_recipe(self) -> Result<Recipe> {
        let Self {
            version,
            format,
            expert_format,
            quantize_vocabulary,
            scale_rule,
            dtype,
            dynamic_activations,
            kv_cache,
            is_mix,
            patterns,
        } = self;
        ensure!(
            version == VERSION,
            Unsupported,
            "is a recipe of version {version}, and this release reads version {VERSION}"
        );
        let activations =
            if dynamic_activations { Activations::Dynamic } else { Activations::Dense };
        let quantizes_vocabulary = quantize_vocabulary;
        Ok(Recipe {
            quantizes_vocabulary,
            scale_rule,
            dtype,
            activations,
            kv_cache,
            expert_format,
            is_mix,
            patterns,
            ..Recipe::new(format)
        })
    }
}

impl fmt::Display for Pattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}={}", self.glob, self.format.map_or(KEEP.into(), |format| format.to_string()))
    }
}

impl FromStr for Pattern {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let malformed = || error!(InvalidArgument, "`{text}` is not GLOB=FORMAT or GLOB={KEEP}");
        let (glob, choice) = text.rsplit_once('=').ok_or_else(malformed)?;
        let format = (!choice.eq_ignore_ascii_case(KEEP)).then(|| choice.parse());
        Ok(Self { glob: glob.into(), format: format.transpose()? })
    }
}

serde_as_text!(Pattern);

//! A recipe as JSON.

use std::fmt;
use std::path::Path;

use serde::de::{self, Deserializer, MapAccess};
use serde::{Deserialize, Serialize, Serializer};

use super::recipe::Pattern;
use super::{DenseType, Recipe};
use crate::block::ScaleRule;
use crate::checkpoint::{Activations, MAX_CONFIG, read_json};
use crate::error::{Locate, Result, ensure};
use crate::tensor::Format;

const VERSION: u32 = 1;
/// What a pattern has in place of a format.
const KEEP: &str = "keep";

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields, expecting = "an object with a `version` and a `format`")]
struct RecipeFile {
    version: u32,
    format: Format,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    scale_rule: Option<ScaleRule>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    dtype: Option<DenseType>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    dynamic_activations: bool,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    weigh_tokens: bool,
    #[serde(default)]
    patterns: Patterns,
}

/// An object, in which order counts and a key may come twice.
#[derive(Default)]
struct Patterns(Vec<Pattern>);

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

    /// All of it but its calibration and its target size, for people to edit.
    ///
    /// ```
    /// use microscale::{Format, Recipe};
    ///
    /// let recipe = Recipe::new(Format::NVFP4).set("*.v_proj", Format::MXINT8).keep("*.0.*");
    /// assert_eq!(
    ///     recipe.to_json().split_whitespace().collect::<String>(),
    ///     r#"{"version":1,"format":"nvfp4","patterns":{"*.v_proj":"mxint8","*.0.*":"keep"}}"#
    /// );
    /// ```
    pub fn to_json(&self) -> String {
        let file = RecipeFile {
            version: VERSION,
            format: self.format,
            scale_rule: self.scale_rule,
            dtype: self.dtype,
            dynamic_activations: self.activations == Activations::Dynamic,
            weigh_tokens: self.weighs_tokens,
            patterns: Patterns(self.patterns.clone()),
        };
        serde_json::to_string_pretty(&file).expect("all keys are text") + "\n"
    }
}

impl RecipeFile {
    fn into_recipe(self) -> Result<Recipe> {
        let Self {
            version,
            format,
            scale_rule,
            dtype,
            dynamic_activations,
            weigh_tokens,
            patterns,
        } = self;
        ensure!(
            version == VERSION,
            Unsupported,
            "is a recipe of version {version}, and this release reads version {VERSION}"
        );
        let activations =
            if dynamic_activations { Activations::Dynamic } else { Activations::Dense };
        Ok(Recipe {
            scale_rule,
            dtype,
            activations,
            weighs_tokens: weigh_tokens,
            patterns: patterns.0,
            ..Recipe::new(format)
        })
    }
}

impl Serialize for Patterns {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let text = |format: Option<Format>| format.map_or(KEEP.into(), |own| own.to_string());
        serializer.collect_map(self.0.iter().map(|own| (&own.glob, text(own.format))))
    }
}

impl<'de> Deserialize<'de> for Patterns {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Self::default())
    }
}

impl<'de> de::Visitor<'de> for Patterns {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "an object that gives each glob a format or `{KEEP}`")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut entries: A) -> Result<Self, A::Error> {
        while let Some((glob, text)) = entries.next_entry::<String, String>()? {
            let format = (text != KEEP).then(|| text.parse().map_err(de::Error::custom));
            self.0.push(Pattern { glob, format: format.transpose()? });
        }
        Ok(self)
    }
}

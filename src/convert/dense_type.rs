//! The types that dense tensors are written in.

use std::fmt;
use std::str::FromStr;

use crate::container::Scalar;
use crate::error::{Error, Result, error};
use crate::family::Config;
use crate::text::serde_as_text;

/// A type to write dense tensors in.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum DenseType {
    /// `bf16`, which holds every MX value of ordinary magnitude exactly.
    Bf16,
    /// `f16`.
    F16,
    /// `f32`.
    F32,
}

/// Each type with its own name, its name in a config, and its stored type.
const DENSE_TYPES: [(DenseType, &str, &str, Scalar); 3] = [
    (DenseType::Bf16, "bf16", "bfloat16", Scalar::BF16),
    (DenseType::F16, "f16", "float16", Scalar::F16),
    (DenseType::F32, "f32", "float32", Scalar::F32),
];

impl DenseType {
    pub(super) fn config_name(self) -> &'static str {
        DENSE_TYPES[self as usize].2
    }

    pub(super) fn scalar(self) -> Scalar {
        DENSE_TYPES[self as usize].3
    }

    /// The type that the config states, or else bf16.
    pub(super) fn of(config: Option<&Config>) -> Self {
        let stated = config.and_then(Config::dtype);
        stated.and_then(|name| name.parse().ok()).unwrap_or(Self::Bf16)
    }
}

impl fmt::Display for DenseType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(DENSE_TYPES[*self as usize].1)
    }
}

impl FromStr for DenseType {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let found =
            DENSE_TYPES.iter().find(|row| [row.1, row.2].contains(&&*text.to_ascii_lowercase()));
        found.map(|row| row.0).ok_or_else(|| {
            error!(InvalidArgument, "unknown type `{text}`; expected bf16, f16 or f32")
        })
    }
}

serde_as_text!(DenseType);

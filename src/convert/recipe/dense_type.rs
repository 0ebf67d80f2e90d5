//! [`DenseType`]: the dtypes (bf16, f16, f32) that unquantized and dequantized tensors are written
//! in.

use std::fmt;
use std::str::FromStr;

use crate::container::Scalar;
use crate::error::{Error, Result, error};
use crate::family::Config;
use crate::text::serde_as_text;

/// A dtype to write dense tensors in.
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

impl DenseType {
    const ALL: [Self; 3] = [Self::Bf16, Self::F16, Self::F32];

    fn name(self) -> &'static str {
        match self {
            Self::Bf16 => "bf16",
            Self::F16 => "f16",
            Self::F32 => "f32",
        }
    }

    pub(in crate::convert) fn config_name(self) -> &'static str {
        match self {
            Self::Bf16 => "bfloat16",
            Self::F16 => "float16",
            Self::F32 => "float32",
        }
    }

    pub(in crate::convert) fn scalar(self) -> Scalar {
        match self {
            Self::Bf16 => Scalar::BF16,
            Self::F16 => Scalar::F16,
            Self::F32 => Scalar::F32,
        }
    }

    /// The dtype that the config states, or else bf16.
    pub(in crate::convert) fn of(config: Option<&Config>) -> Self {
        let stated = config.and_then(Config::dtype);
        stated.and_then(|name| name.parse().ok()).unwrap_or(Self::Bf16)
    }
}

impl fmt::Display for DenseType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for DenseType {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let name = text.to_ascii_lowercase();
        let is_named = |dtype: &Self| name == dtype.name() || name == dtype.config_name();
        Self::ALL.into_iter().find(is_named).ok_or_else(|| {
            error!(InvalidArgument, "unknown type `{text}`; expected bf16, f16 or f32")
        })
    }
}

serde_as_text!(DenseType);

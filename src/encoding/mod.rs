//! [`Encoding`]: how a quantized tensor of a checkpoint is stored, in MX or in a companion type.

pub(crate) mod fp8;
pub(crate) mod method;

use std::fmt;
use std::str::FromStr;

use crate::error::{Error, Result, error};
use crate::ggml::GgmlFormat;
use crate::tensor::Format;
use crate::text::serde_as_text;
use fp8::Fp8Format;

/// A format that a [`Recipe`](crate::Recipe) can give a tensor. Each kind converts into one, and it
/// parses from and prints as the command line's names.
///
/// ```
/// use microscale::{Encoding, Format, GgmlFormat};
///
/// assert_eq!("Q4_K".parse::<Encoding>()?, Encoding::Ggml(GgmlFormat::Q4_K));
/// assert_eq!(Encoding::from(Format::MXFP4).bits_per_weight(), 4.25);
/// # Ok::<(), microscale::Error>(())
/// ```
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Encoding {
    /// An MX format, or NVFP4.
    Mx(Format),
    /// One of ggml's types, which only a GGUF holds.
    Ggml(GgmlFormat),
    /// Plain FP8, which the layouts of GPU servers hold.
    Fp8(Fp8Format),
}

impl Encoding {
    /// The bits of a weight, with its share of the scales. Those of FP8 are too few to count.
    pub fn bits_per_weight(self) -> f64 {
        match self {
            Self::Mx(format) => format.bits_per_weight(),
            Self::Ggml(format) => format.bits_per_weight(),
            Self::Fp8(_) => 8.0,
        }
    }

    pub(crate) fn all() -> impl Iterator<Item = Self> {
        let mx = Format::ALL.iter().copied().map(Self::Mx);
        mx.chain(Fp8Format::ALL.map(Self::Fp8))
            .chain(GgmlFormat::ALL.iter().copied().map(Self::Ggml))
    }

    /// The format, if it is MX or NVFP4.
    pub(crate) fn format(self) -> Option<Format> {
        if let Self::Mx(format) = self { Some(format) } else { None }
    }

    pub(crate) fn fp8(self) -> Option<Fp8Format> {
        if let Self::Fp8(format) = self { Some(format) } else { None }
    }

    pub(crate) fn is_ggml(self) -> bool {
        matches!(self, Self::Ggml(_))
    }

    /// Whether block scales are powers of two.
    pub(crate) fn is_mx(self) -> bool {
        self.format().is_some_and(Format::is_mx)
    }

    /// This encoding, or what stands in for it in rows of `len`.
    pub(crate) fn for_rows(self, len: usize) -> Self {
        if let Self::Ggml(format) = self { format.for_rows(len).into() } else { self }
    }
}

impl From<Format> for Encoding {
    fn from(format: Format) -> Self {
        Self::Mx(format)
    }
}

impl From<GgmlFormat> for Encoding {
    fn from(format: GgmlFormat) -> Self {
        Self::Ggml(format)
    }
}

impl From<Fp8Format> for Encoding {
    fn from(format: Fp8Format) -> Self {
        Self::Fp8(format)
    }
}

impl PartialEq<Format> for Encoding {
    fn eq(&self, format: &Format) -> bool {
        self.format() == Some(*format)
    }
}

impl fmt::Display for Encoding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Mx(format) => format.fmt(f),
            Self::Ggml(format) => format.fmt(f),
            Self::Fp8(format) => format.fmt(f),
        }
    }
}

impl fmt::Debug for Encoding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl FromStr for Encoding {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let name = text.to_ascii_lowercase().replace('-', "_");
        if name.starts_with("nv") || name.starts_with("mx") {
            return text.parse().map(Self::Mx);
        }
        Self::all().find(|encoding| encoding.to_string().replace('-', "_") == name).ok_or_else(
            || {
                let known: Vec<_> = Self::all().collect();
                let is_mix = ["_k_s", "_k_m", "_k_l"].iter().any(|end| name.ends_with(end));
                let hint = if is_mix {
                    "; for a mix like that one, ask for a size and no format"
                } else {
                    ""
                };
                error!(InvalidArgument, "unknown format `{text}`; expected one of {known:?}{hint}")
            },
        )
    }
}

serde_as_text!(Encoding);

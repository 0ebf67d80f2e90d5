//! ggml's own quantization types (K-quants, IQ4, Q8_0), which accompany MX in a GGUF. `types` lists
//! them, `blocks` packs and decodes them, and `search` chooses their scales.

mod blocks;
mod search;
mod types;

use std::fmt;

use crate::container::Dtype;

pub(crate) use blocks::{BlockType, SUPER_BLOCK_LEN, Scale, Scales};
pub(crate) use search::Guess;

/// The types that are written, in the order of [`GgmlFormat::ALL`], and then those that are only read.
const TYPES: [&BlockType; 12] = {
    use types::*;
    [&Q3_K, &IQ4_XS, &IQ4_NL, &Q4_K, &Q5_0, &Q5_K, &Q6_K, &Q8_0, &Q2_K, &Q4_0, &Q4_1, &Q5_1]
};

/// One of ggml's quantization types that a GGUF can be written in. It converts into an
/// [`Encoding`](crate::Encoding).
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
#[doc(alias = "K-quant")]
pub struct GgmlFormat(u8);

impl GgmlFormat {
    /// 3.44 bits a weight, for rows that are multiples of 256.
    pub const Q3_K: Self = Self(0);
    /// 4.25 bits with non-linear levels, for rows that are multiples of 256.
    pub const IQ4_XS: Self = Self(1);
    /// 4.5 bits with non-linear levels.
    pub const IQ4_NL: Self = Self(2);
    /// 4.5 bits, for rows that are multiples of 256.
    pub const Q4_K: Self = Self(3);
    /// 5.5 bits.
    pub const Q5_0: Self = Self(4);
    /// 5.5 bits, for rows that are multiples of 256.
    pub const Q5_K: Self = Self(5);
    /// 6.56 bits, for rows that are multiples of 256.
    pub const Q6_K: Self = Self(6);
    /// 8.5 bits. Unlike MXINT8's, its scales need not be powers of two.
    pub const Q8_0: Self = Self(7);
    /// Every one, the narrowest first.
    pub const ALL: &'static [Self] = &[
        Self::Q3_K,
        Self::IQ4_XS,
        Self::IQ4_NL,
        Self::Q4_K,
        Self::Q5_0,
        Self::Q5_K,
        Self::Q6_K,
        Self::Q8_0,
    ];

    /// The bits of a weight, with its share of the scales.
    pub fn bits_per_weight(self) -> f64 {
        8.0 * self.block_type().block_bytes as f64 / self.block_type().block_len as f64
    }

    pub(crate) fn block_type(self) -> &'static BlockType {
        TYPES[usize::from(self.0)]
    }

    pub(crate) fn dtype(self) -> Dtype {
        Dtype::from_ggml_id(self.block_type().id).expect("GGUF has every type")
    }

    /// This format if its blocks fill rows of `len`, or else the next wider one in blocks of 32.
    pub(crate) fn for_rows(self, len: usize) -> Self {
        match self {
            _ if len.is_multiple_of(self.block_type().block_len) => self,
            Self::Q3_K | Self::IQ4_XS => Self::IQ4_NL,
            Self::Q4_K => Self::Q5_0,
            Self::Q5_K | Self::Q6_K => Self::Q8_0,
            _ => self,
        }
    }
}

impl BlockType {
    /// The type that decodes a stored dtype, if there is one.
    pub fn of(dtype: Dtype) -> Option<&'static Self> {
        TYPES.into_iter().find(|ty| dtype.ggml_id() == Some(ty.id))
    }
}

impl fmt::Debug for BlockType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "ggml type {}", self.id)
    }
}

impl fmt::Display for GgmlFormat {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.dtype().to_string().to_lowercase())
    }
}

impl fmt::Debug for GgmlFormat {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

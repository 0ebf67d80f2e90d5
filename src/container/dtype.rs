//! The dtypes of stored tensors: safetensors' scalar types and ggml's block types (Q8_0, Q4_K,
//! MXFP4, ...), with their sizes and GGUF type ids.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::LazyLock;

use super::Scalar;
use crate::element::{NumberType, System};

/// A block type of ggml, by its index in [`GGML_BLOCKS`], which keeps a [`Dtype`] small.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct GgmlType(u8);

struct GgmlBlock {
    id: u32,
    name: &'static str,
    len: usize,
    bytes: usize,
}

const fn ggml(id: u32, name: &'static str, len: usize, bytes: usize) -> GgmlBlock {
    GgmlBlock { id, name, len, bytes }
}

impl GgmlType {
    pub const Q8_0: Self = Self(0);
    pub const MXFP4: Self = Self(1);
    pub const NVFP4: Self = Self(2);

    fn block(self) -> &'static GgmlBlock {
        &GGML_BLOCKS[usize::from(self.0)]
    }
}

#[rustfmt::skip]
const GGML_BLOCKS: &[GgmlBlock] = &[
    ggml(8, "Q8_0", 32, 34), ggml(39, "MXFP4", 32, 17), ggml(40, "NVFP4", 64, 36),
    ggml(2, "Q4_0", 32, 18), ggml(3, "Q4_1", 32, 20), ggml(6, "Q5_0", 32, 22),
    ggml(7, "Q5_1", 32, 24), ggml(9, "Q8_1", 32, 36), ggml(10, "Q2_K", 256, 84),
    ggml(11, "Q3_K", 256, 110), ggml(12, "Q4_K", 256, 144), ggml(13, "Q5_K", 256, 176),
    ggml(14, "Q6_K", 256, 210), ggml(15, "Q8_K", 256, 292), ggml(16, "IQ2_XXS", 256, 66),
    ggml(17, "IQ2_XS", 256, 74), ggml(18, "IQ3_XXS", 256, 98), ggml(19, "IQ1_S", 256, 50),
    ggml(20, "IQ4_NL", 32, 18), ggml(21, "IQ3_S", 256, 110), ggml(22, "IQ2_S", 256, 82),
    ggml(23, "IQ4_XS", 256, 136), ggml(29, "IQ1_M", 256, 56), ggml(34, "TQ1_0", 256, 54),
    ggml(35, "TQ2_0", 256, 66), ggml(41, "Q1_0", 128, 18), ggml(42, "Q2_0", 64, 18),
];

#[rustfmt::skip]
const GGML_SCALARS: &[(u32, Scalar)] = &[
    (0, Scalar::F32), (1, Scalar::F16), (24, Scalar::I8), (25, Scalar::I16), (26, Scalar::I32),
    (27, Scalar::I64), (28, Scalar::F64), (30, Scalar::BF16), (43, Scalar::F8_E4M3),
];

/// The dtype of a stored tensor.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Dtype {
    Scalar(Scalar),
    Ggml(GgmlType),
}

impl Dtype {
    pub fn from_ggml_id(id: u32) -> Option<Self> {
        let scalar = GGML_SCALARS.iter().find(|row| row.0 == id).map(|row| row.1.into());
        let block = GGML_BLOCKS.iter().position(|block| block.id == id);
        scalar.or(block.map(|index| Self::Ggml(GgmlType(index as u8))))
    }

    pub fn ggml_id(self) -> Option<u32> {
        match self {
            Self::Scalar(scalar) => {
                GGML_SCALARS.iter().find(|row| row.1 == scalar).map(|row| row.0)
            }
            Self::Ggml(ty) => Some(ty.block().id),
        }
    }

    /// The fewest elements that fill whole bytes.
    pub fn unit_len(self) -> usize {
        match self {
            Self::Scalar(scalar) => 8 >> scalar.bitsize().trailing_zeros().min(3),
            Self::Ggml(ty) => ty.block().len,
        }
    }

    /// The size of `len` elements, a multiple of [`Self::unit_len`].
    pub fn bytes(self, len: usize) -> usize {
        match self {
            Self::Scalar(scalar) => (len as u64 * scalar.bitsize() as u64 / 8) as usize,
            Self::Ggml(ty) => len / ty.block().len * ty.block().bytes,
        }
    }

    /// Whether this is a dtype of dense weights: F16, BF16, F32 or F64.
    pub fn is_dense_float(self) -> bool {
        matches!(self, Self::Scalar(Scalar::F64 | Scalar::F32 | Scalar::F16 | Scalar::BF16))
    }

    /// Whether it is one of the two FP8 types that weights come in.
    pub fn is_fp8(self) -> bool {
        self == Scalar::F8_E4M3 || self == Scalar::F8_E5M2
    }

    /// The number type, if this is a float of at most 16 bits.
    pub fn number_type(self) -> Option<NumberType> {
        // Matching names takes longer than the rest of reading a tensor's entry.
        static KNOWN: LazyLock<BTreeMap<Scalar, NumberType>> = LazyLock::new(|| {
            let scalar = |ty: NumberType| {
                serde_json::from_value(System::Safetensors.identify(ty)?.name().into()).ok()
            };
            NumberType::ALL.iter().filter_map(|&ty| Some((scalar(ty)?, ty))).collect()
        });
        let Self::Scalar(scalar) = self else { return None };
        KNOWN.get(&scalar).copied()
    }
}

impl From<Scalar> for Dtype {
    fn from(scalar: Scalar) -> Self {
        Self::Scalar(scalar)
    }
}

impl From<GgmlType> for Dtype {
    fn from(ty: GgmlType) -> Self {
        Self::Ggml(ty)
    }
}

impl PartialEq<Scalar> for Dtype {
    fn eq(&self, other: &Scalar) -> bool {
        *self == Self::Scalar(*other)
    }
}

impl fmt::Display for Dtype {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Scalar(scalar) => scalar.fmt(f),
            Self::Ggml(ty) => f.write_str(ty.block().name),
        }
    }
}

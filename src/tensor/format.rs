//! [`Format`]: the block formats (MXFP4, MXFP6, MXFP8, MXINT8, NVFP4), their names and their sizes.

use std::fmt;
use std::str::FromStr;

use crate::block::{BlockFormat, TensorFactor};
use crate::element::{Float, NumberType};
use crate::error::{Error, Result, ensure, error};
use crate::kernel::Backend;
use crate::text::serde_as_text;

const STANDARD_BLOCK_LEN: usize = 32;

/// An element type, a scale type and a block length.
///
/// It parses from and prints as the command line's names, in any letter case. A block length
/// other than the standard's is a suffix.
///
/// ```
/// use microscale::Format;
///
/// assert_eq!("MXFP6".parse::<Format>()?, Format::MXFP6_E2M3);
/// assert_eq!(Format::MXFP4.bits_per_weight(), 4.25);
/// assert_eq!(Format::MXFP4.with_block_len(16)?.to_string(), "mxfp4-b16");
/// # Ok::<(), microscale::Error>(())
/// ```
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Format(pub(crate) BlockFormat);

/// Each format's name, and then its aliases.
const NAMES: [(Format, &[&str]); 8] = [
    (Format::MXFP4, &["mxfp4", "mxfp4-e2m1"]),
    (Format::MXFP6_E2M3, &["mxfp6-e2m3", "mxfp6"]),
    (Format::MXFP6_E3M2, &["mxfp6-e3m2"]),
    (Format::MXFP8_E4M3, &["mxfp8-e4m3", "mxfp8"]),
    (Format::MXFP8_E5M2, &["mxfp8-e5m2"]),
    (Format::MXINT8, &["mxint8"]),
    (Format::NVFP4, &["nvfp4"]),
    (Format::NVFP4_E5M3, &["nvfp4-e5m3", "nvfp4-ue5m3"]),
];

impl Format {
    /// 32 E2M1 elements under an E8M0 scale.
    pub const MXFP4: Self = Self::mx(NumberType::E2M1);
    /// 32 E2M3 elements under an E8M0 scale.
    pub const MXFP6_E2M3: Self = Self::mx(NumberType::E2M3);
    /// 32 E3M2 elements under an E8M0 scale.
    pub const MXFP6_E3M2: Self = Self::mx(NumberType::E3M2);
    /// 32 E4M3 elements under an E8M0 scale.
    pub const MXFP8_E4M3: Self = Self::mx(NumberType::E4M3);
    /// 32 E5M2 elements under an E8M0 scale.
    pub const MXFP8_E5M2: Self = Self::mx(NumberType::E5M2);
    /// 32 8-bit integers under an E8M0 scale.
    pub const MXINT8: Self = Self::mx(NumberType::INT8);
    /// 16 E2M1 elements under an E4M3 scale, and a global scale ([`TensorFactor`]) over all.
    pub const NVFP4: Self = Self(BlockFormat::NVFP4);
    /// 16 E2M1 elements under an unsigned E5M3 scale, whose range needs no global scale.
    pub const NVFP4_E5M3: Self = Self(BlockFormat::NVFP4_E5M3);

    /// Every format, at its standard block length.
    pub const ALL: &'static [Self] = &[
        Self::MXFP4,
        Self::MXFP6_E2M3,
        Self::MXFP6_E3M2,
        Self::MXFP8_E4M3,
        Self::MXFP8_E5M2,
        Self::MXINT8,
        Self::NVFP4,
        Self::NVFP4_E5M3,
    ];

    pub(crate) const BLOCK_LENS: [usize; 4] = [16, STANDARD_BLOCK_LEN, 64, 128];

    const fn mx(element: NumberType) -> Self {
        Self(BlockFormat::mx(element, STANDARD_BLOCK_LEN))
    }

    /// The same types in blocks of another length.
    ///
    /// # Errors
    ///
    /// Unless the length is 16, 32, 64 or 128; for NVFP4, unless it is 16.
    pub fn with_block_len(self, len: usize) -> Result<Self> {
        let allowed = if self.is_mx() { &Self::BLOCK_LENS[..] } else { &[self.0.len] };
        ensure!(
            allowed.contains(&len),
            InvalidArgument,
            "{self}'s block length must be one of {allowed:?}, not {len}"
        );
        Ok(Self(BlockFormat { len, ..self.0 }))
    }

    /// The type of the elements.
    pub const fn element_type(self) -> NumberType {
        self.0.element
    }

    /// The type of the block scales.
    pub const fn scale_type(self) -> NumberType {
        self.0.scale
    }

    /// How many elements share a scale.
    pub const fn block_len(self) -> usize {
        self.0.len
    }

    /// The bits of an element, with its share of the block scale.
    pub const fn bits_per_weight(self) -> f64 {
        self.0.element.bits() as f64 + self.0.scale.bits() as f64 / self.0.len as f64
    }

    /// The bytes of packed elements, and of scales, that a row of `len` values takes.
    pub const fn plane_sizes(self, len: usize) -> (usize, usize) {
        let blocks = len.div_ceil(self.0.len);
        (blocks * self.0.element_bytes(), blocks)
    }

    /// Decodes one row from planes that the caller owns, without allocating or starting threads.
    /// [`Quantizer::quantize_slice`](crate::Quantizer::quantize_slice) has an example.
    ///
    /// # Errors
    ///
    /// If the planes do not have the [sizes](Self::plane_sizes) for `values`, or if any format but
    /// [`NVFP4`](Self::NVFP4) is given a global scale other than [`TensorFactor::ONE`].
    pub fn dequantize_slice<T: Float>(
        self,
        elements: &[u8],
        scales: &[u8],
        global_scale: TensorFactor,
        values: &mut [T],
    ) -> Result<()> {
        self.check_row(values.len(), elements, scales)?;
        self.check_global_scale(global_scale)?;
        Backend::current().dequantize(self.0, elements, scales, global_scale, T::erase_mut(values));
        Ok(())
    }

    /// Whether its scales are powers of two.
    pub(crate) const fn is_mx(self) -> bool {
        self.0.is_mx()
    }

    pub(crate) fn has_global_scale(self) -> bool {
        self.0.has_global_scale()
    }

    pub(super) fn check_row(self, len: usize, elements: &[u8], scales: &[u8]) -> Result<()> {
        let found = (elements.len(), scales.len());
        let needed = self.plane_sizes(len);
        ensure!(
            found == needed,
            Shape,
            "{len} values of {self} take {needed:?} element and scale bytes, not {found:?}"
        );
        Ok(())
    }

    pub(super) fn check_global_scale(self, global_scale: TensorFactor) -> Result<()> {
        let allowed = self.has_global_scale() || global_scale == TensorFactor::ONE;
        ensure!(
            allowed,
            InvalidArgument,
            "{self} has no global scale, but was given {global_scale:?}"
        );
        Ok(())
    }
}

impl fmt::Display for Format {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let same_types =
            |other: Self| (other.0.element, other.0.scale) == (self.0.element, self.0.scale);
        match NAMES.iter().find(|(format, _)| same_types(*format)).ok_or(fmt::Error)? {
            (standard, names) if standard == self => f.pad(names[0]),
            (_, names) => f.pad(&format!("{}-b{}", names[0], self.0.len)),
        }
    }
}

impl fmt::Debug for Format {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl FromStr for Format {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let lower = text.to_ascii_lowercase().replace('_', "-");
        let suffixed =
            lower.rsplit_once("-b").and_then(|(name, len)| Some((name, len.parse().ok()?)));
        let name = suffixed.map_or(&*lower, |(name, _)| name);
        let (format, _) =
            NAMES.iter().find(|(_, names)| names.contains(&name)).ok_or_else(|| {
                error!(InvalidArgument, "unknown format `{text}`; expected one of {:?}", Self::ALL)
            })?;
        suffixed.map_or(Ok(*format), |(_, len)| format.with_block_len(len))
    }
}

serde_as_text!(Format);

//! What a SPIR-V module needs in order to use a number type.

use super::identifiers::{named, numbered};
use super::{Identifier, NumberType, System};
use crate::error::{Result, ensure, error};

/// The extension and capabilities that a SPIR-V module declares to use a type.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct SpirvRequirements {
    /// The operand of `OpExtension`.
    pub extension: &'static str,
    /// The capability to declare the type.
    pub capability: Identifier,
    /// The further capability to use it in cooperative matrices, where there is one.
    pub cooperative_matrix: Option<Identifier>,
}

impl NumberType {
    /// What a module must declare, or `None` if SPIR-V has no FP Encoding for the type.
    ///
    /// ```
    /// use microscale::element::NumberType;
    ///
    /// let needs = NumberType::E4M3.spirv_requirements().unwrap();
    /// assert_eq!((needs.extension, needs.capability.number()), ("SPV_EXT_float8", Some(4212)));
    /// ```
    pub fn spirv_requirements(self) -> Option<SpirvRequirements> {
        let microscaling = |name| ("SPV_EXT_ocp_microscaling_types", named(name), None);
        let (extension, capability, cooperative_matrix) = match self {
            Self::E4M3 | Self::E5M2 => (
                "SPV_EXT_float8",
                numbered("Float8EXT", 4212),
                Some(numbered("Float8CooperativeMatrixEXT", 4213)),
            ),
            Self::BF16 => (
                "SPV_KHR_bfloat16",
                numbered("BFloat16TypeKHR", 5116),
                Some(numbered("BFloat16CooperativeMatrixKHR", 5118)),
            ),
            Self::E2M1 => microscaling("Float4EXT"),
            Self::E2M3 | Self::E3M2 => microscaling("Float6EXT"),
            Self::E8M0 => microscaling("Float8UnsignedE8M0EXT"),
            Self::INT8 => microscaling("MXInt8EXT"),
            _ => return None,
        };
        Some(SpirvRequirements { extension, capability, cooperative_matrix })
    }

    /// The literal word of an `OpConstant` with the nearest value: its code in the low bits.
    /// Finite values saturate; infinity stays infinite where the type has it.
    ///
    /// ```
    /// use microscale::element::NumberType;
    ///
    /// assert_eq!(NumberType::E5M2.encode_spirv_literal(127.0)?, 0x0000_0058);
    /// assert_eq!(NumberType::E4M3.decode_spirv_literal(0x0000_0070)?, 128.0);
    /// assert!(NumberType::E4M3.decode_spirv_literal(0x0000_0170).is_err());
    /// # Ok::<(), microscale::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// If SPIR-V lacks the type.
    pub fn encode_spirv_literal(self, value: f64) -> Result<u32> {
        self.ensure_in_spirv()?;
        Ok(self.literal(value))
    }

    /// The value of an `OpConstant`'s literal word.
    ///
    /// # Errors
    ///
    /// If SPIR-V lacks the type, or a bit above the type's width is set.
    pub fn decode_spirv_literal(self, word: u32) -> Result<f64> {
        self.ensure_in_spirv()?;
        self.decode(word).ok_or_else(|| {
            error!(
                InvalidArgument,
                "literal {word:#010x} exceeds the {} bits of {self}",
                self.bits()
            )
        })
    }

    fn ensure_in_spirv(self) -> Result<()> {
        // f16 is what `OpTypeFloat 16` means without an FP Encoding.
        let known = self == Self::F16 || System::SpirV.identify(self).is_some();
        ensure!(known, Unsupported, "SPIR-V has no type for {self}");
        Ok(())
    }
}

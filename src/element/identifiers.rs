//! The names and numbers of each number type in PyTorch, safetensors, ONNX, XLA and other systems.

use core::fmt;

use super::NumberType;
use crate::error::{Result, ensure, error};

/// A system that has its own names or numbers for narrow floats.
///
/// A look-up names its system, because plain "e4m3" is not one type:
///
/// ```
/// use microscale::element::{NumberType, System};
///
/// assert_eq!(System::Safetensors.find_name("F8_E4M3")?, NumberType::E4M3);
/// assert_eq!(System::NumPy.find_name("float8_e4m3")?, NumberType::E4M3_IEEE);
///
/// assert_eq!(System::SpirV.find_number(4215, Some(8))?, NumberType::E5M2);
/// assert!(System::SpirV.find_number(4215, Some(16)).is_err());
///
/// let onnx = System::Onnx.identify(NumberType::E2M1).unwrap();
/// assert_eq!((onnx.name(), onnx.number()), ("FLOAT4E2M1", Some(23)));
/// # Ok::<(), microscale::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum System {
    /// XLA's `PrimitiveType`. PJRT numbers its types differently.
    Xla,
    /// MLIR's builtin types.
    Mlir,
    /// The FP Encoding operand of SPIR-V's `OpTypeFloat`.
    SpirV,
    /// DLPack's `DLDataTypeCode`.
    DlPack,
    /// TVM's data types, which have DLPack's numbers.
    Tvm,
    /// ONNX's `TensorProto.DataType`.
    Onnx,
    /// The `dtype` of a safetensors header.
    Safetensors,
    /// NumPy, with `ml_dtypes`.
    NumPy,
    /// PyTorch's dtypes and `ScalarType` numbers.
    PyTorch,
}

/// A name in another system, with the number that the system gives it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Identifier {
    name: &'static str,
    number: Option<u32>,
}

impl Identifier {
    /// The name, as the system spells it.
    pub const fn name(self) -> &'static str {
        self.name
    }

    /// The enumerant's value, if there is one and it is known.
    pub const fn number(self) -> Option<u32> {
        self.number
    }
}

impl fmt::Display for Identifier {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name)?;
        self.number.map_or(Ok(()), |number| write!(f, " ({number})"))
    }
}

pub(super) const fn named(name: &'static str) -> Identifier {
    Identifier { name, number: None }
}

pub(super) const fn numbered(name: &'static str, number: u32) -> Identifier {
    Identifier { name, number: Some(number) }
}

macro_rules! table {
    ($($ty:ident { $($system:ident $name:literal $($number:literal)?),+ })+) => {
        &[$($((NumberType::$ty, System::$system, table!(@ $name $($number)?)),)+)+]
    };
    (@ $name:literal) => { named($name) };
    (@ $name:literal $number:literal) => { numbered($name, $number) };
}

const TABLE: &[(NumberType, System, Identifier)] = table! {
    E2M1 {
        Xla "F4E2M1FN" 32, Mlir "f4E2M1FN", SpirV "Float4E2M1EXT" 4225,
        DlPack "kDLFloat4_e2m1fn" 17, Tvm "float4_e2m1fn" 17, Onnx "FLOAT4E2M1" 23,
        Safetensors "F4", NumPy "float4_e2m1fn", PyTorch "float4_e2m1fn_x2" 45
    }
    E2M3 {
        Xla "F6E2M3FN", Mlir "f6E2M3FN", SpirV "Float6E2M3EXT" 4223,
        DlPack "kDLFloat6_e2m3fn" 15, Tvm "float6_e2m3fn" 15, Onnx "FLOAT6E2M3" 27,
        Safetensors "F6_E2M3", NumPy "float6_e2m3fn"
    }
    E3M2 {
        Xla "F6E3M2FN", Mlir "f6E3M2FN", SpirV "Float6E3M2EXT" 4224,
        DlPack "kDLFloat6_e3m2fn" 16, Tvm "float6_e3m2fn" 16, Onnx "FLOAT6E3M2" 28,
        Safetensors "F6_E3M2", NumPy "float6_e3m2fn"
    }
    E4M3 {
        Xla "F8E4M3FN" 20, Mlir "f8E4M3FN", SpirV "Float8E4M3EXT" 4214,
        DlPack "kDLFloat8_e4m3fn" 10, Tvm "float8_e4m3fn" 10, Onnx "FLOAT8E4M3FN" 17,
        Safetensors "F8_E4M3", NumPy "float8_e4m3fn", PyTorch "float8_e4m3fn" 24
    }
    E5M2 {
        Xla "F8E5M2" 19, Mlir "f8E5M2", SpirV "Float8E5M2EXT" 4215,
        DlPack "kDLFloat8_e5m2" 12, Tvm "float8_e5m2" 12, Onnx "FLOAT8E5M2" 19,
        Safetensors "F8_E5M2", NumPy "float8_e5m2", PyTorch "float8_e5m2" 23
    }
    INT8 { SpirV "MXInt8EXT" 4227 }
    E8M0 {
        Xla "F8E8M0FNU" 33, Mlir "f8E8M0FNU", SpirV "Float8UnsignedE8M0EXT" 4226,
        DlPack "kDLFloat8_e8m0fnu" 14, Tvm "float8_e8m0fnu" 14, Onnx "FLOAT8E8M0" 24,
        Safetensors "F8_E8M0", NumPy "float8_e8m0fnu", PyTorch "float8_e8m0fnu" 44
    }
    E3M4 {
        Xla "F8E3M4" 29, Mlir "f8E3M4", DlPack "kDLFloat8_e3m4" 7, Tvm "float8_e3m4" 7,
        NumPy "float8_e3m4"
    }
    E4M3_IEEE {
        Xla "F8E4M3" 28, Mlir "f8E4M3", DlPack "kDLFloat8_e4m3" 8, Tvm "float8_e4m3" 8,
        NumPy "float8_e4m3"
    }
    E4M3_FNUZ {
        Xla "F8E4M3FNUZ" 25, Mlir "f8E4M3FNUZ",
        DlPack "kDLFloat8_e4m3fnuz" 11, Tvm "float8_e4m3fnuz" 11, Onnx "FLOAT8E4M3FNUZ" 18,
        Safetensors "F8_E4M3FNUZ", NumPy "float8_e4m3fnuz", PyTorch "float8_e4m3fnuz" 26
    }
    E5M2_FNUZ {
        Xla "F8E5M2FNUZ" 24, Mlir "f8E5M2FNUZ",
        DlPack "kDLFloat8_e5m2fnuz" 13, Tvm "float8_e5m2fnuz" 13, Onnx "FLOAT8E5M2FNUZ" 20,
        Safetensors "F8_E5M2FNUZ", NumPy "float8_e5m2fnuz", PyTorch "float8_e5m2fnuz" 25
    }
    E4M3_B11_FNUZ {
        Xla "F8E4M3B11FNUZ" 23, Mlir "f8E4M3B11FNUZ",
        DlPack "kDLFloat8_e4m3b11fnuz" 9, Tvm "float8_e4m3b11fnuz" 9, NumPy "float8_e4m3b11fnuz"
    }
    E5M3 { Mlir "f8E5M3FNU", NumPy "float8_e5m3fnu", PyTorch "float8_e5m3fnu" 47 }
    F16 {
        Xla "F16" 10, Mlir "f16", DlPack "kDLFloat" 2, Tvm "float16" 2, Onnx "FLOAT16" 10,
        Safetensors "F16", NumPy "float16", PyTorch "float16" 5
    }
    BF16 {
        Xla "BF16" 16, Mlir "bf16", SpirV "BFloat16KHR" 0,
        DlPack "kDLBfloat" 4, Tvm "bfloat16" 4, Onnx "BFLOAT16" 16,
        Safetensors "BF16", NumPy "bfloat16", PyTorch "bfloat16" 15
    }
};

impl System {
    /// Every system.
    pub const ALL: &'static [Self] = &[
        Self::Xla,
        Self::Mlir,
        Self::SpirV,
        Self::DlPack,
        Self::Tvm,
        Self::Onnx,
        Self::Safetensors,
        Self::NumPy,
        Self::PyTorch,
    ];

    /// What this system calls `ty`, if it has it.
    pub fn identify(self, ty: NumberType) -> Option<Identifier> {
        self.rows().find(|row| row.0 == ty).map(|row| row.1)
    }

    /// The type that has this name here, in any letter case.
    ///
    /// # Errors
    ///
    /// If no type has it, or if the name needs a width, as DLPack's `kDLFloat` does.
    pub fn find_name(self, name: &str) -> Result<NumberType> {
        let row = self.rows().find(|row| row.1.name.eq_ignore_ascii_case(name));
        let (ty, identifier) = row.ok_or_else(|| self.unknown(format_args!("named `{name}`")))?;
        match (self, identifier.number) {
            (Self::DlPack, Some(number)) => self.find_number(number, None),
            _ => Ok(ty),
        }
    }

    /// The type that has this number here. SPIR-V, DLPack and TVM store a width beside the
    /// number: pass it as `bits` to have it checked.
    ///
    /// # Errors
    ///
    /// If no type has the number, if the width does not fit it, or if a needed width is missing.
    pub fn find_number(self, number: u32, bits: Option<u32>) -> Result<NumberType> {
        let row = self.rows().find(|row| row.1.number == Some(number));
        let (ty, identifier) =
            row.ok_or_else(|| self.unknown(format_args!("numbered {number}")))?;
        let any_ieee_width = ty == NumberType::F16 && matches!(self, Self::DlPack | Self::Tvm);
        let Some(bits) = bits else {
            ensure!(!any_ieee_width, InvalidArgument, "{self} type {number} needs a width");
            return Ok(ty);
        };
        let width = ty.bits();
        ensure!(bits == width, InvalidArgument, "{self} {identifier} has {width} bits, not {bits}");
        Ok(ty)
    }

    fn rows(self) -> impl Iterator<Item = (NumberType, Identifier)> {
        TABLE.iter().filter(move |row| row.1 == self).map(|row| (row.0, row.2))
    }

    fn unknown(self, described: fmt::Arguments<'_>) -> crate::Error {
        let known = fmt::from_fn(|f| {
            self.rows().enumerate().try_for_each(|(index, (_, id))| {
                write!(f, "{}{id}", if index == 0 { "" } else { ", " })
            })
        });
        error!(InvalidArgument, "{self} has no narrow float {described}; it has {known}")
    }
}

impl fmt::Display for System {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Xla => "XLA",
            Self::Mlir => "MLIR",
            Self::SpirV => "SPIR-V",
            Self::DlPack => "DLPack",
            Self::Tvm => "TVM",
            Self::Onnx => "ONNX",
            Self::Safetensors => "safetensors",
            Self::NumPy => "NumPy",
            Self::PyTorch => "PyTorch",
        })
    }
}

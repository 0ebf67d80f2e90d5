//! Borrowing Python's arrays without a copy, from numpy or by DLPack, and returning numpy arrays.

use bytemuck::Pod;
use dlpark::ffi::{DLDataTypeCode, DLDeviceType};
use dlpark::python::{ImportedDlpack, from_dlpack};
use microscale::element::Float;
use microscale::half::{bf16, f16};
use microscale::ndarray::{ArrayD, ArrayViewD, Axis, IxDyn, ShapeBuilder};
use numpy::npyffi::_PyArray_GET_ITEM_DATA;
use numpy::{Element, PyArray, PyArrayDescrMethods, PyUntypedArray, PyUntypedArrayMethods};
use pyo3::exceptions::{PyBufferError, PyTypeError, PyValueError};
use pyo3::prelude::*;

/// numpy's own limit, before its second version.
const MAX_RANK: usize = 32;

/// The dtype of dense values. Python names it as numpy does.
#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    F64,
    F32,
    F16,
    Bf16,
}

/// Evaluates an expression with a name for the Rust type of a [`Kind`].
macro_rules! with_kind {
    ($kind:expr, $float:ident => $body:expr) => {
        match $kind {
            $crate::array::Kind::F64 => with_kind!(@f64, $float => $body),
            $crate::array::Kind::F32 => with_kind!(@f32, $float => $body),
            $crate::array::Kind::F16 => with_kind!(@microscale::half::f16, $float => $body),
            $crate::array::Kind::Bf16 => with_kind!(@microscale::half::bf16, $float => $body),
        }
    };
    (@$ty:ty, $float:ident => $body:expr) => {{
        type $float = $ty;
        $body
    }};
}

pub(crate) use with_kind;

impl FromPyObject<'_, '_> for Kind {
    type Error = PyErr;

    fn extract(name: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        match name.extract::<&str>()? {
            "float64" => Ok(Self::F64),
            "float32" => Ok(Self::F32),
            "float16" => Ok(Self::F16),
            "bfloat16" => Ok(Self::Bf16),
            other => Err(PyTypeError::new_err(format!(
                "expected float64, float32, float16 or bfloat16, not {other}"
            ))),
        }
    }
}

pub trait Dense: Float {
    const KIND: Kind;
    /// What numpy gets. It has no bfloat16 of its own, so Python views those bits as it needs.
    type Bits: Element + Pod;
}

macro_rules! impl_dense {
    ($($float:ty: $kind:ident as $bits:ty),+) => {$(
        impl Dense for $float {
            const KIND: Kind = Kind::$kind;
            type Bits = $bits;
        }
    )+};
}

impl_dense!(f64: F64 as f64, f32: F32 as f32, f16: F16 as u16, bf16: Bf16 as u16);

/// `values` are in standard layout, and are not copied.
pub fn to_numpy<T: Dense>(py: Python<'_>, values: ArrayD<T>) -> PyResult<Bound<'_, PyAny>> {
    check_rank(values.ndim())?;
    let shape = values.raw_dim();
    let bits = bytemuck::cast_vec::<T, T::Bits>(values.into_raw_vec_and_offset().0);
    let bits = ArrayD::from_shape_vec(shape, bits).expect("they fill their shape");
    Ok(PyArray::from_owned_array(py, bits).into_any())
}

/// An array borrowed from Python, in the CPU's memory, of any strides.
pub struct BorrowedArray<'py> {
    /// `None` for bytes.
    kind: Option<Kind>,
    first: *const u8,
    shape: Vec<usize>,
    /// In bytes.
    strides: Vec<isize>,
    _owner: Owner<'py>,
}

#[expect(dead_code, reason = "it only keeps the values alive")]
enum Owner<'py> {
    Numpy(Bound<'py, PyUntypedArray>),
    Dlpack(ImportedDlpack),
}

impl<'py> FromPyObject<'_, 'py> for BorrowedArray<'py> {
    type Error = PyErr;

    fn extract(object: Borrowed<'_, 'py, PyAny>) -> PyResult<Self> {
        let lent = match object.cast::<PyUntypedArray>() {
            Ok(array) => Self::of_numpy(array.to_owned())?,
            Err(_) => Self::of_dlpack(from_dlpack(object, None, None)?)?,
        };
        check_rank(lent.shape.len()).map(|()| lent)
    }
}

impl<'py> BorrowedArray<'py> {
    fn of_numpy(array: Bound<'py, PyUntypedArray>) -> PyResult<Self> {
        let dtype = array.dtype();
        let kind = match dtype.char() {
            _ if dtype.is_native_byteorder() == Some(false) => return Err(wrong_type(&dtype)),
            _ if dtype.itemsize() == 2 && dtype.typeobj().name()? == "bfloat16" => Some(Kind::Bf16),
            b'd' if dtype.itemsize() == 8 => Some(Kind::F64),
            b'f' if dtype.itemsize() == 4 => Some(Kind::F32),
            b'e' if dtype.itemsize() == 2 => Some(Kind::F16),
            b'B' if dtype.itemsize() == 1 => None,
            _ => return Err(wrong_type(&dtype)),
        };
        #[expect(unsafe_code, reason = "an untyped array has no method for its address")]
        // SAFETY: the pointer is to the array's own object, which is alive.
        let first =
            unsafe { (*_PyArray_GET_ITEM_DATA(array.as_array_ptr())).data }.cast_const().cast();
        let shape = array.shape().to_vec();
        let strides = array.strides().to_vec();
        Ok(Self { kind, first, shape, strides, _owner: Owner::Numpy(array) })
    }

    fn of_dlpack(imported: ImportedDlpack) -> PyResult<Self> {
        let invalid = |error: dlpark::tensor::Error| PyBufferError::new_err(error.to_string());
        let tensor = imported.validate().map_err(invalid)?;
        if ![DLDeviceType::CPU, DLDeviceType::CUDAHOST].contains(&tensor.device().device_type) {
            return Err(PyBufferError::new_err("the array is not in the CPU's memory"));
        }
        let dtype = tensor.dtype();
        let kind = match (dtype.code, dtype.bits, dtype.lanes) {
            (DLDataTypeCode::FLOAT, 64, 1) => Some(Kind::F64),
            (DLDataTypeCode::FLOAT, 32, 1) => Some(Kind::F32),
            (DLDataTypeCode::FLOAT, 16, 1) => Some(Kind::F16),
            (DLDataTypeCode::BFLOAT, 16, 1) => Some(Kind::Bf16),
            (DLDataTypeCode::UINT, 8, 1) => None,
            _ => return Err(PyTypeError::new_err("expected floats of 16, 32 or 64 bits")),
        };
        let in_bytes = |&stride: &i64| stride as isize * isize::from(dtype.bits / 8);
        Ok(Self {
            kind,
            first: tensor.data_ptr().cast::<u8>().wrapping_add(tensor.byte_offset() as usize),
            shape: tensor.shape().iter().map(|&len| len as usize).collect(),
            strides: tensor.strides_or_compact().map_err(invalid)?.iter().map(in_bytes).collect(),
            _owner: Owner::Dlpack(imported),
        })
    }

    pub fn kind(&self) -> PyResult<Kind> {
        self.kind.ok_or_else(|| wrong_type(&"uint8"))
    }

    pub fn floats<T: Dense>(&self) -> PyResult<ArrayViewD<'_, T>> {
        match self.kind()? == T::KIND {
            true => self.view(),
            false => Err(PyTypeError::new_err(format!("expected {}", std::any::type_name::<T>()))),
        }
    }

    pub fn bytes(&self) -> PyResult<ArrayViewD<'_, u8>> {
        match self.kind {
            None => self.view(),
            Some(_) => Err(PyTypeError::new_err("expected uint8, not floats")),
        }
    }

    /// `T` is as wide as the values.
    #[expect(unsafe_code, reason = "only their owner can vouch for a foreign array's bounds")]
    fn view<T: Pod>(&self) -> PyResult<ArrayViewD<'_, T>> {
        let too_large = |_| PyValueError::new_err("the array's shape is too large");
        if self.shape.contains(&0) {
            return ArrayViewD::from_shape(&*self.shape, &[]).map_err(too_large);
        }
        // ndarray takes strides from the lowest address, and turns axes round afterwards.
        let mut lowest = self.first;
        let mut steps = IxDyn::zeros(self.shape.len());
        let mut is_aligned = self.first.cast::<T>().is_aligned();
        for (axis, (&len, &stride)) in self.shape.iter().zip(&self.strides).enumerate() {
            lowest = lowest.wrapping_offset(stride.min(0) * (len as isize - 1));
            steps[axis] = stride.unsigned_abs() / size_of::<T>();
            is_aligned &= len == 1 || stride.unsigned_abs().is_multiple_of(size_of::<T>());
        }
        if self.first.is_null() || !is_aligned {
            return Err(PyBufferError::new_err("the array's values are absent or not aligned"));
        }
        let shape = IxDyn(&self.shape).strides(steps);
        // SAFETY: the owner, which outlives the view, promises a value at each of these aligned
        // places, and any bits are a `T`. As in numpy, callers must not write to them meanwhile.
        let mut view = unsafe { ArrayViewD::from_shape_ptr(shape, lowest.cast()) };
        for (axis, _) in self.strides.iter().enumerate().filter(|(_, stride)| **stride < 0) {
            view.invert_axis(Axis(axis));
        }
        Ok(view)
    }
}

fn wrong_type(found: &impl std::fmt::Display) -> PyErr {
    PyTypeError::new_err(format!("cannot read values of type {found}"))
}

fn check_rank(rank: usize) -> PyResult<()> {
    match rank <= MAX_RANK {
        true => Ok(()),
        false => Err(PyValueError::new_err(format!("an array has at most {MAX_RANK} axes"))),
    }
}

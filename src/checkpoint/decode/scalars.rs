//! Reading unscaled stored values of any safetensors dtype (floats, FP8, FP6, FP4, integers) as any
//! float type, with overflow checks. Used for dense tensors and for float scales.

use bytemuck::Pod;
use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use crate::block::packing;
use crate::container::{Dtype, Scalar, StoredTensor};
use crate::element::{Float, FloatSlice, FloatSliceMut, widen_to_f32};
use crate::error::{Result, ensure, error};
use crate::kernel::Backend;

/// The safetensors dtype of `T`.
pub(crate) fn scalar_of<T: Float>() -> Scalar {
    match T::erase(&[]) {
        FloatSlice::F64(_) => Scalar::F64,
        FloatSlice::F32(_) => Scalar::F32,
        FloatSlice::F16(_) => Scalar::F16,
        FloatSlice::Bf16(_) => Scalar::BF16,
    }
}

/// Evaluates `$body` with `$float` as the Rust type of a BF16, F16 or F64 [`Dtype`], or else `f32`.
macro_rules! with_float {
    ($dtype:expr, $float:ident => $body:expr) => {
        match $crate::container::Dtype::from($dtype) {
            dtype if dtype == $crate::container::Scalar::BF16 => {
                type $float = half::bf16;
                $body
            }
            dtype if dtype == $crate::container::Scalar::F16 => {
                type $float = half::f16;
                $body
            }
            dtype if dtype == $crate::container::Scalar::F64 => {
                type $float = f64;
                $body
            }
            _ => {
                type $float = f32;
                $body
            }
        }
    };
}
pub(crate) use with_float;

/// Fills `values` from the element at `first`. A finite value beyond `T`'s range is an error.
pub(crate) fn read_plain<T: Float>(
    stored: &StoredTensor,
    first: usize,
    values: &mut [T],
) -> Result<()> {
    let dtype = stored.part.dtype;
    if dtype == scalar_of::<T>() {
        return stored.read_into(dtype.bytes(first), bytemuck::cast_slice_mut(values));
    } else if dtype.is_dense_float() {
        return with_float!(dtype, Source => cast_floats(&read_as::<Source>(stored, first, values.len())?, values));
    } else if let Some(fp8) = dtype.number_type().filter(|_| dtype.is_fp8()) {
        let codes = stored.read(first..first + values.len())?;
        Backend::current().decode(fp8, &codes, T::erase_mut(values));
        return Ok(());
    }
    macro_rules! integers {
        ($($scalar:pat => $integer:ty),+) => {
            match dtype {
                $(Dtype::Scalar($scalar) => {
                    read_as::<$integer>(stored, first, values.len())?.into_iter().map(|n| n as f64).collect()
                })+
                _ => read_sub_byte_floats(stored, first, values.len())?,
            }
        };
    }
    let wide: Vec<f64> = integers!(
        Scalar::BOOL | Scalar::U8 => u8, Scalar::U16 => u16, Scalar::U32 => u32, Scalar::U64 => u64,
        Scalar::I8 => i8, Scalar::I16 => i16, Scalar::I32 => i32, Scalar::I64 => i64
    );
    cast_floats(&wide, values)
}

fn read_as<N: Pod>(stored: &StoredTensor, first: usize, len: usize) -> Result<Vec<N>> {
    let mut numbers = bytemuck::zeroed_vec(len);
    stored.read_into(first * size_of::<N>(), bytemuck::cast_slice_mut(&mut numbers))?;
    Ok(numbers)
}

fn read_sub_byte_floats(stored: &StoredTensor, first: usize, len: usize) -> Result<Vec<f64>> {
    let dtype = stored.part.dtype;
    let ty = dtype
        .number_type()
        .ok_or_else(|| error!(Unsupported, "{dtype} values cannot be read as floats"))?;
    let skipped = first % 8;
    let bits = ty.bits() as usize;
    let packed = stored.read((first - skipped) * bits / 8..((first + len) * bits).div_ceil(8))?;
    let mut codes = vec![0; skipped + len];
    packing::unpack(ty.bits(), &packed, &mut codes);
    Ok(codes[skipped..].iter().map(|&code| ty.value(code.into())).collect())
}

/// Casts floats, rounding each value once. A finite value beyond `T`'s range is an error.
pub(crate) fn cast_floats<F: Float, T: Float>(from: &[F], to: &mut [T]) -> Result<()> {
    match (F::erase(from), T::erase_mut(to)) {
        (_, FloatSliceMut::F32(to)) => widen_to_f32(from, to),
        (FloatSlice::F32(from), FloatSliceMut::F16(to)) => {
            <[f16]>::convert_from_f32_slice(to, from)
        }
        (FloatSlice::F32(from), FloatSliceMut::Bf16(to)) => {
            <[bf16]>::convert_from_f32_slice(to, from)
        }
        _ => to.iter_mut().zip(from).for_each(|(to, from)| *to = T::narrow(from.widen())),
    }
    if size_of::<T>() <= size_of::<F>() && first_non_finite(to).is_some() {
        for (from, to) in from.iter().zip(to) {
            let fits = to.widen().is_finite() || !from.widen().is_finite();
            ensure!(fits, NonFinite, "holds {from:?}, which is beyond the range of {}", T::NAME);
        }
    }
    Ok(())
}

/// The index of the first NaN or infinity.
pub(crate) fn first_non_finite<T: Float>(values: &[T]) -> Option<usize> {
    let all_finite = Backend::current().amax(T::erase(values)).is_finite();
    if all_finite { None } else { values.iter().position(|value| !value.widen().is_finite()) }
}

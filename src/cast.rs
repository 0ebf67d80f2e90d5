//! Whole slices from one number type to another, with no block scale.
//!
//! The results are those of [`Element::from_float`] and [`Element::to_float`], at the speed of
//! memory. The calls neither allocate nor start threads. `f64` takes the scalar path.
//!
//! ```
//! use microscale::cast;
//! use microscale::element::E4M3;
//! use microscale::half::f16;
//!
//! let mut codes = [E4M3::default(); 3];
//! cast::encode(&[0.3_f32, -1000.0, 127.0], &mut codes);
//!
//! let mut values = [f16::ZERO; 3];
//! cast::decode(&codes, &mut values);
//! assert_eq!(values.map(f32::from), [0.3125, -448.0, 128.0]);
//! ```

use crate::element::{Element, Float, NumberType};
use crate::error::{Result, ensure};
use crate::kernel::Backend;

/// Rounds each value to the nearest `E`, with ties to even, saturating.
///
/// # Panics
///
/// If the lengths differ.
pub fn encode<T: Float, E: Element>(values: &[T], elements: &mut [E]) {
    assert_eq!(values.len(), elements.len(), "the slices of a cast differ in length");
    Backend::current().encode(E::TYPE, T::erase(values), bytemuck::cast_slice_mut(elements));
}

/// Widens each element.
///
/// # Panics
///
/// If the lengths differ.
pub fn decode<E: Element, T: Float>(elements: &[E], values: &mut [T]) {
    assert_eq!(elements.len(), values.len(), "the slices of a cast differ in length");
    Backend::current().decode(E::TYPE, bytemuck::cast_slice(elements), T::erase_mut(values));
}

/// [`encode`] to a type that is known only at run time, with one code in the low bits of each byte.
///
/// ```
/// use microscale::cast;
///
/// let (ty, mut codes, mut values) = ("e2m1".parse()?, [0; 2], [0.0_f32; 2]);
/// cast::encode_as(ty, &[1.4_f32, -100.0], &mut codes)?;
/// cast::decode_as(ty, &codes, &mut values)?;
/// assert_eq!((codes, values), ([0x3, 0xF], [1.5, -6.0]));
/// assert!(cast::decode_as("bf16".parse()?, &codes, &mut values).is_err());
/// # Ok::<(), microscale::Error>(())
/// ```
///
/// # Errors
///
/// If the type has more than eight bits, or the lengths differ.
pub fn encode_as<T: Float>(ty: NumberType, values: &[T], codes: &mut [u8]) -> Result<()> {
    check(ty, values.len(), codes.len())?;
    Backend::current().encode(ty, T::erase(values), codes);
    Ok(())
}

/// The inverse of [`encode_as`]. Bits of a byte above its code are ignored.
///
/// # Errors
///
/// As [`encode_as`].
pub fn decode_as<T: Float>(ty: NumberType, codes: &[u8], values: &mut [T]) -> Result<()> {
    check(ty, values.len(), codes.len())?;
    Backend::current().decode(ty, codes, T::erase_mut(values));
    Ok(())
}

fn check(ty: NumberType, values: usize, codes: usize) -> Result<()> {
    ensure!(ty.bits() <= 8, InvalidArgument, "a code of {ty} does not fit in a byte");
    ensure!(values == codes, Shape, "cannot cast between {values} values and {codes} codes");
    Ok(())
}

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

use crate::element::{Element, Float};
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

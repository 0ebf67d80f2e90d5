//! One MX block whose element type and length are known at compile time.

use core::{array, fmt, slice};

use bitvec::field::BitField;
use bitvec::order::Lsb0;
use bitvec::view::BitView;
use bytemuck::{Pod, Zeroable};

use super::{BlockFormat, Encoder, ScaleRule, TensorFactor};
use crate::element::{E2M1, E2M3, E3M2, E4M3, E5M2, E8M0, Element, Float, Int8};
use crate::error::{Result, ensure};

/// One of the six element types of the standard. Sealed.
pub trait MxElement: Element {
    /// The bytes that eight elements fill.
    #[doc(hidden)]
    type Octet: Pod + Send + Sync;
}

/// Carries a block length, so that it can be bound by [`BlockLen`].
#[derive(Clone, Copy, Debug)]
pub enum Len<const N: usize> {}

/// A block length that [`MxBlock`] accepts: 16, 32, 64 or 128. Sealed.
///
/// Only code that is generic over the length needs it, as `where Len<N>: BlockLen`.
pub trait BlockLen: Sealed {}

pub trait Sealed {
    type Packed<Octet: Pod + Send + Sync>: Pod + Send + Sync;
}

macro_rules! impl_block_parameters {
    ($($element:ident),+; $($len:literal),+) => {
        $(impl MxElement for $element {
            type Octet = [u8; Self::BITS as usize];
        })+
        $(impl BlockLen for Len<$len> {}
        impl Sealed for Len<$len> {
            type Packed<Octet: Pod + Send + Sync> = [Octet; $len / 8];
        })+
    };
}

impl_block_parameters!(E2M1, E2M3, E3M2, E4M3, E5M2, Int8; 16, 32, 64, 128);

/// `N` packed elements after the [`E8M0`] scale that they share.
///
/// It is plain bytes without padding: 17 for 32 FP4 elements, 25 for FP6, 33 for eight bits.
/// Blocks are equal when their bytes are. Its methods are scalar; for many blocks, use a
/// [`Quantizer`](crate::Quantizer).
///
/// ```
/// use microscale::MxBlock;
/// use microscale::element::E2M1;
///
/// let mut block = MxBlock::<E2M1, 32>::quantize(&[0.5_f32; 32]);
/// assert_eq!(size_of_val(&block), 17);
/// assert_eq!((block.scale().to_f32(), block.get(0).to_f32()), (0.125, 4.0));
///
/// block.set(1, E2M1::MIN);
/// assert_eq!(block.dequantize()[..3], [0.5, -0.75, 0.5]);
/// ```
#[derive(Clone, Copy, Pod, Zeroable)]
#[zeroable(bound = "")]
#[repr(C, packed)]
pub struct MxBlock<E, const N: usize = 32>
where
    E: MxElement,
    Len<N>: BlockLen,
{
    scale: E8M0,
    elements: <Len<N> as Sealed>::Packed<E::Octet>,
}

impl<E: MxElement, const N: usize> MxBlock<E, N>
where
    Len<N>: BlockLen,
{
    pub(crate) const FORMAT: BlockFormat = BlockFormat::mx(E::TYPE, N);
    const BITS: usize = E::TYPE.bits() as usize;

    /// A block with exactly this scale and these elements.
    pub fn new(scale: E8M0, elements: [E; N]) -> Self {
        let mut block = Self { scale, ..Self::zeroed() };
        elements.into_iter().enumerate().for_each(|(index, element)| block.set(index, element));
        block
    }

    /// Quantizes under the standard's rule, [`ScaleRule::Floor`].
    ///
    /// A NaN or an infinity makes the whole block NaN.
    pub fn quantize<T: Float>(values: &[T; N]) -> Self {
        Self::quantize_with(values, ScaleRule::Floor)
    }

    /// Quantizes under `rule`.
    pub fn quantize_with<T: Float>(values: &[T; N], rule: ScaleRule) -> Self {
        let mut block = Self::zeroed();
        let (scale, elements) = bytemuck::bytes_of_mut(&mut block).split_at_mut(1);
        Encoder::new(Self::FORMAT, Some(rule)).quantize(values, 0, elements, scale);
        block
    }

    /// Quantizes under a scale of the caller's. What is too large for it saturates.
    ///
    /// ```
    /// use microscale::MxBlock;
    /// use microscale::element::{E2M1, E8M0};
    ///
    /// let block = MxBlock::<E2M1>::quantize_under(&[7.0_f32; 32], E8M0::from_f32(0.5));
    /// assert_eq!(block.dequantize(), [3.0; 32]);
    /// ```
    pub fn quantize_under<T: Float>(values: &[T; N], scale: E8M0) -> Self {
        let mut block = Self { scale, ..Self::zeroed() };
        let (scale, elements) = bytemuck::bytes_of_mut(&mut block).split_at_mut(1);
        Encoder::new(Self::FORMAT, None).quantize_under(
            TensorFactor::ONE,
            values,
            0,
            elements,
            scale,
        );
        block
    }

    /// The values, as `f32`.
    pub fn dequantize(&self) -> [f32; N] {
        self.dequantize_as()
    }

    /// The values, rounded once to `T`; beyond its range, infinite.
    pub fn dequantize_as<T: Float>(&self) -> [T; N] {
        let mut values = [T::default(); N];
        let scale = self.scale.to_bits();
        let scales = slice::from_ref(&scale);
        Self::FORMAT.dequantize(self.element_bytes(), scales, TensorFactor::ONE, &mut values);
        values
    }

    /// The standard's *Dot* (section 6.1): both scales times the sum of the element products,
    /// computed in `f64` and rounded once.
    ///
    /// ```
    /// use microscale::MxBlock;
    /// use microscale::element::{E2M1, Int8};
    ///
    /// let weights = MxBlock::<E2M1>::quantize(&[1.5_f32; 32]);
    /// assert_eq!(weights.dot(&MxBlock::<Int8>::quantize(&[0.25_f32; 32])), 12.0);
    /// ```
    pub fn dot<F: MxElement>(&self, other: &MxBlock<F, N>) -> f32 {
        self.wide_dot(other) as f32
    }

    /// The standard's *DotGeneral* (section 6.2): the sum of the blocks' [dots](Self::dot),
    /// computed in `f64` and rounded once.
    ///
    /// # Errors
    ///
    /// If the numbers of blocks differ.
    pub fn dot_general<F: MxElement>(left: &[Self], right: &[MxBlock<F, N>]) -> Result<f32> {
        let m = left.len();
        let n = right.len();
        ensure!(m == n, Shape, "cannot multiply {m} blocks by {n} blocks");
        Ok(left.iter().zip(right).map(|(a, b)| a.wide_dot(b)).sum::<f64>() as f32)
    }

    fn wide_dot<F: MxElement>(&self, other: &MxBlock<F, N>) -> f64 {
        let products = (0..N).map(|index| self.get(index).to_f64() * other.get(index).to_f64());
        self.scale.to_f64() * other.scale.to_f64() * products.sum::<f64>()
    }

    /// The shared scale.
    pub fn scale(&self) -> E8M0 {
        self.scale
    }

    /// Replaces the scale, and so changes every value.
    pub fn set_scale(&mut self, scale: E8M0) {
        self.scale = scale;
    }

    /// The element at `index`, without the scale.
    ///
    /// # Panics
    ///
    /// If `index` is not below `N`.
    pub fn get(&self, index: usize) -> E {
        let field = Self::field(index);
        bytemuck::cast(self.element_bytes().view_bits::<Lsb0>()[field].load_le::<u8>())
    }

    /// Replaces the element at `index`.
    ///
    /// # Panics
    ///
    /// If `index` is not below `N`.
    pub fn set(&mut self, index: usize, element: E) {
        let bytes = &mut bytemuck::bytes_of_mut(self)[1..];
        bytes.view_bits_mut::<Lsb0>()[Self::field(index)].store_le(element.to_bits());
    }

    /// The packed elements: one bit stream, least significant bit first.
    pub fn element_bytes(&self) -> &[u8] {
        &bytemuck::bytes_of(self)[1..]
    }

    fn field(index: usize) -> core::ops::Range<usize> {
        assert!(index < N, "index {index} is outside a block of {N}");
        index * Self::BITS..(index + 1) * Self::BITS
    }
}

/// A block of zeros.
impl<E: MxElement, const N: usize> Default for MxBlock<E, N>
where
    Len<N>: BlockLen,
{
    fn default() -> Self {
        Self::zeroed()
    }
}

impl<E: MxElement, const N: usize> PartialEq for MxBlock<E, N>
where
    Len<N>: BlockLen,
{
    fn eq(&self, other: &Self) -> bool {
        bytemuck::bytes_of(self) == bytemuck::bytes_of(other)
    }
}

impl<E: MxElement, const N: usize> Eq for MxBlock<E, N> where Len<N>: BlockLen {}

impl<E: MxElement, const N: usize> fmt::Debug for MxBlock<E, N>
where
    Len<N>: BlockLen,
{
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let elements: [E; N] = array::from_fn(|index| self.get(index));
        f.debug_struct("MxBlock").field("scale", &self.scale).field("elements", &elements).finish()
    }
}

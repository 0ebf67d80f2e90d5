//! `save`, the public function that writes in-memory tensors, quantized or dense, to safetensors in
//! the native layout.

use ndarray::{ArrayBase, ArrayRef, ArrayViewD, Data, Dimension};

use super::manifest::Manifest;
use super::output::{Origin, Output};
use super::slots::Slots;
use super::target::Target;
use super::transaction::Transaction;
use super::writer::Writer;
use crate::checkpoint::decode::scalars::scalar_of;
use crate::checkpoint::layout::{Content, Item, Layout, Model};
use crate::container::{Scalar, TensorEntry};
use crate::element::Float;
use crate::error::{Locate, Result, ensure, error};
use crate::family::Role;
use crate::progress::Monitor;
use crate::tensor::{MxTensor, checked_len};

/// A borrowed tensor to [`save`]: an [`MxTensor`], an array of any [`Float`], or
/// [bytes](Self::from_bytes) of another type.
#[derive(Debug)]
pub struct TensorRef<'a>(Box<dyn Savable + 'a>);

trait Savable: std::fmt::Debug + Send + Sync {
    fn describe(&self) -> (&[usize], Content);
    fn write(&self, writer: &Writer<'_>, slots: &Slots) -> Result<()>;
}

impl Savable for &MxTensor {
    fn describe(&self) -> (&[usize], Content) {
        (
            self.shape(),
            Content::with_global_scales(self.format(), self.block_axis().index(), self.factors()),
        )
    }

    fn write(&self, writer: &Writer<'_>, slots: &Slots) -> Result<()> {
        writer.write_tensor(slots, self)
    }
}

impl<T: Float> Savable for ArrayViewD<'_, T> {
    fn describe(&self) -> (&[usize], Content) {
        (self.shape(), Content::Dense(scalar_of::<T>().into()))
    }

    fn write(&self, writer: &Writer<'_>, slots: &Slots) -> Result<()> {
        let values = self.as_standard_layout();
        writer.write_bytes(
            slots,
            0,
            bytemuck::cast_slice(values.as_slice().expect("in standard layout")),
        )
    }
}

#[derive(Debug)]
struct Bytes<'a> {
    part: TensorEntry,
    bytes: &'a [u8],
}

impl Savable for Bytes<'_> {
    fn describe(&self) -> (&[usize], Content) {
        (&self.part.shape, Content::Dense(self.part.dtype))
    }

    fn write(&self, writer: &Writer<'_>, slots: &Slots) -> Result<()> {
        writer.write_bytes(slots, 0, self.bytes)
    }
}

impl<'a> TensorRef<'a> {
    /// A tensor from little-endian, row-major bytes and a safetensors dtype name such as `I64`.
    ///
    /// ```
    /// use microscale::{Checkpoint, TensorRef};
    ///
    /// # let folder = tempfile::tempdir().unwrap();
    /// # let path = folder.path().join("steps.safetensors");
    /// let bytes = i64::MAX.to_le_bytes();
    /// microscale::save(&path, [("steps", TensorRef::from_bytes("I64", &[], &bytes)?)])?;
    ///
    /// let checkpoint = Checkpoint::open(&path)?;
    /// assert_eq!(checkpoint.info("steps")?.stored_type().unwrap(), "I64");
    /// assert_eq!(checkpoint.bytes("steps")?, bytes);
    /// assert!(TensorRef::from_bytes("I64", &[2], &bytes).is_err());
    /// # Ok::<(), microscale::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// If safetensors has no such type, or the bytes do not fill the shape.
    pub fn from_bytes(stored_type: &str, shape: &[usize], bytes: &'a [u8]) -> Result<Self> {
        let scalar = serde_json::from_value::<Scalar>(stored_type.into());
        let scalar = scalar.map_err(|cause| error!(InvalidArgument, "{cause}"))?;
        let bits = checked_len(shape).and_then(|len| len.checked_mul(scalar.bitsize()));
        ensure!(
            bits == Some(8 * bytes.len()),
            Shape,
            "{} bytes are not {scalar} values of shape {shape:?}",
            bytes.len()
        );
        Ok(Self(Box::new(Bytes { part: TensorEntry::new("", scalar, shape), bytes })))
    }
}

impl<'a> From<&'a MxTensor> for TensorRef<'a> {
    fn from(tensor: &'a MxTensor) -> Self {
        Self(Box::new(tensor))
    }
}

impl<'a, T: Float, D: Dimension> From<&'a ArrayRef<T, D>> for TensorRef<'a> {
    fn from(array: &'a ArrayRef<T, D>) -> Self {
        Self(Box::new(array.view().into_dyn()))
    }
}

impl<'a, T: Float, S: Data<Elem = T>, D: Dimension> From<&'a ArrayBase<S, D>> for TensorRef<'a> {
    fn from(array: &'a ArrayBase<S, D>) -> Self {
        Self::from(&**array)
    }
}

/// Saves named tensors in the [native](Layout::NATIVE) layout.
///
/// For a mix of quantized and dense tensors, wrap each in a [`TensorRef`].
///
/// ```
/// use microscale::ndarray::Array;
/// use microscale::{Checkpoint, Format, Quantizer, TensorRef};
///
/// # let folder = tempfile::tempdir().unwrap();
/// # let path = folder.path().join("layer.safetensors");
/// let weight = Quantizer::new(Format::MXFP4).quantize(&Array::from_elem((2, 40), 0.75_f32))?;
/// let bias = Array::from_elem(2, 0.1_f32);
/// microscale::save(&path, [("weight", TensorRef::from(&weight)), ("bias", TensorRef::from(&bias))])?;
///
/// let checkpoint = Checkpoint::open(&path)?;
/// assert_eq!(checkpoint.tensor("weight")?, weight);
/// assert_eq!(checkpoint.array("bias")?, bias.into_dyn());
/// # Ok::<(), microscale::Error>(())
/// ```
///
/// # Errors
///
/// If the target exists or asks for another layout, if names repeat, if a tensor has NaN scales
/// or a global scale that is not finite, or if writing fails. Nothing is left behind.
pub fn save<'a>(
    target: impl Into<Target>,
    tensors: impl IntoIterator<Item = (impl Into<String>, impl Into<TensorRef<'a>>)>,
) -> Result<()> {
    let target = target.into();
    let tensors = tensors.into_iter().map(|(name, tensor)| (name.into(), tensor.into())).collect();
    save_all(&target, tensors).in_file(target.path())
}

fn save_all(target: &Target, mut tensors: Vec<(String, TensorRef<'_>)>) -> Result<()> {
    let layout = target.layout.unwrap_or(Layout::NATIVE);
    ensure!(
        layout == Layout::NATIVE,
        Unsupported,
        "individual tensors can only be saved in layout native; {layout} needs a whole model"
    );
    tensors.sort_by(|a, b| a.0.cmp(&b.0));
    for [(name, _), (next, _)] in tensors.array_windows() {
        ensure!(name != next, InvalidArgument, "two tensors are named `{name}`");
    }
    let item = |(name, tensor): &(String, TensorRef<'_>)| {
        let (shape, content) = tensor.0.describe();
        Item {
            name: name.as_str().into(),
            shape: shape.into(),
            role: Role::Parameter,
            content,
            has_bias: false,
            extra_file: None,
        }
    };
    let items: Vec<_> = tensors.iter().map(item).collect();
    layout.check_model(target, &Model::default(), &[])?;
    let manifest = Manifest::new(layout, Model::default(), items, None)?;
    let output = Output::new(target, manifest, &Origin::default())?;
    output.check_destination()?;
    let transaction = Transaction::new(&output)?;
    for ((name, tensor), slots) in tensors.iter().zip(&output.slots) {
        tensor.0.write(&transaction.writer, slots).in_tensor(name)?;
    }
    transaction.complete(&Monitor::silent())?;
    transaction.commit()
}

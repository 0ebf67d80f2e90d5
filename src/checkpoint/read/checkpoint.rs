//! [`Checkpoint`], the public reader: opens a safetensors folder or file, or a GGUF, in any layout,
//! and reads its tensors quantized or dequantized. Every conversion starts from one.

use std::collections::BTreeMap;
use std::fs::File;
use std::ops::Range;
use std::path::{Path, PathBuf};

use memmap2::Mmap;
use ndarray::{ArrayD, Axis, CowArray, IxDyn};

use super::adapters::Adapter;
use super::pipeline::Component;
use crate::checkpoint::decode::tensor_info::{TensorInfo, position};
use crate::checkpoint::discover::folder::Files;
use crate::checkpoint::discover::json::to_text;
use crate::checkpoint::discover::paths::{file_name, has_extension};
use crate::checkpoint::discover::pipeline::component_folders;
use crate::checkpoint::discover::stamps::FileStamps;
use crate::checkpoint::layout::{ActivationScales, Layout};
use crate::container::{InputFile, Mapper, Metadata, gguf, zeroed};
use crate::element::Float;
use crate::error::{Locate, Result, ensure, error};
use crate::family::Config;
use crate::suggestions::no_such_tensor;
use crate::tensor::{MxTensor, stored_order, times};

/// A model or a file of tensors, in any [`Layout`].
///
/// Opening reads and checks the headers only; each call then reads what it is asked for. Errors
/// name the file and the tensor. NaN scales are always an error, never silently NaN values.
///
/// ```
/// use microscale::{Checkpoint, Format};
///
/// let checkpoint = Checkpoint::open("fixtures/layouts/gpt-oss/model")?;
/// assert_eq!(checkpoint.layout().to_string(), "gpt-oss");
///
/// let expert = checkpoint.tensor_at("model.layers.0.mlp.experts.down_proj", 1)?;
/// assert_eq!((expert.format(), expert.shape()), (Format::MXFP4, &[32, 64][..]));
///
/// let norm = checkpoint.array("model.norm.weight")?;
/// assert_eq!(norm.shape(), [64]);
/// # Ok::<(), microscale::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Checkpoint {
    pub(super) path: PathBuf,
    pub(super) layout: Layout,
    /// Sorted by name.
    pub(super) tensors: Vec<TensorInfo>,
    /// The components of a diffusers pipeline, in order.
    pub(super) components: Vec<Component>,
    /// LoRA adapters, in the order in which they were merged.
    pub(super) adapters: Vec<Adapter>,
    pub(super) config: Option<Config>,
    /// The header metadata, without the layout's own keys.
    pub(super) metadata: Metadata,
    /// Whether the layout or the metadata says that MLX wrote the checkpoint.
    pub(super) is_from_mlx: bool,
    pub(super) files: Files,
    pub(super) stamps: FileStamps,
    pub(super) activations: ActivationScales,
    /// The keys of the quantization config that are not known to be harmless.
    pub(super) unknown_settings: Vec<String>,
}

impl Checkpoint {
    /// Opens a folder, which may be sharded, or a `.safetensors` or `.gguf` file. With the feature
    /// `pickle`, PyTorch's `.bin` and `.pt` state dicts are read too, and nothing in them is run.
    ///
    /// A diffusers pipeline's tensor names start with the component, as in `vae.conv_in.bias`.
    ///
    /// # Errors
    ///
    /// If a file is missing, truncated or malformed, or the layout is ambiguous.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        Self::open_with(path.as_ref(), None).in_file(path.as_ref())
    }

    /// Like [`open`](Self::open), but maps the files, so that tensors whose layout stores plain
    /// planes borrow them without a copy.
    ///
    /// # Safety
    ///
    /// No process may change or shorten the files while the checkpoint, or a tensor read from
    /// it, is alive.
    ///
    /// # Errors
    ///
    /// As [`open`](Self::open).
    #[expect(unsafe_code, reason = "only the caller can vouch for the files")]
    pub unsafe fn open_mapped(path: impl AsRef<Path>) -> Result<Self> {
        // SAFETY: the caller promises that the files stay as they are while a map is alive.
        let map = |file: &File| unsafe { Mmap::map(file) };
        Self::open_with(path.as_ref(), Some(&map)).in_file(path.as_ref())
    }

    fn open_with(path: &Path, mapper: Mapper<'_>) -> Result<Self> {
        match &component_folders(path)?[..] {
            [] => Self::open_model(path, mapper),
            folders => Self::open_pipeline(path, folders, mapper),
        }
    }

    pub(super) fn empty(path: &Path) -> Self {
        Self {
            path: path.to_owned(),
            layout: Layout::DENSE,
            tensors: Vec::new(),
            components: Vec::new(),
            adapters: Vec::new(),
            config: None,
            metadata: Metadata::new(),
            is_from_mlx: false,
            files: Files::default(),
            stamps: FileStamps::default(),
            activations: ActivationScales::default(),
            unknown_settings: Vec::new(),
        }
    }

    /// The path that the checkpoint was opened from.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The layout that was detected.
    pub fn layout(&self) -> Layout {
        self.layout
    }

    /// The folder's `config.json`, if it has one. As in the file, a number may be Python's `NaN`
    /// or `Infinity`.
    pub fn config_json(&self) -> Option<String> {
        self.config.as_ref().map(|config| to_text(config.as_json()))
    }

    /// The metadata of the safetensors headers, without `format` and the layout's own keys.
    pub fn metadata(&self) -> &BTreeMap<String, String> {
        &self.metadata
    }

    /// Every tensor, sorted by name. Activation scales are not included.
    pub fn tensors(&self) -> &[TensorInfo] {
        &self.tensors
    }

    /// The description of one tensor.
    ///
    /// # Errors
    ///
    /// If there is no such tensor. The message suggests similar names.
    pub fn info(&self, name: &str) -> Result<&TensorInfo> {
        Ok(&self.tensors[self.index_of(name)?])
    }

    pub(crate) fn index_of(&self, name: &str) -> Result<usize> {
        let missing = || no_such_tensor(name, self.tensors.iter().map(TensorInfo::name));
        position(&self.tensors, name).ok_or_else(missing).in_file(&self.path)
    }

    /// Reads an MX or NVFP4 tensor as it is stored.
    ///
    /// # Errors
    ///
    /// If the tensor is missing, has no [`Format`](crate::Format), has NaN scales, or cannot be
    /// read.
    pub fn tensor(&self, name: &str) -> Result<MxTensor> {
        self.read_blocks(name, None)
    }

    /// Reads only a range of the outermost stored axis, such as some rows or some experts.
    ///
    /// # Errors
    ///
    /// As [`tensor`](Self::tensor), or if there is no such range.
    pub fn tensor_slice(&self, name: &str, range: Range<usize>) -> Result<MxTensor> {
        self.read_blocks(name, Some(range))
    }

    /// Reads only one index of the outermost stored axis, such as one expert.
    ///
    /// # Errors
    ///
    /// As [`tensor`](Self::tensor), or if there is no such index.
    pub fn tensor_at(&self, name: &str, index: usize) -> Result<MxTensor> {
        Ok(self.tensor_slice(name, index..index.saturating_add(1))?.without_outer_axis())
    }

    /// Reads any tensor, decoded to `f32`.
    ///
    /// # Errors
    ///
    /// As [`array_as`](Self::array_as).
    pub fn array(&self, name: &str) -> Result<ArrayD<f32>> {
        self.array_as(name)
    }

    /// Reads any tensor, decoded to `T`.
    ///
    /// # Errors
    ///
    /// If the tensor is missing or cannot be read, if its quantization scheme is not supported, if
    /// a value is beyond the range of `T`, or if a quantized value is NaN.
    pub fn array_as<T: Float>(&self, name: &str) -> Result<ArrayD<T>> {
        let info = self.info(name)?;
        info.read_array(0..info.geometry().rows(), &info.shape)
    }

    /// Like [`array_as`](Self::array_as), but without a copy if the checkpoint is
    /// [mapped](Self::open_mapped), and stores the tensor as aligned values of `T`.
    ///
    /// # Errors
    ///
    /// As [`array_as`](Self::array_as).
    pub fn view_as<T: Float>(&self, name: &str) -> Result<CowArray<'_, T, IxDyn>> {
        let view = self.info(name)?.mapped_view();
        view.map_or_else(|| self.array_as(name).map(CowArray::from), |view| Ok(view.into()))
    }

    /// Decodes only a range of the outermost stored axis, such as some rows of an embedding.
    ///
    /// # Errors
    ///
    /// As [`array_as`](Self::array_as), or if there is no such range.
    pub fn array_slice<T: Float>(&self, name: &str, range: Range<usize>) -> Result<ArrayD<T>> {
        let info = self.info(name)?;
        let (rows, shape) = info.locate_error(select(info, Some(range)))?;
        info.read_array(rows, &shape)
    }

    /// Reads the little-endian bytes of a tensor that has a [stored type](TensorInfo::stored_type).
    ///
    /// # Errors
    ///
    /// If the tensor is missing, is quantized, or cannot be read.
    pub fn bytes(&self, name: &str) -> Result<Vec<u8>> {
        let info = self.info(name)?;
        let read = || {
            let is_quantized = || {
                error!(Unsupported, "is {}, not plain values; read it as an array", info.encoding())
            };
            let stored = info.plain().ok_or_else(is_quantized)?;
            let mut bytes = zeroed(stored.part.bytes() as usize)?;
            stored.read_into(0, &mut bytes).map(|()| bytes)
        };
        info.locate_error(read())
    }

    /// Refuses a quantization config with unknown keys, which may change what the weights mean.
    pub(crate) fn check_settings_are_known(&self) -> Result<()> {
        let keys = self.unknown_settings.join(", ");
        if keys.is_empty() {
            return Ok(());
        }
        Err(error!(
            Unsupported,
            "its quantization config has unknown settings, which may change what the weights \
             mean: {keys}; if they do not, remove them from the config"
        ))
        .in_file(&self.path)
    }

    pub(crate) fn config(&self) -> Option<&Config> {
        self.config.as_ref()
    }

    pub(crate) fn files(&self) -> &Files {
        &self.files
    }

    pub(crate) fn activations(&self) -> &ActivationScales {
        &self.activations
    }

    /// The state of the files when the checkpoint was opened, for detecting changes.
    pub(crate) fn stamps(&self) -> &FileStamps {
        &self.stamps
    }

    pub(crate) fn is_quantized(&self) -> bool {
        self.tensors.iter().any(TensorInfo::is_quantized)
    }

    pub(crate) fn find(&self, name: &str) -> Option<&TensorInfo> {
        position(&self.tensors, name).map(|index| &self.tensors[index])
    }

    /// The GGUF metadata, which the first part of a split GGUF holds.
    pub(crate) fn gguf_keys(&self) -> Result<Option<Vec<(String, gguf::Value)>>> {
        let first = self.files.main.iter().filter(|file| has_extension(file, "gguf")).min();
        first.map(|path| gguf::read_keys(&*InputFile::open(path)?)).transpose()
    }

    /// The name of a tensor's file, if the safetensors index does not list that file.
    pub(crate) fn extra_file_of(&self, tensor: &TensorInfo) -> Option<Box<str>> {
        self.files
            .extra
            .iter()
            .find(|path| *path == tensor.path())
            .map(|path| file_name(path).into())
    }

    /// The checkpoint's path, if it is a folder.
    pub(crate) fn folder(&self) -> Option<&Path> {
        Some(self.path()).filter(|path| path.is_dir())
    }

    fn read_blocks(&self, name: &str, range: Option<Range<usize>>) -> Result<MxTensor> {
        let info = self.info(name)?;
        info.check_decodable()?;
        let read = || {
            let blocks = info.blocks().ok_or_else(|| {
                error!(
                    Unsupported,
                    "is {}, which has no MX blocks; read it as an array",
                    info.encoding()
                )
            })?;
            let geometry = info.geometry();
            let (rows, shape) = select(info, range)?;
            let stored_shape: Vec<_> =
                stored_order(shape.len(), blocks.axis).iter().map(|&a| shape[a]).collect();
            blocks
                .read_as(geometry, &geometry.region_of(rows), &stored_shape)?
                .move_block_axis(Axis(blocks.axis))
        };
        info.locate_error(read())
    }
}

/// The rows and the shape of a range of the outermost stored axis, or of the whole tensor.
fn select(info: &TensorInfo, range: Option<Range<usize>>) -> Result<(Range<usize>, Vec<usize>)> {
    let rows = info.geometry().rows();
    let mut shape = info.shape.to_vec();
    let Some(range) = range else { return Ok((0..rows, shape)) };
    let axis = usize::from(info.row_axis() == 0);
    let inside = range.start <= range.end && shape.get(axis).is_some_and(|&len| range.end <= len);
    ensure!(inside, Shape, "{range:?} is outside the outermost stored axis of shape {shape:?}");
    let rows_each = rows.checked_div(shape[axis]).unwrap_or(0);
    shape[axis] = range.len();
    Ok((times(range, rows_each), shape))
}

//! Layouts: each vendor's checkpoint convention (compressed-tensors, ModelOpt, GGUF, MLX, ...).
//! Opening a checkpoint detects its layout, which groups stored codes and scales into logical
//! tensors; no layout decodes anything. To add one, implement [`Description`] in a new file and
//! list it in [`Layout::ALL`].

mod activations;

mod comfyui;
mod compressed_tensors;
mod config_keys;
mod deepseek;
mod dense;
mod description;
mod foreign;
mod fp8;
pub(crate) mod gguf;
mod gpt_oss;
pub(crate) mod inputs;
mod item;
mod mlx;
mod model;
mod modelopt;
pub(crate) mod modules;
mod native;
mod pool;
pub(crate) mod provenance;
mod quark;
mod schema;
mod server;
mod torchao;
mod typed;
mod writable;

use std::collections::BTreeMap;
use std::fmt;
use std::hash::{Hash, Hasher};
use std::str::FromStr;
use std::sync::Arc;

pub(crate) use activations::{ActivationScales, CarriedScales, cache_scale_of};

use super::decode::tensor_info::TensorInfo;
use crate::container::StoredTensor;
use crate::encoding::Encoding;
use crate::error::{Error, Result, error};
use crate::family::Config;
use crate::tensor::Format;
use crate::text::serde_as_text;
use config_keys::ConfigAudit;
use description::Description;
pub(crate) use description::LayoutHints;
pub(crate) use inputs::InputSummary;
pub(crate) use item::{Content, Item, Placement};
pub(crate) use model::{Model, NamedModel, Naming, TextFile};
use pool::Pool;

pub(crate) use schema::ScaleOrder;
pub use writable::{Activations, KvCache};
pub(crate) use writable::{Container, Derived, OutputMetadata, Writable};

/// A convention for storing quantized tensors: their names, dtypes and quantization config.
///
/// Every layout can be read; the ones with a constant here can also be written.
///
/// ```
/// use microscale::{Format, Layout};
///
/// assert_eq!("mlx".parse::<Layout>()?, Layout::MLX);
/// assert!(Layout::GGUF.can_write(Format::MXFP4) && !Layout::GGUF.can_write(Format::MXFP8_E4M3));
/// # Ok::<(), microscale::Error>(())
/// ```
#[derive(Clone, Copy)]
pub struct Layout(&'static dyn Description);

impl Layout {
    /// The layout that transformers and vLLM load.
    pub const COMPRESSED_TENSORS: Self = Self(&compressed_tensors::CompressedTensors);
    /// NVIDIA ModelOpt's layout, for TensorRT-LLM, SGLang and vLLM.
    pub const MODELOPT: Self = Self(&modelopt::ModelOpt);
    /// AMD Quark's layout, for vLLM and SGLang.
    pub const QUARK: Self = Self(&quark::Quark);
    /// The layout that mlx-lm loads.
    pub const MLX: Self = Self(&mlx::Mlx);
    /// The MXFP4 experts of gpt-oss, under their Hugging Face names.
    pub const GPT_OSS: Self = Self(&gpt_oss::GptOss);
    /// The layout that llama.cpp loads.
    pub const GGUF: Self = Self(&gguf::Gguf);
    /// The layout that diffusers loads.
    pub const TORCHAO: Self = Self(&torchao::Torchao);
    /// The layout that ComfyUI loads: one file, with NVFP4 or MXFP8.
    pub const COMFYUI: Self = Self(&comfyui::ComfyUi);
    /// This crate's own layout, which holds every format, axis and shape.
    pub const NATIVE: Self = Self(&native::Native);
    /// The layout of a checkpoint in which nothing is quantized.
    pub const DENSE: Self = Self(&dense::Dense);

    /// Every layout.
    // Detection takes the first layout that claims a checkpoint, and `Other` claims any
    // quantization config, so a new layout goes before it.
    pub const ALL: &'static [Self] = &[
        Self::GGUF,
        Self::NATIVE,
        Self::TORCHAO,
        Self::COMFYUI,
        Self::MODELOPT,
        Self::QUARK,
        Self(&deepseek::DeepSeek),
        Self(&deepseek::MiniMax),
        Self::MLX,
        Self::COMPRESSED_TENSORS,
        Self(&gpt_oss::GptOssOriginal),
        Self::GPT_OSS,
        Self(&foreign::Other),
        Self(&typed::Typed),
        Self::DENSE,
    ];

    /// Whether tensors of this format can be written in this layout.
    pub fn can_write(self, format: impl Into<Encoding>) -> bool {
        self.0.writable().is_some_and(|writable| writable.holds_encoding(format.into()))
    }

    pub(crate) fn writable(self) -> Result<&'static dyn Writable> {
        self.0.writable().ok_or_else(|| {
            let is_written = |layout: &&Self| Format::ALL.iter().any(|&any| layout.can_write(any));
            let written: Vec<_> = Self::ALL.iter().filter(is_written).collect();
            error!(
                Unsupported,
                "layout {self} can be read but not written; choose one of {written:?}"
            )
        })
    }

    /// Refuses a format that cannot be written, and names what would work.
    pub(crate) fn check_format(self, format: Encoding) -> Result<()> {
        if self.writable()?.holds_encoding(format) {
            return Ok(());
        }
        let formats: Vec<_> = Encoding::all().filter(|&format| self.can_write(format)).collect();
        let layouts: Vec<_> = Self::ALL.iter().filter(|other| other.can_write(format)).collect();
        Err(error!(
            Unsupported,
            "layout {self} cannot hold {format}; it holds {formats:?}, \
             and {format} fits {layouts:?}"
        ))
    }

    /// The default output layout: the one made for this model, or else compressed-tensors, which
    /// most engines load.
    pub(crate) fn usual_for(config: &Config) -> Self {
        let is_usual =
            |layout: &Self| layout.writable().is_ok_and(|writable| writable.is_usual_for(config));
        Self::ALL.iter().copied().find(is_usual).unwrap_or(Self::COMPRESSED_TENSORS)
    }

    /// Whether the config matches how a tensor is stored, in details that reading does not need.
    pub(crate) fn agrees_with(self, hints: &LayoutHints<'_>, tensor: &TensorInfo) -> bool {
        self.0.agrees_with(hints, tensor)
    }

    pub(super) fn is_for_mlx(self) -> bool {
        self.0.writable().and_then(Writable::naming) == Some(Naming::Mlx)
    }

    pub(super) fn owns_metadata(self, key: &str, text: &str) -> bool {
        key == "format" || self.0.owns_metadata(key, text)
    }
}

/// A checkpoint's detected layout and logical tensors.
pub(super) struct Assembled {
    pub layout: Layout,
    /// Sorted by name.
    pub tensors: Vec<TensorInfo>,
    pub activations: ActivationScales,
    /// The keys of the quantization config that are not known to be harmless.
    pub unknown_settings: Vec<String>,
}

/// Detects the layout, and groups the stored tensors into logical ones.
pub(super) fn assemble(
    hints: &LayoutHints<'_>,
    stored: BTreeMap<Arc<str>, StoredTensor>,
) -> Result<Assembled> {
    let mut pool = Pool::new(stored);
    let claims = |layout: &&Layout| layout.0.claims(hints, &pool);
    let layout = *Layout::ALL.iter().find(claims).unwrap_or(&Layout::DENSE);
    let method = hints.config.quant_method().unwrap_or(layout.0.name());

    layout.0.gather(hints, &mut pool)?;
    if pool.may_have_codes() {
        gather_leftovers(&mut pool, layout, hints, method)?;
    }
    let mut activations = layout.0.activations(hints);
    activations.iter_mut().for_each(|scales| pool.take_scales(scales));
    let mut tensors = pool.finish()?;
    let audit = ConfigAudit::of(hints);
    audit.mark_undecodable(&mut tensors, method, hints.is_declared());
    Ok(Assembled {
        layout,
        tensors,
        activations: activations.unwrap_or_default(),
        unknown_settings: audit.unknown,
    })
}

/// Groups or refuses the codes that the layout left ungrouped, so that none is read as a weight.
fn gather_leftovers(
    pool: &mut Pool,
    layout: Layout,
    hints: &LayoutHints<'_>,
    method: &str,
) -> Result<()> {
    typed::gather_typed(pool)?;
    if hints.is_declared() && layout.0.mixes_in_fp8() {
        fp8::gather_plain(pool)?;
    } else if !hints.is_declared() && hints.modelopt.is_none() {
        let schemas: Vec<_> = Layout::ALL.iter().flat_map(|any| any.0.schemas()).collect();
        pool.refuse_undeclared(&schemas)?;
    }
    foreign::group_codes_with_scales(pool, method);
    if layout == Layout(&foreign::Other) {
        foreign::mark_remaining_codes(pool, method);
    }
    pool.refuse_orphans(&layout.0.schemas())
}

impl PartialEq for Layout {
    fn eq(&self, other: &Self) -> bool {
        self.0.name() == other.0.name()
    }
}

impl Eq for Layout {}

impl Hash for Layout {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.0.name().hash(state);
    }
}

impl fmt::Display for Layout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.0.name())
    }
}

impl fmt::Debug for Layout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl FromStr for Layout {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let name = text.to_ascii_lowercase().replace('_', "-");
        Self::ALL.iter().copied().find(|layout| layout.0.name() == name).ok_or_else(|| {
            error!(InvalidArgument, "unknown layout `{text}`; expected one of {:?}", Self::ALL)
        })
    }
}

serde_as_text!(Layout);

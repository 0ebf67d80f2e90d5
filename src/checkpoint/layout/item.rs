//! A logical tensor to be written ([`Item`]), and the stored tensors (codes, scales, global scales)
//! that a layout turns it into ([`Placement`]).

use std::sync::Arc;

use super::schema::ScaleOrder;
use crate::block::TensorFactor;
use crate::checkpoint::decode::blocks::{GlobalScaleForm, Packing};
use crate::container::{Dtype, TensorEntry};
use crate::encoding::Encoding;
use crate::encoding::fp8::Fp8Format;
use crate::family::{ExpertBlock, ExpertForm, Role, View, module_of};
use crate::ggml::GgmlFormat;
use crate::tensor::{Format, Shape};

/// A logical tensor to be written.
#[derive(Clone, Debug)]
pub(crate) struct Item {
    pub name: Arc<str>,
    pub shape: Shape,
    pub role: Role,
    pub content: Content,
    pub has_bias: bool,
    /// The name of the tensor's file, if the safetensors index does not list that file.
    pub extra_file: Option<Box<str>>,
}

/// How an item is encoded: as plain values of a dtype, or as quantized blocks.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Content {
    Dense(Dtype),
    Ggml(GgmlFormat),
    Fp8(Fp8Format),
    Blocks {
        format: Format,
        axis: usize,
        global_scale_count: usize,
        global_scale_form: GlobalScaleForm,
    },
}

impl Content {
    /// What quantizing along `axis` makes.
    pub fn quantized(encoding: Encoding, axis: usize) -> Self {
        match encoding {
            Encoding::Mx(format) => Self::blocks(format, axis),
            Encoding::Ggml(format) => Self::Ggml(format),
            Encoding::Fp8(format) => Self::Fp8(format),
        }
    }

    /// Blocks with a single global scale that multiplies, as quantizing makes them.
    pub fn blocks(format: Format, axis: usize) -> Self {
        Self::Blocks {
            format,
            axis,
            global_scale_count: 1,
            global_scale_form: GlobalScaleForm::Multiply,
        }
    }

    /// Blocks whose global scales are already known.
    pub fn with_global_scales(format: Format, axis: usize, global_scales: &[TensorFactor]) -> Self {
        let global_scale_form = GlobalScaleForm::fitting(global_scales);
        Self::Blocks { format, axis, global_scale_count: global_scales.len(), global_scale_form }
    }
}

impl Item {
    /// The item for a view, with no bias and no extra file.
    pub fn of(view: &View, content: Content) -> Self {
        let name = view.name.clone();
        let shape = view.shape.clone();
        Self { name, shape, role: view.role, content, has_bias: false, extra_file: None }
    }

    pub fn format(&self) -> Option<Format> {
        if let Content::Blocks { format, .. } = self.content { Some(format) } else { None }
    }

    pub fn encoding(&self) -> Option<Encoding> {
        match self.content {
            Content::Dense(_) => None,
            Content::Ggml(format) => Some(format.into()),
            Content::Fp8(format) => Some(format.into()),
            Content::Blocks { format, .. } => Some(format.into()),
        }
    }

    pub fn is_quantized(&self) -> bool {
        self.encoding().is_some()
    }

    /// The placement of the item as a single stored tensor.
    pub fn stored_as(&self, dtype: Dtype) -> Placement {
        TensorEntry::new(self.name.clone(), dtype, &*self.shape).into()
    }

    /// The MoE expert blocks among `items`.
    pub fn expert_blocks(items: &[Self], published: ExpertForm) -> Vec<ExpertBlock> {
        ExpertBlock::all(items.iter().map(|item| (&*item.name, &*item.shape)), published)
    }

    /// The module name, if the item is a module's `weight`.
    pub fn module(&self) -> Option<&str> {
        module_of(&self.name)
    }
}

/// The stored tensors that an item becomes.
pub(crate) struct Placement {
    pub elements: TensorEntry,
    pub packing: Packing,
    pub scales: Option<TensorEntry>,
    pub scale_order: ScaleOrder,
    pub global_scales: Option<(TensorEntry, GlobalScaleForm)>,
    /// A metadata key and value, for the header of the file that holds the item.
    pub metadata: Option<(String, String)>,
}

impl Placement {
    pub fn parts(&self) -> impl Iterator<Item = &TensorEntry> {
        let global_scales = self.global_scales.iter().map(|(part, _)| part);
        [&self.elements].into_iter().chain(&self.scales).chain(global_scales)
    }

    pub fn bytes(&self) -> u64 {
        self.parts().map(TensorEntry::bytes).sum()
    }
}

impl From<TensorEntry> for Placement {
    fn from(elements: TensorEntry) -> Self {
        Self {
            elements,
            packing: Packing::Blocks,
            scales: None,
            scale_order: ScaleOrder::Rows,
            global_scales: None,
            metadata: None,
        }
    }
}

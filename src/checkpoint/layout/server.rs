//! What the layouts of GPU servers share: compressed-tensors, ModelOpt and Quark. They quantize the
//! same modules in the same arrangement, and differ in the names of scales and in their configs.

use std::collections::BTreeMap;

use super::fp8;
use super::item::{Item, Placement};
use super::model::Model;
use super::schema::StorageSchema;
use super::writable::{IsQuantized, OutputMetadata, Writable};
use crate::checkpoint::decode::blocks::GlobalScaleForm;
use crate::container::{Scalar, TensorEntry};
use crate::encoding::Encoding;
use crate::encoding::fp8::Fp8Format;
use crate::error::{Result, ensure};
use crate::family::diffusion::is_of_diffusers;
use crate::family::modules::{is_built_dense, places_of_head};
use crate::family::{
    Config, ExpertBlock, ExpertForm, Family, Reason, Role, SplitExperts, View, experts_of, reform,
};
use crate::tensor::Format;

/// One vendor's conventions, which make it [`Writable`].
pub(super) trait ServerLayout {
    /// The suffix, in place of `weight`, and the form of the global scale of NVFP4 inputs.
    const INPUT_GLOBAL_SCALE: (&str, GlobalScaleForm);

    /// The names of the scales of keys and of values, within their attention module.
    const CACHE_SCALES: [&str; 2];
    /// The shape of a tensor that holds one scale.
    const SCALAR: &[usize];
    /// A format that servers run as it is declared, when its inputs stay dense.
    const USUAL_FORMAT: Format;

    fn schema_for(format: Format) -> Option<StorageSchema>;

    /// The suffix, after `weight`, and the shape of the scales of so many rows and columns of FP8 tiles.
    fn fp8_scales(format: Fp8Format, role: Role, tiles: [usize; 2]) -> (&'static str, Vec<usize>);

    fn describe(model: &Model, items: &[Item], labels: &mut OutputMetadata) -> Result<()>;
}

impl<L: ServerLayout> Writable for L {
    fn schema(&self, format: Format) -> Option<StorageSchema> {
        L::schema_for(format)
    }

    fn holds_encoding(&self, encoding: Encoding) -> bool {
        encoding.fp8().is_some() || encoding.format().is_some_and(|format| self.holds(format))
    }

    fn place_fp8(&self, item: &Item, format: Fp8Format) -> Result<Placement> {
        ensure!(
            item.shape.len() == 2,
            Unsupported,
            "is a stack of experts that cannot be split, and {format} holds only matrices; keep it, or set another format"
        );
        let (height, width) = format.tile();
        let tiles = [item.shape[0].div_ceil(height), item.shape[1].div_ceil(width)];
        let (suffix, shape) = L::fp8_scales(format, item.role, tiles);
        let scales = TensorEntry::new(format!("{}{suffix}", item.name), Scalar::F32, shape);
        Ok(Placement { scales: Some(scales), ..item.stored_as(Scalar::F8_E4M3.into()) })
    }

    fn usual_format(&self) -> Format {
        L::USUAL_FORMAT
    }

    fn declares_activations(&self) -> bool {
        true
    }

    fn input_global_scale(
        &self,
        _: &Model,
        _: &Item,
        _: GlobalScaleForm,
    ) -> Option<(&'static str, GlobalScaleForm)> {
        Some(L::INPUT_GLOBAL_SCALE)
    }

    fn cache_scales(&self) -> [&'static str; 2] {
        L::CACHE_SCALES
    }

    fn scalar_shape(&self) -> &'static [usize] {
        L::SCALAR
    }

    fn is_for_servers(&self) -> bool {
        true
    }

    fn check_model(&self, model: &Model, views: &[View]) -> Result<()> {
        ensure!(
            !is_of_diffusers(model.config()?),
            Unsupported,
            "diffusers does not load it; use layout torchao"
        );
        ensure!(
            views.iter().all(|view| view.role != Role::Conv1d),
            Unsupported,
            "its loaders quantize only Linear layers, and this model has GPT-2's Conv1D layers, \
             whose weights are [in, out]"
        );
        Ok(())
    }

    fn unsupported_reason(&self, model: &Model, view: &View, format: Format) -> Option<Reason> {
        self.reason_against(model, view, format.into())
    }

    fn reason_against(&self, model: &Model, view: &View, encoding: Encoding) -> Option<Reason> {
        let is_tied = model.config.as_ref().and_then(Config::states_tie) == Some(true);
        match view.role {
            Role::Head if is_tied => {
                Some(Reason::of_layout("the output head is tied to the embeddings"))
            }
            _ if view.role == Role::Embedding
                || view.shape.len() != 2 && !view.role.is_expert() =>
            {
                Some(Reason::of_layout("this layout quantizes only linear layers"))
            }
            _ if view.module().is_some_and(is_built_dense) => {
                Some(Reason::of_layout("engines always load this layer unquantized"))
            }
            _ => match encoding {
                Encoding::Fp8(format) => fp8::misfit(view, format),
                _ => self.check_name_and_width(view, encoding.format()?),
            },
        }
    }

    fn arrange(
        &self,
        model: &Model,
        views: Vec<View>,
        is_quantized: IsQuantized<'_>,
    ) -> Result<Vec<View>> {
        let family = Family::of_text(model.config()?);
        let split =
            if family.experts.is_one_by_one() { family.experts } else { ExpertForm::ONE_BY_ONE };
        let any_quantized = views.iter().any(|view| view.role.is_expert() && is_quantized(view));
        reform(model.config()?, views, |block, views| {
            let must_split = block.tensors().any(|tensor| is_quantized(&views[tensor]))
                || family.split_experts() == Some(SplitExperts::Linear);
            match block.form.is_one_by_one() {
                true if must_split => None,
                true => dense_form(family, block, any_quantized),
                false => must_split.then_some(split),
            }
        })
    }

    fn label(&self, model: &Model, items: &[Item], labels: &mut OutputMetadata) -> Result<()> {
        L::describe(model, items, labels)
    }
}

/// The encoding of each module that has a matrix, or `None` if it is dense. The routed experts of a
/// layer are one module, as in engines.
pub(super) fn modules(model: &Model, items: &[Item]) -> Result<BTreeMap<String, Option<Encoding>>> {
    // A tied head has no tensor.
    let heads =
        places_of_head(Family::of(model.config()?).head, items.iter().map(|item| &*item.name));
    let stored = items.iter().filter(|item| item.shape.len() > 1).filter_map(|item| {
        Some((experts_of(&item.name).or(item.module())?.to_owned(), item.encoding()))
    });
    Ok(heads.into_iter().map(|head| (head, None)).chain(stored).collect())
}

/// The fused form to give dense per-expert tensors, if fusing them is better.
fn dense_form(family: &Family, block: &ExpertBlock, any_quantized: bool) -> Option<ExpertForm> {
    if !family.experts.is_one_by_one() {
        return Some(family.experts);
    }
    // transformers would try to dequantize them like the other experts, but skips fused ones.
    let suits_all = family.vllm.is_none_or(|vllm| vllm.takes_fused_experts);
    (any_quantized && suits_all && family.is_known()).then(|| block.fused_form())
}

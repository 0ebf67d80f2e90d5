//! [`Gpu`]: the GPUs that servers run on, and the recipe that suits each.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;

use super::engines::quoted;
use super::planning::selection::along_inputs;
use super::recipe::patterns::literal;
use super::recipe::{Pattern, Recipe};
use crate::checkpoint::{Activations, Checkpoint, KvCache, Layout};
use crate::encoding::Encoding;
use crate::encoding::fp8::Fp8Format;
use crate::error::{Result, ensure};
use crate::family::modules::is_built_dense;
use crate::family::{Family, Role, View, attention_of, is_in_mlp, kind_of};
use crate::tensor::Format;

/// A GPU that vLLM and SGLang serve models on. In JSON it is the name in lower case.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
#[serde(rename_all = "lowercase")]
#[cfg_attr(feature = "cli", derive(clap::ValueEnum))]
#[non_exhaustive]
pub enum Gpu {
    /// NVIDIA's H100 and H200, which multiply FP8 but no FP4.
    #[cfg_attr(feature = "cli", value(aliases = ["h100", "h200"]))]
    Hopper,
    /// NVIDIA's B200 and B300, which multiply NVFP4 and MX formats too.
    #[cfg_attr(feature = "cli", value(aliases = ["b200", "b300"]))]
    Blackwell,
    /// AMD's MI355X and MI350X, which multiply FP8 and MX formats.
    #[cfg_attr(feature = "cli", value(aliases = ["mi355x", "mi350x"]))]
    Mi355,
}

impl Gpu {
    pub(super) const ALL: [Self; 3] = [Self::Hopper, Self::Blackwell, Self::Mi355];

    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Hopper => "Hopper",
            Self::Blackwell => "Blackwell",
            Self::Mi355 => "MI355",
        }
    }

    /// Whether it multiplies 4-bit inputs, which makes its recipe need calibration.
    pub(crate) fn has_fp4(self) -> bool {
        self != Self::Hopper
    }
}

impl Recipe {
    /// Fills in what suits a GPU, wherever the recipe leaves that open, and notes it as flags.
    pub(super) fn suit(&mut self, gpu: Gpu, source: &Checkpoint, layout: Layout) -> Result<()> {
        ensure!(
            layout.writable()?.is_for_servers(),
            InvalidArgument,
            "the recipe for a GPU is for vLLM and SGLang, and needs a folder in layout compressed-tensors, modelopt or quark, not {layout}"
        );
        let is_layer = |view: &View| {
            view.role.reason_to_keep().is_none()
                && !view.module().is_some_and(is_built_dense)
                && source.extra_file_of(source.tensor_of(view)).is_none()
        };
        let layers: Vec<_> = source.views().into_iter().filter(is_layer).collect();
        let mixers: Vec<_> = layers
            .iter()
            .filter(|view| view.role == Role::Linear && !is_in_mlp(&view.name))
            .cloned()
            .collect();

        if std::mem::take(&mut self.is_default) {
            self.format = match gpu {
                Gpu::Hopper if self.limits.is_empty() => fp8_for(source, &layers, layout),
                Gpu::Hopper | Gpu::Blackwell => Format::NVFP4.into(),
                Gpu::Mi355 => Format::MXFP4.into(),
            };
        }
        let mut flags = vec![format!("--layout {layout} --format {}", self.format)];
        // A mix finds out for itself what needs 8 bits.
        if self.limits.is_empty() && self.format.bits_per_weight() < 8.0 {
            let format = Some(fp8_for(source, &mixers, layout));
            let patterns = globs(&mixers).map(|glob| Pattern { glob, format });
            let patterns: Vec<_> = patterns.collect();
            flags.extend(
                patterns.iter().map(|pattern| format!("--set {}", quoted(&pattern.to_string()))),
            );
            self.patterns.splice(..0, patterns);
        }
        if gpu.has_fp4() {
            self.activations = Activations::Dynamic;
            flags.push("--dynamic-activations".into());
            let loader = source.config().and_then(|config| Family::of_text(config).vllm);
            if self.kv_cache.is_none()
                && loader.is_none_or(|vllm| vllm.takes_cache_scales)
                && mixers.iter().any(|view| attention_of(&view.name).is_some())
            {
                self.kv_cache = Some(KvCache::Fp8);
                flags.push("--kv-cache fp8".into());
            }
        }
        #[cfg(feature = "model")]
        if gpu.has_fp4() || self.kv_cache == Some(KvCache::Fp8) {
            let calibration =
                self.calibration.get_or_insert_with(|| crate::model::Calibration::self_sampled(0));
            flags.extend((!calibration.has_text()).then(|| "--self-calibrate".into()));
        }
        self.gpu_flags = Some(flags.join(" "));
        Ok(())
    }
}

/// Tiles where the source has them already, and for experts in ModelOpt's layout, which servers take in
/// no other FP8. Else a scale for each output, which is also all that SGLang takes in Quark's layout.
fn fp8_for(source: &Checkpoint, layers: &[View], layout: Layout) -> Encoding {
    let needs_tiles = layout == Layout::MODELOPT && layers.iter().any(|view| view.role.is_expert());
    let suits_tiles = |view: &View| {
        let geometry = along_inputs(source, view).geometry();
        (needs_tiles || source.fp8_format_of(view) == Some(Fp8Format::Block))
            && !Fp8Format::Block.cuts_tiles(&view.name, geometry.rows(), geometry.row_len)
    };
    // A source keeps the few weights dense that would not fill a tile, and so would we.
    let weights =
        |views: &mut dyn Iterator<Item = &View>| views.map(View::len).sum::<usize>() as f64;
    let share =
        weights(&mut layers.iter().filter(|view| suits_tiles(view))) / weights(&mut layers.iter());
    let has_tiles = share > 0.98 && layout != Layout::QUARK;
    if has_tiles { Fp8Format::Block } else { Fp8Format::PerChannel }.into()
}

/// A glob for each kind of module that holds some of these layers, such as
/// `model.layers.*.self_attn.{k_proj,o_proj,q_proj,v_proj}`.
fn globs(layers: &[View]) -> impl Iterator<Item = String> {
    let mut leaves = BTreeMap::<_, BTreeSet<_>>::new();
    for kind in layers.iter().map(|view| kind_of(&literal(&view.name))) {
        let (parent, leaf) = kind.split_at(kind.rfind('.').map_or(0, |dot| dot + 1));
        leaves.entry(parent.to_owned()).or_default().insert(leaf.to_owned());
    }
    leaves
        .into_iter()
        .map(|(parent, leaves)| format!("{parent}{{{}}}", Vec::from_iter(leaves).join(",")))
}

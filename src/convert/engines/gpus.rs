//! How GPU servers run a layer on each GPU, by their own choice of kernels, and how far an output
//! can be split among GPUs.

use serde::Serialize;

use super::Written;
use super::table::{MXFP4, MXFP6, MXFP8, NVFP4};
use crate::checkpoint::Layout;
use crate::checkpoint::layout::Item;
use crate::convert::Gpu;
use crate::encoding::Encoding;
use crate::encoding::fp8::{Fp8Format, TILE_LEN};
use crate::family::{is_latent, is_row_parallel};

/// How an engine runs an output on a GPU, without its [option](crate::EngineReport::load_option). Where layers
/// differ, the later variant counts. In JSON it is the name in kebab case.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum GpuSupport {
    /// It computes what the checkpoint declares, and so what evaluation measures.
    AsDeclared,
    /// It computes the same, but slowly, from weights that it decodes for each product.
    Emulated,
    /// It keeps 16-bit inputs where the checkpoint declares narrow ones.
    WideInputs,
    /// It rounds inputs that the checkpoint does not declare so, and loses more.
    RoundedInputs,
    /// It does not load the output.
    Unsupported,
}

/// What decides the kernel of a quantized layer.
#[derive(Clone, Copy)]
pub(super) struct Layer {
    pub layout: Layout,
    pub is_expert: bool,
    pub encoding: Encoding,
    pub declares_inputs: bool,
}

impl Layer {
    fn run_with(self, rounds_inputs: bool) -> GpuSupport {
        match (self.declares_inputs, rounds_inputs) {
            (true, false) => GpuSupport::WideInputs,
            (false, true) => GpuSupport::RoundedInputs,
            _ => GpuSupport::AsDeclared,
        }
    }
}

/// vLLM 0.36, on MI355 with AITER.
pub(super) fn vllm(layer: Layer, gpu: Gpu) -> GpuSupport {
    let Layer { layout, is_expert, encoding, declares_inputs } = layer;
    let asks_anyway = match encoding {
        MXFP4 if is_expert => gpu == Gpu::Mi355,
        MXFP4 | MXFP8 => layout != Layout::QUARK,
        _ => false,
    };
    let rounds_inputs = declares_inputs || asks_anyway;
    match (encoding, gpu) {
        (Encoding::Fp8(_), _) => GpuSupport::AsDeclared,
        (NVFP4, Gpu::Mi355) if !declares_inputs => GpuSupport::Unsupported,
        (MXFP6, Gpu::Mi355) if is_expert => GpuSupport::Unsupported,
        (NVFP4 | MXFP6, Gpu::Mi355) => GpuSupport::Emulated,
        (_, Gpu::Mi355) if !rounds_inputs => GpuSupport::Emulated,
        _ => layer.run_with(rounds_inputs && gpu != Gpu::Hopper),
    }
}

/// SGLang 1.0.
pub(super) fn sglang(layer: Layer, gpu: Gpu) -> GpuSupport {
    match (layer.layout == Layout::QUARK, layer.encoding, gpu) {
        (_, _, Gpu::Mi355) if layer.layout == Layout::MODELOPT => GpuSupport::Unsupported,
        (_, Encoding::Fp8(_), _) | (true, _, Gpu::Mi355) => GpuSupport::AsDeclared,
        (true, ..) | (_, _, Gpu::Mi355) => GpuSupport::Unsupported,
        (_, NVFP4, Gpu::Blackwell) => layer
            .run_with(layer.declares_inputs || layer.is_expert && layer.layout == Layout::MODELOPT),
        _ => layer.run_with(false),
    }
}

impl Written<'_> {
    /// The most GPUs, of 1, 2 or 4, that tensor parallelism may split the output among, if 8 would
    /// cut a block or a tile. Not every engine refuses that.
    pub(super) fn max_tensor_parallelism(&self) -> Option<usize> {
        let head_len = self.config().text().size("head_dim", Some(TILE_LEN)).unwrap_or(TILE_LEN);
        let cuts = |item: &Item, gpus: usize| {
            let (Some(encoding), &[outputs, inputs]) = (item.encoding(), &item.shape[..]) else {
                return false;
            };
            let is_tiled = encoding.fp8() == Some(Fp8Format::Block);
            if is_row_parallel(&item.name) {
                let len = encoding
                    .format()
                    .map_or(if is_tiled { TILE_LEN } else { 1 }, |format| format.block_len());
                return !inputs.is_multiple_of(gpus * len);
            }
            // Every GPU has a whole latent, and whole heads of keys and values.
            let is_whole = is_latent(&item.name) || item.name.ends_with("q_a_proj.weight");
            let has_heads =
                ["k_proj.weight", "v_proj.weight"].iter().any(|end| item.name.ends_with(end));
            let share = (outputs / gpus).max(if has_heads { head_len } else { 1 });
            is_tiled && !is_whole && !share.is_multiple_of(TILE_LEN)
        };
        let first_cut =
            [2, 4, 8].into_iter().find(|&gpus| self.items.iter().any(|item| cuts(item, gpus)));
        first_cut.map(|gpus| gpus / 2)
    }
}

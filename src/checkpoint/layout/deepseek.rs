//! Reading DeepSeek checkpoints (`quant_method: fp8`: block-wise FP8, optionally with MXFP4
//! experts) and MiniMax's MXFP8 variant of that layout (`quant_method: mxfp8`).

use super::compressed_tensors::CompressedTensors;
use super::description::{Description, LayoutHints};
use super::fp8;
use super::pool::Pool;
use super::schema::{PartSchema, StorageSchema};
use crate::container::Scalar;
use crate::error::{Result, ensure};
use crate::family::pair_of_sizes;
use crate::tensor::Format;

/// Tensor names of the scales. They multiply, despite the `_inv`.
const SCALES: [&str; 2] = ["weight_scale_inv", "scale"];

fn schema(format: Format, elements: Scalar, scales: &'static str) -> StorageSchema {
    StorageSchema {
        elements: PartSchema::new("weight", elements),
        scales: PartSchema::new(scales, Scalar::U8),
        ..StorageSchema::usual(format)
    }
}

pub(super) struct DeepSeek;

impl Description for DeepSeek {
    fn name(&self) -> &'static str {
        "deepseek"
    }

    fn claims(&self, hints: &LayoutHints<'_>, _: &Pool) -> bool {
        hints.config.quant_method() == Some("fp8")
    }

    fn schemas(&self) -> Vec<StorageSchema> {
        SCALES.map(|scales| schema(Format::MXFP4, Scalar::I8, scales)).into()
    }

    fn gather(&self, hints: &LayoutHints<'_>, pool: &mut Pool) -> Result<()> {
        let config = hints.config;
        let schemas = self.schemas();
        let experts = [config.get("expert_dtype"), &config.quantization()["expert_dtype"]];
        ensure!(
            experts.iter().any(|&dtype| dtype == "fp4") || !pool.has_any(&schemas),
            InvalidFile,
            "has I8 weights with block scales, but its config has no `\"expert_dtype\": \"fp4\"`"
        );
        pool.gather(&schemas, |_| Vec::new())?;
        let Some(tile) = pair_of_sizes(&config.quantization()["weight_block_size"]) else {
            fp8::gather_plain(pool)?;
            let is_tiled = pool
                .parts()
                .any(|part| part.shape.len() >= 2 && SCALES.iter().any(|s| part.name.ends_with(s)));
            ensure!(
                !is_tiled,
                InvalidFile,
                "has block-wise FP8 weights, but its config has no `weight_block_size`"
            );
            return Ok(());
        };
        if tile == (1, Format::MXFP8_E4M3.block_len()) {
            pool.gather(&MiniMax.schemas(), |_| Vec::new())?;
        }
        fp8::gather_tiles(pool, ["", "_scale_inv"], tile)?;
        fp8::gather_tiles(pool, ["weight", "scale"], tile)?;
        fp8::gather_plain(pool)?;
        // A weight whose scales are missing must not be read as unscaled FP8.
        pool.refuse_orphans(&MiniMax.schemas()[..1])
    }
}

pub(super) struct MiniMax;

impl Description for MiniMax {
    fn name(&self) -> &'static str {
        "minimax"
    }

    fn claims(&self, hints: &LayoutHints<'_>, _: &Pool) -> bool {
        hints.config.quant_method() == Some("mxfp8")
    }

    fn mixes_in_fp8(&self) -> bool {
        true
    }

    /// Includes compressed-tensors' schemas, which later MiniMax models use for their experts.
    fn schemas(&self) -> Vec<StorageSchema> {
        let mxfp8 = schema(Format::MXFP8_E4M3, Scalar::F8_E4M3, SCALES[0]);
        [mxfp8].into_iter().chain(CompressedTensors.schemas()).collect()
    }
}

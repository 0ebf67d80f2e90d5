//! Our own forward pass as a [`Runner`].

use std::sync::Arc;
use std::time::Duration;

use super::calibration::{self, Cost, LayerResult, Sensitivity};
use super::gemm::{Gemm, Precision};
use super::memory::check_memory;
use super::network::{Network, Sequences};
use super::reader::Reader;
use super::runner::{Job, Outline, Runner, Tile, Tiles, Workload};
use super::sampling::{Passage, decode};
use super::sizes::Sizes;
use super::weights::Projection;
use crate::error::Result;
use crate::progress::Monitor;

impl Runner for Network {
    fn reader(&self) -> &Reader {
        &self.weights.reader
    }

    fn outline(&self) -> Outline {
        let model = &self.weights.architecture;
        let counts = Sizes::of(model).branches.into_iter().map(|branches| branches.count as usize);
        let projections = self.projections().chain(self.weights.heads());
        Outline {
            device: None,
            layers: model.layers,
            experts: counts.filter(|&count| count > 1).sum(),
            vocabulary_len: model.vocabulary_len,
            bos_token: model.bos_token(),
            projections: Arc::new(
                projections.map(|projection| projection.weight.tensor()).collect(),
            ),
        }
    }

    fn check_head(&self) -> Result<()> {
        self.head_parts().map(drop)
    }

    fn estimate(&self, workload: &Workload) -> Result<(u64, Duration)> {
        let cost = Cost::new(Sizes::of(&self.weights.architecture), workload);
        Ok((cost.bytes() as u64, cost.time()))
    }

    fn sample(
        &self,
        passages: &mut [Passage],
        precision: Precision,
        monitor: &Monitor<'_>,
    ) -> Result<()> {
        // Decoding steps are many and short. Outside the pool, each would put this thread to sleep.
        rayon::scope(|_| decode(self, passages, Gemm { precision, monitor }))
    }

    fn predict<'a, 'm: 'a>(
        &'a self,
        tokens: &[u32],
        window_len: usize,
        monitor: &'a Monitor<'m>,
    ) -> Result<Tiles<'a>> {
        let bytes = Sizes::of(&self.weights.architecture).forward_bytes(tokens.len() as f64);
        check_memory("evaluating", bytes, "use shorter windows")?;
        let gemm = Gemm { precision: Precision::F32, monitor };
        let hidden =
            self.run(&Sequences { tokens, positions: 0..window_len, kv_caches: &[] }, gemm)?;
        let tile = move |part: Projection| {
            let logits = self.logits(&part, &hidden, gemm)?;
            Ok(Tile { first_token: 0, first_id: part.weight.rows.start, logits })
        };
        Ok(Box::new(self.head_parts()?.into_iter().map(tile)))
    }

    fn sensitivity(&self, tokens: &[u32], monitor: &Monitor<'_>) -> Result<Sensitivity> {
        Sensitivity::new(self, tokens, Gemm { precision: Precision::fastest(), monitor })
    }

    fn calibrate(
        &self,
        job: &Job<'_>,
        finish_layer: &mut dyn FnMut(LayerResult) -> Result<()>,
        monitor: &Monitor<'_>,
    ) -> Result<()> {
        calibration::fit_layers(
            self,
            job,
            finish_layer,
            Gemm { precision: Precision::fastest(), monitor },
        )
    }
}

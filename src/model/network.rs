//! The forward pass of a decoder-only transformer, from tokens to logits. Evaluation, sampling and
//! calibration all run it; weights are read from the checkpoint one sublayer at a time.

use std::ops::Range;

use super::assembly::Layer;
use super::attention::KvCache;
use super::gemm::Gemm;
use super::inputs::InputRounding;
use super::linear::{Linear, LinearOp, Norm};
use super::matrix::Matrix;
use super::reader::{Reader, Slice};
use super::streamed::linear_op_for;
use super::sublayer::{Branch, Sublayer};
use super::vectors::soft_cap;
use super::weights::{Projection, Weights};

use crate::error::{Locate, Result};
use crate::family::forward_config::ForwardConfig;
use crate::region::cut;

/// The number of vocabulary rows in one part of the output head (`lm_head`).
pub(super) const HEAD_PART_LEN: usize = 2048;

/// A checkpoint that has been checked to be a supported decoder, and can be run.
pub(super) struct Network {
    pub weights: Weights,
    pub config: ForwardConfig,
}

/// A batch of sequences of equal length.
pub(super) struct Sequences<'a> {
    /// The token ids, one sequence after another.
    pub tokens: &'a [u32],
    /// The positions that every sequence has in this pass.
    pub positions: Range<usize>,
    /// The KV caches, by layer and then by sequence. Empty for a single pass from position zero.
    pub kv_caches: &'a [Vec<KvCache>],
}

impl Network {
    /// Checks, from headers alone, that the model can be run.
    pub fn new(reader: Reader) -> Result<Self> {
        let path = reader.checkpoint.path().to_owned();
        let weights = Weights::new(reader).in_file(&path)?;
        let network = Self { config: weights.architecture.forward_config(), weights };
        for projection in network.projections() {
            network.input_rounding(&projection)?;
        }
        Ok(network)
    }

    #[cfg(test)]
    pub fn at(path: impl AsRef<std::path::Path>) -> Self {
        let checkpoint = crate::Checkpoint::open(path).unwrap();
        Self::new(Reader::new(&checkpoint, crate::Activations::Dense).unwrap()).unwrap()
    }

    pub fn layers(&self) -> impl ExactSizeIterator<Item = Layer<'_>> + DoubleEndedIterator {
        (0..self.weights.architecture.layers).map(|index| Layer { network: self, index })
    }

    /// The projections of every attention, MLP and expert, without routers or the head.
    pub fn projections(&self) -> impl Iterator<Item = Projection> {
        let branches = self.layers().flat_map(|layer| layer.branches()).flatten();
        branches.flat_map(|branch| branch.inputs.into_iter().chain([branch.output]))
    }

    /// The residual stream that enters the first layer.
    pub fn embed(&self, tokens: &[u32]) -> Result<Matrix> {
        let mut stream = self.weights.reader.gather(&self.weights.embedding().weight, tokens)?;
        stream.scale_columns(|_| self.config.embedding_scale);
        Ok(stream)
    }

    /// Returns the hidden states after the final norm. Each layer is one unit of progress.
    pub fn run(&self, batch: &Sequences<'_>, gemm: Gemm<'_, '_>) -> Result<Matrix> {
        let mut stream = self.embed(batch.tokens)?;
        for layer in self.layers() {
            let kv_caches = batch.kv_caches.get(layer.index).map_or(&[][..], Vec::as_slice);
            for sublayer in layer.sublayers(batch.positions.clone())? {
                self.run_sublayer(&sublayer, &mut stream, kv_caches, gemm)?;
            }
            gemm.monitor.advance(1)?;
        }
        self.norm(self.weights.final_norm())?.apply(&mut stream);
        Ok(stream)
    }

    pub fn run_sublayer(
        &self,
        sublayer: &Sublayer,
        stream: &mut Matrix,
        kv_caches: &[KvCache],
        gemm: Gemm<'_, '_>,
    ) -> Result<()> {
        let sum = self.sum_of_branches(sublayer, &sublayer.normalize(stream), kv_caches, gemm)?;
        sublayer.finish(stream, sum);
        Ok(())
    }

    pub fn sum_of_branches(
        &self,
        sublayer: &Sublayer,
        normed: &Matrix,
        kv_caches: &[KvCache],
        gemm: Gemm<'_, '_>,
    ) -> Result<Matrix> {
        let mut sum = Matrix::zeros(normed.rows(), normed.columns());
        for (branch, routed) in sublayer.branches.iter().zip(sublayer.route(normed, gemm)?) {
            if routed.tokens.is_empty() {
                continue;
            }
            let inputs = routed.gather(normed);
            let branch = branch.try_map(|stored| linear_op_for(inputs.columns(), self, stored))?;
            routed.add_to(&mut sum, &sublayer.run(&branch, &inputs, kv_caches, gemm)?);
        }
        Ok(sum)
    }

    /// The output head, in parts, so that memory does not grow with the vocabulary.
    pub fn head_parts(&self) -> Result<Vec<Projection>> {
        let head = self.weights.head().in_file(self.weights.reader.checkpoint.path())?;
        Ok(split_head(&head).collect())
    }

    /// The logits of one part of the output head.
    pub fn logits(&self, part: &Projection, hidden: &Matrix, gemm: Gemm<'_, '_>) -> Result<Matrix> {
        let ForwardConfig { logit_scale, logit_cap, .. } = self.config;
        let mut logits = linear_op_for(hidden.columns(), self, part)?.apply(hidden, gemm)?;
        logits.edit_columns(|_, logits| {
            logits.iter_mut().for_each(|logit| *logit *= logit_scale);
            if let Some(cap) = logit_cap {
                soft_cap(logits, cap);
            }
        });
        Ok(logits)
    }

    pub fn branch(&self, stored: &Branch<Projection>) -> Result<Branch<Linear>> {
        stored.try_map(|stored| self.linear(stored))
    }

    pub fn linear(&self, stored: &Projection) -> Result<Linear> {
        let rounding = self.input_rounding(stored)?;
        Ok(Linear { rounding, ..Linear::read(&self.weights, stored)? })
    }

    pub fn norm(&self, mut stored: Slice) -> Result<Norm> {
        let architecture = &self.weights.architecture;
        stored.view.offset += f32::from(architecture.decoder.offsets_norms);
        let weight = self.weights.reader.read(&stored)?.values;
        Ok(Norm { stored, weight, epsilon: architecture.norm_epsilon as f32 })
    }

    pub fn input_rounding(&self, stored: &Projection) -> Result<Option<InputRounding>> {
        self.weights.reader.input_rounding(&stored.weight)
    }
}

pub(super) fn split_head(head: &Projection) -> impl Iterator<Item = Projection> {
    cut(0..head.outputs(), HEAD_PART_LEN).map(|tokens| head.part(tokens))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Checkpoint;
    use crate::model::gemm::Precision;
    use crate::progress::Monitor;

    /// The fixture has the logits of every seventh position.
    const LEN: usize = 50;

    /// Runs two sequences, `step` positions at a time, and checks the second.
    fn assert_logits_are_those_of_transformers(step: usize) {
        let monitor = Monitor::silent();
        let gemm = Gemm { precision: Precision::F32, monitor: &monitor };
        let fixture = Checkpoint::open("fixtures/models/logits.safetensors").unwrap();
        for name in fixture.tensors().iter().map(|tensor| tensor.name()) {
            let network = Network::at(format!("fixtures/models/{name}"));
            let kv_caches = network.layers().filter(|_| step < LEN);
            let kv_caches: Vec<_> =
                kv_caches.map(|_| [0, 0].map(KvCache::with_capacity).into()).collect();
            let mut logits = Vec::new();
            for positions in cut(0..LEN, step) {
                let second = positions.clone().map(|position| (position * position % 283) as u32);
                let tokens: Vec<_> = second.clone().map(|token| token / 2).chain(second).collect();
                let batch = Sequences { tokens: &tokens, positions, kv_caches: &kv_caches };
                let hidden = network.run(&batch, gemm).unwrap();
                let both = network.logits(&network.head_parts().unwrap()[0], &hidden, gemm);
                let both = both.unwrap().values;
                logits.extend_from_slice(&both[both.len() / 2..]);
            }
            let logits = Matrix::from_values(logits.len() / LEN, logits);
            for (index, expected) in fixture.array(name).unwrap().indexed_iter() {
                let position = 7 * index[0];
                let found = logits.column(position)[index[1]];
                assert!(
                    (found - expected).abs() < 2e-5,
                    "{name} at position {position}: {found}, and transformers gives {expected}"
                );
            }
        }
    }

    #[test]
    fn whole_sequences_give_the_logits_of_transformers() {
        assert_logits_are_those_of_transformers(LEN);
    }

    #[test]
    fn decoding_with_a_kv_cache_gives_the_logits_of_transformers() {
        assert_logits_are_those_of_transformers(1);
    }
}

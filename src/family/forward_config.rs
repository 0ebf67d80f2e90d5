//! The forward pass's settings apart from its matrix products: scaling, soft caps, sliding windows
//! and RoPE per layer. Read from the catalog entry and the config, for `crate::model`.

use super::Architecture;
use super::architecture::stated_sliding_window;
use super::decoder::Sliding;
pub(crate) use super::rope::RopeFrequencies;
use crate::error::{Result, ensure};

/// Constants of the forward pass, the same in every layer. A cap is a tanh soft cap, and a limit is
/// a hard clamp.
#[derive(Clone, Copy, Debug)]
pub(crate) struct ForwardConfig {
    pub embedding_scale: f32,
    /// Clamps queries, keys and values (`clip_qkv`).
    pub clip_qkv: Option<f32>,
    pub score_scale: f32,
    pub score_cap: Option<f32>,
    /// `gate_slope` and `gate_limit` are for
    /// [`ClampedSilu`](super::decoder::Activation::ClampedSilu).
    pub gate_slope: f32,
    pub gate_limit: f32,
    /// Whether a token's top-k routing weights are renormalized to sum to one.
    pub normalizes_routing_weights: bool,
    /// Multiplies what each sublayer adds to the residual stream.
    pub residual_scale: f32,
    pub logit_scale: f32,
    pub logit_cap: Option<f32>,
}

impl Architecture {
    pub fn forward_config(&self) -> ForwardConfig {
        let number = |key| self.settings.get(key).as_f64().map(|number| number as f32);
        let cap = |key| number(key).filter(|&cap| cap > 0.0);
        let usual_embedding_scale =
            if self.decoder.scales_embeddings { (self.hidden_size as f32).sqrt() } else { 1.0 };
        let query_len = number("query_pre_attn_scalar").unwrap_or(self.head_dim as f32);
        ForwardConfig {
            embedding_scale: number("embedding_multiplier").unwrap_or(usual_embedding_scale),
            clip_qkv: number("clip_qkv"),
            score_scale: number("attention_multiplier").unwrap_or(query_len.sqrt().recip()),
            score_cap: cap("attn_logit_softcapping"),
            gate_slope: number("swiglu_alpha").unwrap_or(1.702),
            gate_limit: number("swiglu_limit").unwrap_or(7.0),
            normalizes_routing_weights: !self.decoder.reads_key("norm_topk_prob")
                || self.settings.get("norm_topk_prob") == true,
            residual_scale: number("residual_multiplier").unwrap_or(1.0),
            logit_scale: number("logits_scaling").map_or(1.0, f32::recip),
            logit_cap: cap("final_logit_softcapping"),
        }
    }

    /// The sliding window of a layer in tokens, or `None` for full attention.
    pub fn sliding_window_of(&self, layer: usize) -> Option<usize> {
        stated_sliding_window(&self.settings).filter(|_| self.is_sliding(layer))
    }

    /// The RoPE of a layer for a sequence of `tokens`, or `None` if the model has none (NoPE).
    pub fn rotation(&self, layer: usize, tokens: usize) -> Option<RopeFrequencies> {
        let key = "position_embedding_type";
        if self.decoder.reads_key(key) && self.settings.get(key) != "rope" {
            return None;
        }
        let local = self.rope.local_rotation().filter(|_| self.is_sliding(layer));
        Some(local.unwrap_or_else(|| self.rope.rotation(tokens)))
    }

    /// The BOS token, if the config names one that is in the vocabulary.
    pub fn bos_token(&self) -> Option<u32> {
        let stated = self.settings.get("bos_token_id").as_u64()?;
        (stated < self.vocabulary_len as u64).then_some(stated as u32)
    }

    fn is_sliding(&self, layer: usize) -> bool {
        if let Some(kind) = self.settings.get("layer_types").get(layer) {
            return kind == "sliding_attention";
        }
        let border = self.settings.get("max_window_layers").as_u64().unwrap_or(28);
        let is_early = (layer as u64) < border;
        match self.decoder.sliding {
            Sliding::All => true,
            Sliding::Periodic => {
                let period = self.settings.size("sliding_window_pattern", None);
                !period.is_ok_and(|period| (layer + 1).is_multiple_of(period))
            }
            Sliding::Late => !is_early,
            Sliding::EarlyEven => is_early && layer.is_multiple_of(2),
        }
    }

    /// Refuses any layer that is not causal attention, naming the config key.
    pub fn check_layers(&self) -> Result<()> {
        self.check_layer_types()?;
        ensure!(
            self.is_causal,
            Unsupported,
            "a model with `is_causal` false predicts no next token, so it cannot be run"
        );
        let key = "use_bidirectional_attention";
        ensure!(self.settings.get(key) != true, Unsupported, "a model with `{key}` cannot be run");
        Ok(())
    }
}

//! mlx-lm's conventions for each family: tensor names, MoE expert forms and config keys. Used to
//! read and write the MLX layout.

mod names;
mod settings;

pub(crate) use names::{arrange, has_lost_tower, is_sanitized, is_split_on_load, restore_names};
pub(crate) use settings::{Verdict, complete_config, verdict};

use super::ExpertForm;
use super::description::Renames;

/// How mlx-lm loads a family. Its `sanitize` renames and reshapes dense weights on load, but mostly
/// not their scales, so tensors are written as `sanitize` would leave them.
#[derive(Clone, Copy, Debug)]
pub(crate) struct MlxLoader {
    pub experts: ExpertForm,
    pub renames: Renames,
    /// The name prefixes that `sanitize` replaces, in scales too.
    pub prefixes: Renames,
    /// mlx-lm expects full norm weights, where checkpoints store weight - 1.
    pub offsets_norms: bool,
    /// In a model without experts, mlx-lm expects the fused MLP split, under the usual names.
    pub splits_shared_mlp: bool,
    /// The kinds of RoPE scaling that mlx-lm applies.
    pub rope_scalings: &'static [&'static str],
    /// mlx-lm applies a sliding window, as long as some layer has full attention.
    pub has_sliding_window: bool,
    /// In mlx-lm, the model type of the language model alone means a different model.
    pub is_only_multimodal: bool,
    /// mlx-lm's names for the values of `layer_types`.
    pub layer_types: Renames,
    /// The config keys that mlx-lm requires, with transformers' defaults, as a JSON object.
    pub needs: &'static str,
    /// The config values that mlx-lm hard-codes instead of reading, as a JSON object.
    pub assumes: &'static str,
}

//! A model as mlx-lm has it.

mod names;
mod settings;

pub(crate) use names::{arrange, has_lost_tower, is_sanitized, is_split_on_load, restore_names};
pub(crate) use settings::{Verdict, complete_config, verdict};

use super::Form;
use super::description::Renames;

/// One of mlx-lm's models. As it loads, its `sanitize` renames and reshapes dense weights but
/// mostly not their scales, so it is given what `sanitize` would make.
#[derive(Clone, Copy, Debug)]
pub(crate) struct MlxLoader {
    pub experts: Form,
    pub renames: Renames,
    /// The starts of names that `sanitize` replaces, in scales too.
    pub prefixes: Renames,
    /// It wants norms with the one added that checkpoints leave out.
    pub offsets_norms: bool,
    /// In a model without experts, it wants the fused MLP split, under the usual names.
    pub splits_shared_mlp: bool,
    /// The kinds of rope scaling that it applies.
    pub rope_scalings: &'static [&'static str],
    /// It applies a sliding window, as long as some layer has none.
    pub has_windows: bool,
    /// The model type of the language model alone stands for another model there.
    pub is_only_multimodal: bool,
    /// Its own words for the kinds of layer.
    pub layer_types: Renames,
    /// The keys that it needs, with the values that transformers takes without them, as a JSON object.
    pub needs: &'static str,
    /// The settings that it does not read, as a JSON object.
    pub assumes: &'static str,
}

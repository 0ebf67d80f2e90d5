//! Why a tensor stays dense (not quantized): the codes and texts that plans and reports show.

use std::borrow::Cow;

use serde::{Deserialize, Serialize};

/// The kind of reason for which quantizing leaves a tensor dense. Unlike the reason's text, the
/// code is stable. In JSON it is the variant's name in kebab case, such as `ragged-rows`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum KeepCode {
    /// An embedding, or a denoiser's embedder.
    Embedding,
    /// An output head, or a denoiser's final layer.
    Head,
    /// An MoE router.
    Router,
    /// A weight of a vision or audio tower.
    Tower,
    /// The weight of a convolution.
    Convolution,
    /// A matrix that is not the weight of a linear layer.
    NotLinear,
    /// A norm, a bias or a scalar.
    NormOrBias,
    /// An empty tensor, or one of integers, booleans or narrow floats.
    NotFloat,
    /// Fused experts whose input axis cannot be determined.
    UnknownAxis,
    /// A tensor in a file that is not one of the model's shards, or one bundled with a denoiser.
    OutsideModel,
    /// A tensor that a pattern of the recipe keeps dense.
    Pattern,
    /// A weight that engines fuse with one that is kept dense.
    Fused,
    /// A tensor whose rows are not a whole number of blocks, which the layout requires.
    RaggedRows,
    /// A tensor that the layout, or its engine, accepts only dense.
    Layout,
    /// A weight that the published recipes for its family keep dense, such as a denoiser's
    /// modulation.
    Sensitive,
}

/// Why a tensor stays dense: a stable code, and a text for the user.
#[derive(Clone, Debug)]
pub(crate) struct Reason {
    pub code: KeepCode,
    pub text: Cow<'static, str>,
}

impl Reason {
    pub fn new(code: KeepCode, text: impl Into<Cow<'static, str>>) -> Self {
        Self { code, text: text.into() }
    }

    pub fn of_layout(text: &'static str) -> Self {
        Self::new(KeepCode::Layout, text)
    }
}

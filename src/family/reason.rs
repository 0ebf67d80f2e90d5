//! Why a tensor stays dense.

use std::borrow::Cow;

use serde::{Deserialize, Serialize};

/// The kind of reason for which quantizing leaves a tensor dense. Unlike its words, this never
/// changes. In JSON it is the variant's name in kebab case, such as `ragged-rows`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum KeepCode {
    /// It is an embedding, or a denoiser's embedder.
    Embedding,
    /// It is an output head, or a denoiser's final layer.
    Head,
    /// It chooses experts.
    Router,
    /// It is in a vision or audio tower.
    Tower,
    /// It is the weight of a convolution.
    Convolution,
    /// It is a matrix, but no linear layer's weight.
    NotLinear,
    /// It is a norm, a bias or a scalar.
    NormOrBias,
    /// It is empty, or holds no wide floats.
    NotFloat,
    /// It holds fused experts whose input axis cannot be told.
    UnknownAxis,
    /// It is in a file that is not one of the model's shards, or is bundled with a denoiser.
    OutsideModel,
    /// A pattern of the recipe keeps it.
    Pattern,
    /// Engines fuse it with a tensor that is kept.
    Fused,
    /// Its rows are not whole blocks, which the layout needs.
    RaggedRows,
    /// The layout, or its engine, takes such a tensor only dense.
    Layout,
    /// The published recipes for its family keep it, such as a denoiser's modulation.
    Sensitive,
}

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

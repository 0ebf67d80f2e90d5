//! Warnings about a conversion that still goes ahead: a stable code and a message, for the
//! `Report`.

use serde::{Deserialize, Serialize};

/// The subject of a warning in a [`Report`](crate::Report). Unlike the message, it never changes.
/// In JSON it is the variant's name in kebab case, such as `engine-left-out`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum WarningCode {
    /// The source is quantized already.
    QuantizedTwice,
    /// The source has nothing to dequantize.
    NothingDecoded,

    /// Fused MoE experts stay dense.
    ExpertsKept,
    /// The output is more than 2% smaller than its target size.
    RoomLeft,
    /// Tensors of the source are not in the output.
    TensorsLeftOut,
    /// A file beside the weights is not in the output.
    FileLeftOut,
    /// Activation or KV cache scales, or the config that declares them, are not in the output.
    ScalesDropped,
    /// NVFP4's global scale is stored as its reciprocal.
    FactorInverted,
    /// NVFP4 tensors have no global scale, because the engine would misapply it.
    FactorOmitted,
    /// The output keeps another program's tensor names and forms instead of transformers'.
    ForeignNames,
    /// An engine that usually loads this layout would not run the output correctly.
    EngineLeftOut,
    /// An engine runs the output only with a setting.
    EngineNeedsSetting,
    /// An engine is correct only up to a shorter context length than the model's.
    ContextLimited,
    /// The tokenizer is left out, or tokenizes some text differently from the source's.
    TokenizerDiffers,
    /// A chat template, stop token or generation setting is not in the output.
    ChatSettingLost,
    /// Smoothing rescales norms and weights, so comparing them with the source's says little.
    Rescaled,
    /// Calibration skips some tensors, which are rounded to nearest (RTN).
    NotCalibrated,
    /// The calibration text is shorter than was asked for.
    ShortText,
    /// Some MoE experts saw few tokens of the calibration text.
    ExpertsStarved,

    /// An engine quantizes activations too, though that was not asked for.
    ActivationsQuantized,

    /// An adapter's card states another licence than the base model's. The output's states both.
    LicenseDiffers,
    /// The source's model card has bytes that are not UTF-8.
    CardNotUtf8,
    /// Some tensors take a wider type than the one that was asked for, or that the source has.
    FormatWidened,
}

#[derive(Clone, Debug)]
pub(crate) struct Warning {
    pub code: WarningCode,
    pub text: String,
}

/// Builds a [`Warning`] from the name of its code and a format string.
macro_rules! warning {
    ($code:ident, $($text:tt)+) => {
        $crate::warning::Warning { code: $crate::warning::WarningCode::$code, text: format!($($text)+) }
    };
}

pub(crate) use warning;

//! What a user should know of a conversion that goes ahead.

use serde::{Deserialize, Serialize};

/// What a warning of a [`Report`](crate::Report) is about. Unlike its words, this never changes.
/// In JSON it is the variant's name in kebab case, such as `engine-left-out`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum WarningCode {
    /// The source is quantized already.
    QuantizedTwice,
    /// The source has nothing to dequantize.
    NothingDecoded,

    /// Fused experts stay dense.
    ExpertsKept,
    /// The output is more than 2% smaller than its target size.
    RoomLeft,
    /// Tensors of the source are not in the output.
    TensorsLeftOut,
    /// A file beside the weights is not in the output.
    FileLeftOut,
    /// The scales of activations or of the cache, or their declaration, are not in the output.
    ScalesDropped,
    /// NVFP4's global scale is stored as its reciprocal.
    FactorInverted,
    /// NVFP4 tensors have no global scale, because the engine would misapply it.
    FactorOmitted,
    /// The output has another program's names and forms than transformers'.
    ForeignNames,
    /// An engine that usually loads this layout would not run the output right.
    EngineLeftOut,
    /// An engine runs the output only with a setting.
    EngineNeedsSetting,
    /// An engine is right only in a shorter context than the model's.
    ContextLimited,
    /// The tokenizer is left out, or splits some text otherwise than the source's.
    TokenizerDiffers,
    /// A chat template or a way to stop is not in the output.
    ChatSettingLost,
    /// Calibration rescales tensors, so that comparing them says little.
    Rescaled,
    /// Calibration leaves some tensors to rounding.
    NotCalibrated,
    /// The calibration text is shorter than was asked for.
    ShortText,
    /// Some experts saw few tokens of the calibration text.
    ExpertsStarved,

    /// An engine quantizes activations too, though that was not asked for.
    ActivationsQuantized,

    /// An adapter's card states another licence than the base model's. The output's states both.
    LicenseDiffers,
    /// The source's model card has bytes that are not UTF-8.
    CardNotUtf8,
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

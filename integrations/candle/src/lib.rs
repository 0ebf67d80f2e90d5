#![doc = include_str!("../README.md")]

mod embedding;
mod experts;
mod linear;
mod weights;

use candle_core::{DType, Result, bail};
pub use embedding::Embedding;
pub use experts::Experts;
pub use linear::{Inputs, Linear};
pub use microscale;
pub use weights::Weights;

fn check_float(dtype: DType, what: &str) -> Result<DType> {
    if !matches!(dtype, DType::F32 | DType::F16 | DType::BF16) {
        bail!("{what} must be f32, f16 or bf16, not {}", dtype.as_str());
    }
    Ok(dtype)
}

fn wrap(error: microscale::Error) -> candle_core::Error {
    candle_core::Error::wrap(error)
}

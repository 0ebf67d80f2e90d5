#![doc = include_str!("../README.md")]

mod embedding;
mod experts;
mod linear;
mod weights;

pub use embedding::Embedding;
pub use experts::Experts;
pub use linear::{Inputs, Linear};
pub use microscale;
pub use weights::Weights;

fn wrap(error: microscale::Error) -> candle_core::Error {
    candle_core::Error::wrap(error)
}

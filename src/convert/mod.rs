//! Turning one checkpoint into another, comparing two, and checking one.
//!
//! A [`Plan`] is made from headers alone, and then streamed in bounded pieces. Quantizing,
//! dequantizing and changing the layout are three plans for one pipeline.

mod assignment;
mod budget;
#[cfg(feature = "model")]
mod calibrated;
mod cautions;
mod check;
mod compare;
mod dense_type;
mod draft;
mod encoding;
mod engines;
mod given;
mod identity;
mod jobs;
mod method;
mod mix_table;
mod pairing;
mod part;
mod patterns;
mod pending;
mod plan;
mod quantize;
mod recipe;
mod recipe_file;
mod relayout;
mod report;
mod scales;
mod scratch;
mod selection;
mod shared;
mod step;
mod stream;
#[cfg(feature = "model")]
mod substitutes;
mod summary;
mod tally;
mod task;
#[cfg(feature = "model")]
mod trial;
mod usage;

pub use assignment::{Assignment, assign};
pub use check::{Finding, FindingCode, Health, check, check_with};
#[cfg(feature = "cli")]
pub(crate) use compare::compare_some;
pub use compare::{Comparison, TensorComparison, compare, compare_with};
pub use dense_type::DenseType;
pub use plan::Plan;
#[cfg(feature = "cli")]
pub use quantize::usual_format;
#[cfg(feature = "cli")]
pub(crate) use recipe::Pattern;
pub use recipe::Recipe;
pub use report::{EngineReport, Report, TensorReport};
pub use shared::{FinishedPart, PlanPart};
pub use usage::CodeUsage;

//! Whole-checkpoint operations: quantize, dequantize, convert the layout, inspect, compare, check.
//!
//! A [`Plan`] is made from headers alone (`planning`), and then streamed in bounded regions
//! (`running`). Quantizing, dequantizing and changing the layout are three plans for one pipeline.

mod budget;
mod card;
mod check;
mod compare;
mod engines;
mod gpu;
mod importance_matrix;
mod inspect;
mod jobs;
mod listing;
mod plan;
mod planning;
mod recipe;
mod report;
mod running;
mod scratch;
mod side_files;
mod task;
#[cfg(feature = "model")]
mod trial;

#[cfg(feature = "model")]
pub use budget::in_memory::{MeasuredWeight, mix_formats};
pub use check::{Finding, FindingCode, Health, check, check_with};
pub use compare::usage::CodeUsage;
pub use compare::{Comparison, TensorComparison, compare, compare_filtered, compare_with};
pub use engines::GpuSupport;
pub use gpu::Gpu;
pub use importance_matrix::ImportanceMatrix;
pub use inspect::{Inspection, Size, inspect};
pub use listing::Filter;
pub use plan::Plan;
pub(crate) use recipe::Pattern;
pub use recipe::Recipe;
pub use recipe::assignment::{Assignment, assign};
pub use recipe::dense_type::DenseType;
pub use report::{EngineReport, Report, TensorReport};
pub use running::shared::{FinishedPart, PlanPart};

//! `microscale._native`: the library, for the Python package beside this crate.
//!
//! It converts arguments, releases the GIL and raises exceptions. Defaults, documentation and
//! everything about torch are in Python.

#![allow(missing_debug_implementations, reason = "only Python sees these types")]

mod allocator;
mod array;
mod assignment;
mod callbacks;
mod casts;
mod checkpoint;
mod commands;
mod errors;
mod link;
mod plan;
mod runner;
mod solver;
mod source;
mod team;
mod tensor;
mod threads;

#[pyo3::pymodule(name = "_native")]
mod native {
    use microscale::model::external;
    use pyo3::prelude::*;

    #[pymodule_export]
    use super::{
        assignment::{assign, mix, parse_size},
        casts::{decode, encode},
        checkpoint::{Checkpoint, TransformersModel, save},
        commands::{
            check, compare, evaluate, evaluate_candidates, evaluate_formats, formats, inspect, main,
        },
        link::Link,
        plan::Plan,
        runner::Passages,
        solver::{
            Layer, Quantized, Rounding, Treatment, act_order, channel_scales, dampings,
            fisher_windows, memory_limit, weigh_tokens,
        },
        source::{Rounder, Slice, Source},
        tensor::{Tensor, quantize},
        threads::{get_num_threads, set_num_threads},
    };

    #[pymodule_init]
    fn init(module: &Bound<'_, PyModule>) -> PyResult<()> {
        // A panic becomes an exception that has its words, so nothing need print them.
        std::panic::set_hook(Box::new(|_| {}));
        std::sync::LazyLock::force(&super::team::FIRST_PROCESS);
        external::register(super::runner::load);
        module.add("ENOUGH_TOKENS", external::ENOUGH_TOKENS)?;
        module.add("PASSAGE_LEN", external::PASSAGE_LEN)?;
        module.add("FISHER_BLOCK_LEN", external::FISHER_BLOCK_LEN)?;
        module.add(
            "HAS_FAST_BF16",
            !matches!(external::Precision::fastest(), external::Precision::F32),
        )?;
        module.add("HEADROOM", external::HEADROOM)?;
        module.add("INPUT_HEADROOM", external::INPUT_HEADROOM)?;
        module.add("OUTPUT_RANGE", external::OUTPUT_RANGE)?;
        module.add("VERSION", env!("CARGO_PKG_VERSION"))
    }
}

//! `microscale._native`: the library, for the Python package beside this crate.
//!
//! It converts arguments, releases the GIL and raises exceptions. Defaults, documentation and
//! everything about torch are in Python.

mod allocator;
mod array;
mod casts;
mod checkpoint;
mod commands;
mod errors;

mod callbacks;
mod plan;
mod solver;
mod team;
mod tensor;
mod threads;

#[pyo3::pymodule(name = "_native")]
mod native {
    use pyo3::prelude::*;

    #[pymodule_export]
    use super::{
        casts::{decode, encode},
        checkpoint::{Checkpoint, TransformersModel, save},
        commands::{
            check, compare, evaluate, evaluate_candidates, evaluate_formats, formats, inspect, main,
        },
        plan::Plan,
        solver::{Solver, assign},
        tensor::{Tensor, quantize},
        threads::{get_num_threads, set_num_threads},
    };

    #[pymodule_init]
    fn init(module: &Bound<'_, PyModule>) -> PyResult<()> {
        // A panic becomes an exception that has its words, so nothing need print them.
        std::panic::set_hook(Box::new(|_| {}));
        std::sync::LazyLock::force(&super::team::FIRST_PROCESS);
        module.add("VERSION", env!("CARGO_PKG_VERSION"))
    }
}

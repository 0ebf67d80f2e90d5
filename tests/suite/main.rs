//! Tests through the public API and the command line, in one binary so that it is linked once.

mod activations;
mod bad_input;
mod blocks;
mod calibration;
mod command_line;
mod elements;
mod engines;
mod error_kinds;
mod experts;
mod gguf;
mod hub;
mod huge;
mod interruptions;
mod layouts;
mod meaning;
mod mock_hub;
mod mutations;
mod native;
mod ordinary_input;
mod output_safety;
mod products;
mod selection;
mod support;
mod tensors;

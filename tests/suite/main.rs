//! Tests through the public API and the command line, in one binary so that it is linked once.

mod activations;
mod adapters;
mod allocations;
#[cfg(feature = "model")]
mod answers;
mod bad_input;
#[cfg(feature = "cli")]
mod binary;
mod blocks;
mod budget;
#[cfg(feature = "model")]
mod calibration;
mod cards;
mod comfyui;
#[cfg(feature = "cli")]
mod command_line;
mod damage;
mod denoisers;
mod elements;
mod engines;
mod error_kinds;
#[cfg(feature = "model")]
mod evaluation;
mod experts;
mod foreign_gguf;
mod fp8;
mod ggml_types;
mod gguf;
mod given;
#[cfg(feature = "cli")]
mod hub;
#[cfg(feature = "cli")]
mod huge;
#[cfg(feature = "cli")]
mod interruptions;
mod labels;
mod layouts;
mod meaning;
mod mmproj;
#[cfg(feature = "cli")]
mod mock_hub;
mod mutations;
mod native;
mod ordinary_input;
mod output_safety;
mod own_scales;
mod parts;
mod pickles;
mod pipelines;
mod products;
mod publishing;
mod selection;
#[cfg(feature = "model")]
mod servers;
mod side_files;
#[cfg(feature = "model")]
mod solver;
mod structure;
mod support;
mod tensors;
#[cfg(feature = "cli")]
mod texts;
mod vocabularies;

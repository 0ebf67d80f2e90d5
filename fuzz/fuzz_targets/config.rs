//! The input is a config and an index, for the weights of a sound Llama.

#![no_main]

use microscale_fuzz::{open, plan, split};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let [config, index] = split(bytes);
    open(&[
        ("config.json", config),
        ("model.safetensors.index.json", index),
        ("model.safetensors", include_bytes!("../../fixtures/models/llama/model.safetensors")),
        ("tokenizer.json", include_bytes!("../../fixtures/models/llama/tokenizer.json")),
    ])
    .inspect(plan);
});

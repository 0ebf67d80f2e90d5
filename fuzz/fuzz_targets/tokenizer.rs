//! The input is a file's name, the tokenizer's settings, and that file, for a sound Llama.

#![no_main]

use microscale_fuzz::{open, plan_gguf, split};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let [name, settings, vocabulary] = split(bytes);
    let others = ["tekken.json", "tokenizer.model"];
    let name = others.into_iter().find(|other| other.as_bytes() == name);
    open(&[
        ("config.json", include_bytes!("../../fixtures/models/llama/config.json")),
        ("model.safetensors", include_bytes!("../../fixtures/models/llama/model.safetensors")),
        ("tokenizer_config.json", settings),
        ("generation_config.json", settings),
        (name.unwrap_or("tokenizer.json"), vocabulary),
    ])
    .inspect(plan_gguf);
});

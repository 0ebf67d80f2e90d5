//! The input is a config and a safetensors file, so that every layout is reached.

#![no_main]

use microscale_fuzz::{open, plan, read, split};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let [config, weights] = split(bytes);
    open(&[("config.json", config), ("model.safetensors", weights)]).inspect(read).inspect(plan);
});

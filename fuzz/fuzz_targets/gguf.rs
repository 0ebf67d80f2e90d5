//! The input is a GGUF file.

#![no_main]

use microscale_fuzz::{open, plan, read};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    open(&[("model.gguf", bytes)]).inspect(read).inspect(plan);
});

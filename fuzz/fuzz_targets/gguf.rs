#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| microscale_fuzz::read(&[("model.gguf", bytes)]));

//! The input is a config, a byte 0xFF, and a safetensors file, so that every layout is reached.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let mut parts = bytes.splitn(2, |&byte| byte == 0xFF);
    let (config, weights) = (parts.next().unwrap_or_default(), parts.next().unwrap_or_default());
    microscale_fuzz::read(&[("config.json", config), ("model.safetensors", weights)]);
});

//! Blocks where there is neither `std` nor an allocator.

#![no_std]

use microscale::MxBlock;
use microscale::element::E2M1;

pub fn energy(values: &[f32; 32], rule: &str) -> microscale::Result<f32> {
    let blocks = [MxBlock::<E2M1>::quantize_with(values, rule.parse()?)];
    MxBlock::dot_general(&blocks, &blocks)
}

// `std` has a handler of its own, with which this one would clash.
#[panic_handler]
fn halt(_: &core::panic::PanicInfo<'_>) -> ! {
    loop {}
}

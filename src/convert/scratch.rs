//! Per-thread scratch buffers, reused from one region to the next so that they stay in the CPU
//! cache.

use half::{bf16, f16};

use crate::element::Float;

#[derive(Default)]
pub(super) struct Scratch {
    pub floats: Floats,
    pub elements: Vec<u8>,
    pub scales: Vec<u8>,
}

/// Two buffers of each float type: for the source's values, and for dequantized ones.
#[derive(Default)]
pub(super) struct Floats {
    bf16: [Vec<bf16>; 2],
    f16: [Vec<f16>; 2],
    f32: [Vec<f32>; 2],
    f64: [Vec<f64>; 2],
}

pub(super) trait Buffered: Float {
    fn buffers(floats: &mut Floats) -> &mut [Vec<Self>; 2];
}

macro_rules! impl_buffered {
    ($($float:ident),+) => {$(
        impl Buffered for $float {
            fn buffers(floats: &mut Floats) -> &mut [Vec<Self>; 2] {
                &mut floats.$float
            }
        }
    )+};
}

impl_buffered!(bf16, f16, f32, f64);

//! All that calibration carries from one layer to the next.

use std::io::{self, Read, Write};

use crate::model::matrix::Matrix;

/// The residual streams of the original and of the quantized model.
pub(crate) struct Streams {
    pub(super) original: Matrix,
    pub(super) quantized: Matrix,
}

impl Streams {
    pub fn write_to(&self, to: &mut impl Write) -> io::Result<()> {
        let write = |matrix: &Matrix| to.write_all(bytemuck::cast_slice(&matrix.values));
        [&self.original, &self.quantized].into_iter().try_for_each(write)
    }

    pub(super) fn read_from(from: &mut impl Read, len: usize, tokens: usize) -> io::Result<Self> {
        let mut read = || {
            let mut matrix = Matrix::zeros(len, tokens);
            from.read_exact(bytemuck::cast_slice_mut(&mut matrix.values)).map(|()| matrix)
        };
        Ok(Self { original: read()?, quantized: read()? })
    }
}

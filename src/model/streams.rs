//! All that calibration carries from one layer to the next.

use std::io::{self, Read, Write};

use super::matrix::Matrix;

/// The residual streams of the original and of the quantized model.
pub(crate) struct Streams {
    pub(super) original: Matrix,
    pub(super) quantized: Matrix,
}

impl Streams {
    pub fn write_to(&self, to: &mut impl Write) -> io::Result<()> {
        for matrix in [&self.original, &self.quantized] {
            for token in 0..matrix.ncols() {
                to.write_all(bytemuck::cast_slice(matrix.col_as_slice(token)))?;
            }
        }
        Ok(())
    }

    pub(super) fn read_from(from: &mut impl Read, len: usize, tokens: usize) -> io::Result<Self> {
        let mut read = || {
            let mut matrix = Matrix::zeros(len, tokens);
            for token in 0..tokens {
                from.read_exact(bytemuck::cast_slice_mut(matrix.col_as_slice_mut(token)))?;
            }
            io::Result::Ok(matrix)
        };
        Ok(Self { original: read()?, quantized: read()? })
    }
}

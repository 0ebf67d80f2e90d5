//! What fitting a layer is asked for, and where its results go.

use std::collections::HashMap;

use super::layer::Linear;
use crate::checkpoint::{Checkpoint, convert, with_float};
use crate::container::Scalar;
use crate::error::{Locate, Result};
use crate::progress::Monitor;
use crate::tensor::{ErrorStats, MxTensor, Quantizer};

/// A tensor that calibration has made, to be written in place of the source's.
pub(crate) enum Replacement {
    Blocks(MxTensor, ErrorStats),
    /// Values that the source's own type holds exactly.
    Dense(Vec<f32>),
}

pub(super) struct Job<'a, 'm> {
    pub checkpoint: &'a Checkpoint,
    pub quantizers: &'a HashMap<&'a str, Quantizer>,
    pub monitor: &'a Monitor<'m>,
    pub emit: &'a mut dyn FnMut(&str, Replacement) -> Result<()>,
}

impl Job<'_, '_> {
    /// `None` for a projection that stays dense.
    pub fn quantizer(&self, linear: &Linear) -> Option<Quantizer> {
        self.quantizers.get(&*format!("{}.weight", linear.name)).copied()
    }

    pub fn replace(&mut self, name: &str, replacement: Replacement) -> Result<()> {
        (self.emit)(name, replacement).in_tensor(name)
    }

    /// Replaces a dense tensor, and returns its values as they will be stored.
    pub fn replace_dense(&mut self, name: &str, mut values: Vec<f32>) -> Result<Vec<f32>> {
        let dtype = self.checkpoint.info(name)?.dtype().unwrap_or(Scalar::BF16.into());
        with_float!(dtype, Stored => {
            let mut stored = vec![Stored::default(); values.len()];
            convert(&values, &mut stored).and_then(|()| convert(&stored, &mut values)).in_tensor(name)?;
        });
        self.replace(name, Replacement::Dense(values.clone()))?;
        Ok(values)
    }
}

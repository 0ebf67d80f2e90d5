//! [`Embedding`]: a table of tokens that decodes only the rows asked for.

use candle_core::{DType, Module, Result, Tensor, bail};
use microscale::MxTensor;
use microscale::ndarray::{Array2, Axis};

use crate::linear::{Linear, Matrix};
use crate::{check_float, wrap};

/// An embedding whose table stays packed. Clones share it.
///
/// It takes ids of any shape, and adds an axis of features to that.
#[derive(Clone, Debug)]
pub struct Embedding {
    pub(crate) table: Matrix,
    pub(crate) dtype: DType,
}

impl Embedding {
    /// From a table of `[tokens, features]`, for activations in `dtype`.
    ///
    /// # Errors
    ///
    /// Unless the table is a matrix with blocks along its features, and `dtype` a float.
    pub fn new(table: MxTensor, dtype: DType) -> Result<Self> {
        if table.block_axis() != Axis(1) {
            bail!("an embedding must be a matrix with blocks along axis 1, not {table:?}");
        }
        Ok(Self { table: Matrix::packed(&table)?, dtype: check_float(dtype, "activations")? })
    }

    /// The head of a model that ties it to this table, without a copy.
    pub fn tied_head(&self) -> Linear {
        Linear::of(self.table.clone(), None).expect("only a bias can be wrong")
    }
}

impl Module for Embedding {
    fn forward(&self, ids: &Tensor) -> Result<Tensor> {
        let (tokens, features) = (self.table.dims()[0], self.table.dims()[1]);
        let rows = indices(ids, tokens, "token")?;
        let values = match &self.table {
            Matrix::Packed(table) => {
                let mut values = Array2::<f32>::zeros((rows.len(), features));
                table.gather_into(&rows, &mut values).map_err(wrap)?;
                Tensor::new(values.into_raw_vec_and_offset().0, ids.device())?
            }
            Matrix::Dense(table) => table.index_select(&ids.flatten_all()?, 0)?,
        };
        values.to_dtype(self.dtype)?.reshape([ids.dims(), &[features]].concat())
    }
}

/// The values of `ids`, each of which must name one of `count` things.
pub(crate) fn indices(ids: &Tensor, count: usize, thing: &str) -> Result<Vec<usize>> {
    if !ids.dtype().is_int() {
        bail!("{thing} ids must be integers, not {}", ids.dtype().as_str());
    }
    let checked = |id: i64| match usize::try_from(id) {
        Ok(index) if index < count => Ok(index),
        _ => bail!("there is no {thing} {id} among {count}"),
    };
    ids.flatten_all()?.to_dtype(DType::I64)?.to_vec1()?.into_iter().map(checked).collect()
}

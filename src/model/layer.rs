//! One decoder layer, in steps that calibration can come between.

use rayon::prelude::*;

use super::WINDOW;
use super::attention::Attention;
use super::matrix::{Matrix, add_product, exp, for_columns, mean_square};

#[derive(Clone)]
pub(super) struct Linear {
    /// The name of the module.
    pub name: String,
    /// One column for each output.
    pub weight: Matrix,
    pub bias: Option<Vec<f32>>,
}

impl Linear {
    pub fn apply(&self, inputs: &Matrix) -> Matrix {
        let mut outputs = Matrix::zeros(self.weight.ncols(), inputs.ncols());
        self.add_to(&mut outputs, inputs);
        outputs
    }

    pub fn add_to(&self, sums: &mut Matrix, inputs: &Matrix) {
        add_product(sums.as_mut(), self.weight.transpose(), inputs.as_ref());
        if let Some(bias) = &self.bias {
            for_columns(sums, |_, sums| {
                sums.iter_mut().zip(bias).for_each(|(sum, bias)| *sum += bias)
            });
        }
    }
}

/// An RMS norm.
#[derive(Clone)]
pub(super) struct Norm {
    /// The name of the weight.
    pub name: String,
    pub weight: Vec<f32>,
    pub epsilon: f32,
}

impl Norm {
    pub fn apply(&self, inputs: &Matrix) -> Matrix {
        let mut outputs = inputs.clone();
        for_columns(&mut outputs, |_, values| self.normalize(values));
        outputs
    }

    /// Each run as long as the weight is normalized on its own.
    fn normalize(&self, values: &mut [f32]) {
        for run in values.chunks_exact_mut(self.weight.len()) {
            let scale = (mean_square(run) + self.epsilon).sqrt().recip();
            run.iter_mut()
                .zip(&self.weight)
                .for_each(|(value, weight)| *value = *value * scale * weight);
        }
    }
}

#[derive(Clone)]
pub(super) struct Layer {
    pub attention: Half<3>,
    /// For queries and keys.
    pub head_norms: Option<[Norm; 2]>,
    pub mlp: Half<2>,
}

/// Half a layer: it reads the residual stream through a norm and `N` projections, combines them,
/// and adds one more projection to the stream. The last of the `N` passes through linearly.
#[derive(Clone)]
pub(super) struct Half<const N: usize> {
    pub norm: Norm,
    pub inputs: [Linear; N],
    pub output: Linear,
}

impl<const N: usize> Half<N> {
    pub fn project(&self, normed: &Matrix) -> [Matrix; N] {
        self.inputs.each_ref().map(|linear| linear.apply(normed))
    }

    pub fn run(&self, stream: &mut Matrix, combine: impl FnOnce([Matrix; N]) -> Matrix) {
        let combined = combine(self.project(&self.norm.apply(stream)));
        self.output.add_to(stream, &combined);
    }
}

impl Layer {
    /// Advances whole windows.
    pub fn run(&self, attention: &Attention, stream: &mut Matrix) {
        self.attention.run(stream, |projected| self.attend(attention, projected));
        self.mlp.run(stream, gate);
    }

    /// Readies queries and keys for attention, given the position of each token.
    pub fn rotate(
        &self,
        attention: &Attention,
        projected: &mut [Matrix; 3],
        position: impl Fn(usize) -> usize + Sync,
    ) {
        for (index, heads) in projected[..2].iter_mut().enumerate() {
            for_columns(heads, |token, heads| {
                if let Some(norms) = &self.head_norms {
                    norms[index].normalize(heads);
                }
                attention.rotate(heads, position(token));
            });
        }
    }

    /// Attention within each window.
    pub fn attend(&self, attention: &Attention, mut projected: [Matrix; 3]) -> Matrix {
        self.rotate(attention, &mut projected, |token| token % WINDOW);
        let mut mixed = Matrix::zeros(projected[0].nrows(), projected[0].ncols());
        mixed.par_col_chunks_mut(WINDOW).enumerate().for_each(|(window, mixed)| {
            attention.attend(
                projected.each_ref().map(|all| all.subcols(window * WINDOW, WINDOW)),
                mixed,
            );
        });
        mixed
    }
}

/// SwiGLU.
pub(super) fn gate([gates, mut values]: [Matrix; 2]) -> Matrix {
    for_columns(&mut values, |token, values| {
        for (value, gate) in values.iter_mut().zip(gates.col_as_slice(token)) {
            *value *= gate / (1.0 + exp(-gate));
        }
    });
    values
}

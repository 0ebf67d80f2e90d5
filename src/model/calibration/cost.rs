//! The memory and the time that a calibration will take.

use std::time::{Duration, Instant};

use crate::model::WINDOW;
use crate::model::gemm::Precision;
use crate::model::matrix::Matrix;
use crate::model::sampling::{BATCH, PASSAGE_LEN};
use crate::model::sizes::{Branches, Sizes};

/// What all the work between the products adds to their time. These three are measured.
const OVERHEAD: f64 = 1.6;
/// The multiplications in `f32` that take as long as rounding a weight, and as reading one.
const ROUNDING: f64 = 1500.0;
const READING: f64 = 50.0;

/// What calibrating will take on this machine, within a factor of about two.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Estimate {
    /// The peak of memory.
    pub memory_bytes: u64,
    /// With the threads of the current pool.
    pub time: Duration,
}

pub(super) struct Cost<'a> {
    pub sizes: &'a Sizes,
    pub tokens: f64,
    /// Those of them that the model writes itself.
    pub sampled: f64,
    /// Those in a batch of the backward pass, if one is yet to be made.
    pub backward_tokens: Option<f64>,
}

impl Cost<'_> {
    pub fn estimate(&self) -> Estimate {
        let [fast, exact] = [Precision::fastest(), Precision::F32].map(multiplications_a_second);
        // The backward pass takes about as long as the fit.
        let passes = if self.backward_tokens.is_some() { 2.0 } else { 1.0 };
        let seconds = passes * (OVERHEAD * self.products() / fast + self.solving() / exact);
        Estimate {
            memory_bytes: self.bytes() as u64,
            time: Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX),
        }
    }

    pub fn bytes(&self) -> f64 {
        let sizes = &self.sizes;
        let tokens = self.tokens;
        let cached = sizes.cached * self.sampled.min((BATCH * PASSAGE_LEN) as f64);
        let fitting = sizes.peak_bytes(|own| {
            let widest = own.combined.max(sizes.hidden);
            let streams = 7.0 * sizes.hidden * tokens;
            let of_branch = tokens * own.used / own.count * (own.combined + 2.0 * sizes.hidden);
            let solving = 2.0 * widest * widest + 3.0 * sizes.hidden * own.combined;
            // Sampling is over by then, but allocators do not reuse its small pieces for these.
            sizes.weights(own) + cached + streams + of_branch + solving
        });
        fitting.max(self.backward_tokens.map_or(0.0, |tokens| sizes.going_back(tokens)))
    }

    /// The multiplications that grow with the tokens.
    fn products(&self) -> f64 {
        let sizes = &self.sizes;
        let hidden = self.sizes.hidden;
        let of_branches = |&own: &Branches| {
            let attending = if own.attends { own.combined * WINDOW as f64 } else { 0.0 };
            let hessian = 1.5 * hidden * hidden + own.combined * (0.5 * own.combined + hidden);
            let fitting = 2.0 * (sizes.weights(own) + attending) + hessian;
            own.used * (self.tokens * fitting + self.sampled * sizes.weights(own))
        };
        sizes.branches.iter().map(of_branches).sum::<f64>()
            + self.sampled * sizes.vocabulary * hidden
    }

    /// All other work, in multiplications that take as long.
    fn solving(&self) -> f64 {
        let sizes = &self.sizes;
        let hidden = self.sizes.hidden;
        let steps = (self.sampled / (BATCH * PASSAGE_LEN) as f64).ceil() * PASSAGE_LEN as f64;
        let problem = |inputs: f64, outputs: f64| inputs * inputs * (inputs / 6.0 + 2.5 * outputs);
        let of_branches = |&own: &Branches| {
            let problems = problem(hidden, own.projected) + problem(own.combined, hidden);
            own.count * (OVERHEAD * problems + sizes.weights(own) * (ROUNDING + steps * READING))
        };
        sizes.branches.iter().map(of_branches).sum::<f64>()
            + steps * READING * sizes.vocabulary * hidden
    }
}

/// By the best of a few rounds in which all threads multiply, since they may share cores.
fn multiplications_a_second(precision: Precision) -> f64 {
    const SIDE: usize = 384;
    let operand = Matrix::from_values(SIDE, vec![1.0; SIDE * SIDE]);
    let time = |_| {
        let start = Instant::now();
        rayon::broadcast(|_| {
            let mut product = Matrix::zeros(SIDE, SIDE);
            precision.add_product(product.view_mut(), operand.view(), operand.view());
        });
        start.elapsed().as_secs_f64()
    };
    (rayon::current_num_threads() * SIDE.pow(3)) as f64 / (0..5).map(time).fold(f64::MAX, f64::min)
}

//! Estimating the peak memory and the time of a calibration before it starts, from the model's
//! dimensions and a short GEMM benchmark.

use std::time::{Duration, Instant};

use super::Effort;
use super::fisher::FISHER_BLOCK_LEN;
use super::sensitivity::{BATCH_WINDOWS, fisher_windows};
use crate::model::WINDOW;
use crate::model::gemm::Precision;
use crate::model::matrix::Matrix;
use crate::model::runner::Workload;
use crate::model::sampling::{BATCH_LEN, PASSAGE_LEN};
use crate::model::sizes::{Branches, Sizes};

/// The factor by which other work lengthens the GEMMs' time. All three constants are measured.
const OVERHEAD: f64 = 1.6;
/// The time to round one weight, and to read one, in `f32` multiplications.
const ROUNDING: f64 = 1500.0;
const READING: f64 = 50.0;

/// The memory and time that calibrating will take on this machine, within a factor of about two.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Estimate {
    /// The peak memory, in bytes.
    pub memory_bytes: u64,
    /// The wall-clock time, with the threads of the current pool.
    pub time: Duration,
}

/// The model dimensions and token counts that an [`Estimate`] is computed from.
pub(in crate::model) struct Cost {
    sizes: Sizes,
    tokens: f64,
    /// The number of `tokens` that the model must sample itself.
    sampled: f64,
    /// The number of tokens in the backward pass.
    backward_tokens: f64,
    effort: Effort,
}

impl Cost {
    pub fn new(
        sizes: Sizes,
        &Workload { tokens, sampled, weighs_tokens, effort }: &Workload,
    ) -> Self {
        let backward_tokens = match effort {
            Effort::Low => 0,
            _ if weighs_tokens => tokens,
            _ => fisher_windows(tokens / WINDOW).len() * WINDOW,
        } as f64;
        Self { sizes, tokens: tokens as f64, sampled: sampled as f64, backward_tokens, effort }
    }

    pub fn time(&self) -> Duration {
        let [fast_rate, f32_rate] =
            [Precision::fastest(), Precision::F32].map(multiplications_a_second);
        // For each of its tokens, the backward pass takes about as long as the fit.
        let passes = 1.0 + self.backward_tokens / self.tokens;
        let seconds = passes * (OVERHEAD * self.products() / fast_rate + self.solving() / f32_rate);
        Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX)
    }

    pub fn bytes(&self) -> f64 {
        let sizes = &self.sizes;
        let tokens = self.tokens;
        let kv_cache = sizes.kv_cache_per_token * self.sampled.min(BATCH_LEN as f64);
        let fitting = sizes.peak_bytes(|branch| {
            let widest = branch.inner_width.max(sizes.hidden);
            // Both streams, each also normalized and summed, and one temporary.
            let residual_streams = 7.0 * sizes.hidden * tokens;
            let of_branch = tokens * branch.active_per_token / branch.count
                * (branch.inner_width + 2.0 * sizes.hidden);
            // The Hessian and its factor; the weights, their fit and its residual correlation.
            let hessians = if self.effort == Effort::Low { 0.0 } else { 2.0 * widest * widest };
            let solving = hessians + 3.0 * sizes.hidden * branch.inner_width;
            // The KV cache is freed by then, but allocators do not reuse its small pieces.
            sizes.weights(branch) + kv_cache + residual_streams + of_branch + solving
        });
        if self.effort == Effort::Low {
            return fitting;
        }
        let batch = self.backward_tokens.min((BATCH_WINDOWS * WINDOW) as f64);
        fitting.max(sizes.backward_bytes(batch)) + self.fisher_bytes()
    }

    /// The Fisher matrices of all layers, which are held throughout.
    fn fisher_bytes(&self) -> f64 {
        let of_outputs = |outputs: f64| outputs * outputs.min(FISHER_BLOCK_LEN as f64);
        let of_branches = |branch: &Branches| {
            let inputs = if branch.attends { branch.projected_width } else { 0.0 };
            of_outputs(inputs) + of_outputs(self.sizes.hidden)
        };
        self.sizes.branches.iter().map(of_branches).sum::<f64>() * size_of::<f32>() as f64
    }

    /// The multiplications that grow with the tokens.
    fn products(&self) -> f64 {
        let sizes = &self.sizes;
        let hidden = self.sizes.hidden;
        let of_branches = |&branch: &Branches| {
            let attending = if branch.attends { branch.inner_width * WINDOW as f64 } else { 0.0 };
            // A symmetric product counts half, and a cross-correlation whole.
            let hessian =
                1.5 * hidden * hidden + branch.inner_width * (0.5 * branch.inner_width + hidden);
            let forward = sizes.weights(branch) + attending;
            let fitting =
                if self.effort == Effort::Low { forward } else { 2.0 * forward + hessian };
            branch.active_per_token * (self.tokens * fitting + self.sampled * sizes.weights(branch))
        };
        sizes.branches.iter().map(of_branches).sum::<f64>()
            + self.sampled * sizes.vocabulary * hidden
    }

    /// The work of Cholesky, GPTQ and reading weights, in multiplications that take as long.
    fn solving(&self) -> f64 {
        let sizes = &self.sizes;
        let hidden = self.sizes.hidden;
        let steps = (self.sampled / BATCH_LEN as f64).ceil() * PASSAGE_LEN as f64;
        // Cholesky; then two triangular solves, GPTQ's feedback and the gradients.
        let solve_multiplications =
            |inputs: f64, outputs: f64| inputs * inputs * (inputs / 6.0 + 2.5 * outputs);
        let of_branches = |&branch: &Branches| {
            let solves = solve_multiplications(hidden, branch.projected_width)
                + solve_multiplications(branch.inner_width, hidden);
            let rounding = sizes.weights(branch) * ROUNDING;
            let solving = if self.effort == Effort::Low {
                rounding / 2.0
            } else {
                OVERHEAD * solves + rounding
            };
            branch.count * (solving + sizes.weights(branch) * steps * READING)
        };
        sizes.branches.iter().map(of_branches).sum::<f64>()
            + steps * READING * sizes.vocabulary * hidden
    }
}

/// Measures GEMM speed: the best of a few rounds on all threads at once, as they may share cores.
fn multiplications_a_second(precision: Precision) -> f64 {
    const SIDE: usize = 384;
    let operand = Matrix::from_values(SIDE, vec![1.0; SIDE * SIDE]);
    let time = |_| {
        let start = Instant::now();
        rayon::broadcast(|_| {
            let mut product = Matrix::zeros(SIDE, SIDE);
            precision.add_low_rank(product.view_mut(), operand.view(), operand.view());
        });
        start.elapsed().as_secs_f64()
    };
    (rayon::current_num_threads() * SIDE.pow(3)) as f64 / (0..5).map(time).fold(f64::MAX, f64::min)
}

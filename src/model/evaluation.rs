//! How closely one model predicts as another does.

use std::ops::ControlFlow;

use rayon::prelude::*;
use serde::Serialize;

use super::divergence::{Comparison, Measures};
use super::memory::check_room;
use super::network::{Batch, Network};
use super::product::{Multiplier, Precision};
use super::sizes::Sizes;
use super::weights::Projection;
use super::{Text, WINDOW};
use crate::checkpoint::{Activations, Checkpoint};
use crate::error::{Result, ensure};
use crate::progress::{Monitor, Progress};

/// The tokens that pass through the layers together, unless one window has more.
const BATCH_LEN: usize = 4096;

/// The options for scoring a candidate against its reference.
///
/// The text is tokenized by the reference, without special tokens, and cut into windows, in which
/// every token but the first is predicted. Arithmetic is `f32`. The inputs of quantized layers are
/// rounded as each checkpoint declares; keys and values never are.
///
/// ```
/// use microscale::Checkpoint;
/// use microscale::model::{Evaluation, Text};
///
/// let reference = Checkpoint::open("fixtures/models/llama")?;
/// let candidate = Checkpoint::open("fixtures/layouts/ct-mxfp8/model")?;
/// let score = Evaluation::new(Text::read("fixtures/text.txt")?).windows(1).run(&reference, &candidate)?;
/// assert!(score.kl > 0.0 && score.kl < 0.1 && score.predictions == 511);
/// # Ok::<(), microscale::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Evaluation {
    text: Text,
    windows: usize,
    window_len: usize,
}

/// The result of an [`Evaluation`]. Standard errors treat predictions as independent, so they
/// are a lower bound.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Score {
    /// The perplexity of the reference.
    pub ppl_original: f64,
    /// Its standard error.
    pub ppl_original_stderr: f64,
    /// The perplexity of the candidate.
    pub ppl: f64,
    /// Its standard error.
    pub ppl_stderr: f64,
    /// The mean KL divergence of the candidate from the reference, in nats.
    pub kl: f64,
    /// Its standard error.
    pub kl_stderr: f64,
    /// The share of predictions whose most likely token is the same.
    pub top1: f64,
    /// Its standard error.
    pub top1_stderr: f64,
    /// The number of predictions.
    pub predictions: usize,
}

impl Evaluation {
    /// On the first 8 windows of 512 tokens of `text`.
    pub fn new(text: Text) -> Self {
        Self { text, windows: 8, window_len: WINDOW }
    }

    /// The number of windows.
    pub fn windows(mut self, count: usize) -> Self {
        self.windows = count;
        self
    }

    /// The tokens in each window; at least two.
    pub fn window_len(mut self, tokens: usize) -> Self {
        self.window_len = tokens;
        self
    }

    /// Runs both models.
    ///
    /// # Errors
    ///
    /// If either is not a supported model, if their vocabularies differ, if the text is too short,
    /// if a weight or a prediction is not finite, or if a file has changed since it was opened.
    pub fn run(&self, reference: &Checkpoint, candidate: &Checkpoint) -> Result<Score> {
        self.score([reference, candidate], &Monitor::silent())
    }

    /// Like [`run`](Self::run), with an observer that is told the [`Progress`] and can cancel.
    ///
    /// # Errors
    ///
    /// As [`run`](Self::run), or if it is cancelled.
    pub fn run_with(
        &self,
        reference: &Checkpoint,
        candidate: &Checkpoint,
        observer: impl FnMut(Progress) -> ControlFlow<()> + Send,
    ) -> Result<Score> {
        self.score([reference, candidate], &Monitor::new(observer))
    }

    fn score(&self, checkpoints: [&Checkpoint; 2], monitor: &Monitor<'_>) -> Result<Score> {
        let score = self.measure(checkpoints, monitor);
        checkpoints.iter().try_for_each(|checkpoint| checkpoint.watch.check()).and(score)
    }

    fn measure(&self, checkpoints: [&Checkpoint; 2], monitor: &Monitor<'_>) -> Result<Score> {
        let Self { ref text, windows, window_len } = *self;
        ensure!(windows > 0, InvalidArgument, "evaluating needs at least one window");
        ensure!(window_len > 1, InvalidArgument, "a window needs two tokens to predict one");
        let [reference, candidate] = checkpoints.map(|own| Network::new(own, Activations::Dynamic));
        let networks = [reference?, candidate?];
        let models = networks.each_ref().map(|network| &network.weights.architecture);
        let sizes = models.map(|model| model.vocabulary_len);
        ensure!(
            sizes[0] == sizes[1],
            Shape,
            "the two models have vocabularies of different sizes, {sizes:?}"
        );
        let heads = [networks[0].head_parts()?, networks[1].head_parts()?];
        let tokens = text.first_windows(&networks[0].weights, windows, window_len)?;
        let batch_len = (BATCH_LEN / window_len).clamp(1, windows) * window_len;
        for model in models {
            let bytes = Sizes::of(model).running(batch_len as f64);
            check_room("evaluating", bytes, "shorter windows take less")?;
        }
        let steps = models[0].layers + models[1].layers + heads[0].len();
        monitor.start("evaluating", (tokens.len().div_ceil(batch_len) * steps) as u64)?;

        let multiplier = Multiplier { precision: Precision::F32, monitor };
        let mut measures = Vec::new();
        for tokens in tokens.chunks(batch_len) {
            let batch = Batch { tokens, positions: 0..window_len, caches: &[] };
            let comparisons = compare(&networks, &heads, &batch, multiplier)?;
            let predicting = comparisons.chunks(window_len).flat_map(|all| &all[..window_len - 1]);
            measures.extend(predicting.map(Comparison::measures));
        }
        Score::of(&measures)
    }
}

/// The two networks' predictions at each position of a batch.
fn compare(
    networks: &[Network<'_>; 2],
    heads: &[Vec<Projection>; 2],
    batch: &Batch<'_>,
    multiplier: Multiplier<'_, '_>,
) -> Result<Vec<Comparison>> {
    let hidden = [networks[0].run(batch, multiplier)?, networks[1].run(batch, multiplier)?];
    let following = batch.tokens.iter().cycle().skip(1).take(batch.tokens.len());
    let mut comparisons: Vec<_> = following.copied().map(Comparison::new).collect();
    for parts in heads[0].iter().zip(&heads[1]).map(<[_; 2]>::from) {
        let logits = |own: usize| networks[own].logits(parts[own], &hidden[own], multiplier);
        let (mut reference, mut candidate) = (logits(0)?, logits(1)?);
        let (first, len) = (parts[0].weight.rows.start, reference.rows());
        let both = reference.values.par_chunks_mut(len).zip(candidate.values.par_chunks_mut(len));
        both.zip(&mut comparisons)
            .for_each(|(both, comparison)| comparison.add(first, both.into()));
        multiplier.monitor.advance(1)?;
    }
    Ok(comparisons)
}

impl Score {
    fn of(measures: &[Measures]) -> Result<Self> {
        ensure!(
            measures.iter().all(|own| (own.kl + own.losses[0] + own.losses[1]).is_finite()),
            NonFinite,
            "a model predicts NaN or infinity"
        );
        let perplexity = |model: usize| {
            let (loss, error) = mean_and_error(measures.iter().map(|own| own.losses[model]));
            (loss.exp(), loss.exp() * error)
        };
        let [(ppl_original, ppl_original_stderr), (ppl, ppl_stderr)] = [0, 1].map(perplexity);
        let (kl, kl_stderr) = mean_and_error(measures.iter().map(|own| own.kl));
        let (top1, top1_stderr) = mean_and_error(measures.iter().map(|own| own.agrees.into()));
        Ok(Self {
            ppl_original,
            ppl_original_stderr,
            ppl,
            ppl_stderr,
            kl,
            kl_stderr,
            top1,
            top1_stderr,
            predictions: measures.len(),
        })
    }
}

fn mean_and_error(samples: impl ExactSizeIterator<Item = f64> + Clone) -> (f64, f64) {
    let count = samples.len() as f64;
    let mean = samples.clone().sum::<f64>() / count;
    let squares: f64 = samples.map(|sample| (sample - mean).powi(2)).sum();
    (mean, (squares / (count - 1.0).max(1.0) / count).sqrt())
}

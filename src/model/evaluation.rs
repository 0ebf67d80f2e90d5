//! How closely one model predicts as another does.

use std::ops::ControlFlow;

use rayon::prelude::*;
use serde::Serialize;

use super::llama::Llama;
use super::matrix::{Matrix, largest, softmax};
use super::memory::Footprint;
use super::{Text, WINDOW};
use crate::checkpoint::Checkpoint;
use crate::error::{Result, ensure};
use crate::progress::{Monitor, Progress};
use crate::tensor::window::cut;

/// The windows that pass through the layers together.
const BATCH: usize = 8;
/// The tokens whose logits are in memory together.
const LOGIT_BATCH: usize = 256;

/// The options for scoring a candidate against its reference.
///
/// The text is tokenized by the reference, without special tokens, and cut into windows of 512
/// tokens, each of which gives 511 predictions. Only weights are quantized, never activations.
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
    /// On the first 8 windows of `text`.
    pub fn new(text: Text) -> Self {
        Self { text, windows: 8 }
    }

    /// The number of windows.
    pub fn windows(mut self, count: usize) -> Self {
        self.windows = count;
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
        ensure!(self.windows > 0, InvalidArgument, "evaluating needs at least one window");
        let [reference, candidate] = [Llama::new(checkpoints[0])?, Llama::new(checkpoints[1])?];
        let sizes = [&reference, &candidate].map(|model| model.architecture.vocabulary_len);
        ensure!(
            sizes[0] == sizes[1],
            Shape,
            "the two models have vocabularies of different sizes, {sizes:?}"
        );
        let tokens = self.text.first_windows(checkpoints[0], self.windows)?;
        for model in [&reference, &candidate] {
            model.head_name()?;
            let batch = tokens.len().min(BATCH * WINDOW);
            Footprint::of(&model.architecture).check_evaluating(batch, LOGIT_BATCH)?;
        }
        let layers = reference.architecture.layers + candidate.architecture.layers;
        monitor.start(
            "evaluating",
            (self.windows.div_ceil(BATCH) * layers + tokens.len() / LOGIT_BATCH) as u64,
        )?;

        let mut measures = Vec::new();
        for tokens in tokens.chunks(BATCH * WINDOW) {
            let hidden = [reference.run(tokens, monitor)?, candidate.run(tokens, monitor)?];
            let heads = [reference.head()?, candidate.head()?];
            for batch in cut(0..tokens.len(), LOGIT_BATCH) {
                let logits: [Matrix; 2] = [0, 1].map(|model| {
                    heads[model].apply(&hidden[model].subcols(batch.start, batch.len()).to_owned())
                });
                let predicting =
                    batch.clone().into_par_iter().filter(|position| (position + 1) % WINDOW != 0);
                measures.par_extend(predicting.map(|position| {
                    measure(
                        logits.each_ref().map(|logits| logits.col_as_slice(position - batch.start)),
                        tokens[position + 1],
                    )
                }));
                monitor.advance(1)?;
            }
        }
        ensure!(
            measures.as_flattened().iter().all(|value| value.is_finite()),
            NonFinite,
            "a model predicts NaN or infinity"
        );
        let [original, own, (kl, kl_stderr), (top1, top1_stderr)] = [0, 1, 2, 3].map(|which| {
            mean_and_error(&measures.iter().map(|all| all[which]).collect::<Vec<_>>())
        });
        let [(ppl_original, ppl_original_stderr), (ppl, ppl_stderr)] =
            [original, own].map(|(loss, error)| (loss.exp(), loss.exp() * error));
        Ok(Score {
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

/// For one prediction: each model's loss, the KL divergence, and 1 if they agree on the best token.
fn measure(logits: [&[f32]; 2], next: u32) -> [f64; 4] {
    let [(probabilities, own_sum), (_, other_sum)] = logits.map(|logits| {
        let mut probabilities = logits.to_vec();
        let log_sum = softmax(&mut probabilities);
        (probabilities, log_sum)
    });
    let gaps = logits[0]
        .iter()
        .zip(logits[1])
        .map(|(own, other)| f64::from(own - other) - (own_sum - other_sum));
    let kl = probabilities
        .iter()
        .zip(gaps)
        .map(|(&probability, gap)| f64::from(probability) * gap)
        .sum();
    let [own_best, other_best] = logits.map(|logits| {
        let largest = largest(logits);
        logits.iter().position(|&logit| logit == largest)
    });
    let [own_next, other_next] = logits.map(|logits| f64::from(logits[next as usize]));
    [own_sum - own_next, other_sum - other_next, kl, f64::from(own_best == other_best)]
}

fn mean_and_error(samples: &[f64]) -> (f64, f64) {
    let count = samples.len() as f64;
    let mean = samples.iter().sum::<f64>() / count;
    let variance =
        samples.iter().map(|sample| (sample - mean).powi(2)).sum::<f64>() / (count - 1.0);
    (mean, (variance / count).sqrt())
}

//! `Evaluation`: scoring a candidate (quantized) model against its reference by perplexity, KL
//! divergence and top-1 agreement, on a text, on tokens that the reference samples, or on its answers.

use std::ops::{ControlFlow, Range};

use rayon::prelude::*;

use super::answers::{failures, unanswered};
use super::divergence::Divergence;
use super::gemm::Precision;

use super::reader::Reader;
use super::runner::{Runner, Tile};
use super::sampling::{FOR_EVALUATION, Openings, sample};
use super::score::{AnswerCounts, CandidateScore, CandidateScores};

use super::text::Tokenizer;

use super::{FakeQuantizers, RunnerOptions, Score, Text, WINDOW};
use crate::checkpoint::{Activations, Checkpoint, TensorInfo};
use crate::error::{Locate, Result, ensure};
use crate::progress::{Monitor, Progress};

/// The number of tokens in a batch, unless one window has more.
const BATCH_LEN: usize = 4096;
/// The sampling seed, far from any likely calibration seed so that the two texts differ.
const SEED: u64 = 1 << 63;
const MAX_SAMPLED: usize = 1 << 21;

/// The options for scoring a candidate against its reference.
///
/// The text is tokenized by the reference, without special tokens, and cut into windows, in which
/// every token but the first is predicted. Arithmetic is `f32`. The inputs of quantized layers, and
/// the keys and values of an FP8 cache, are rounded as each checkpoint declares.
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
    source: Source,
    windows: usize,
    window_len: usize,
    pub(crate) activations: Activations,
    pub(crate) runner_options: RunnerOptions,
}

/// Where the tokens to score come from.
#[derive(Clone, Debug)]
enum Source {
    Text(Text),
    Sampled,
    Answers { prompts: Text },
}

/// Some tokens, and the positions of those that are predicted.
type Window<'a> = (&'a [u32], Range<usize>);

impl Evaluation {
    /// Evaluates on the first 8 windows of 512 tokens of `text`.
    pub fn new(text: Text) -> Self {
        Self { source: Source::Text(text), ..Self::self_sampled() }
    }

    /// Evaluates on 8 windows of 512 tokens that the reference samples, the same on every run.
    pub fn self_sampled() -> Self {
        Self {
            source: Source::Sampled,
            windows: 8,
            window_len: WINDOW,
            activations: Activations::Dense,
            runner_options: RunnerOptions::default(),
        }
    }

    /// Evaluates on the reference's answers to the first 32 `prompts`: lines, documents or records,
    /// which go through its chat template. Each window is one prompt with its answer, and only the
    /// answer is scored. The candidate answers too, for [`Score::answers`].
    pub fn on_answers_to(prompts: Text) -> Self {
        Self { source: Source::Answers { prompts }, windows: 32, ..Self::self_sampled() }
    }

    /// Like [`on_answers_to`](Self::on_answers_to), with 32 prompts of many kinds that are built in.
    pub fn on_answers() -> Self {
        Self::on_answers_to(Text::of_documents(FOR_EVALUATION))
    }

    /// The number of windows.
    pub fn windows(mut self, count: usize) -> Self {
        self.windows = count;
        self
    }

    /// The number of tokens in each window; at least two.
    pub fn window_len(mut self, tokens: usize) -> Self {
        self.window_len = tokens;
        self
    }

    /// Whether [`run_formats`](Self::run_formats) rounds the inputs of quantized layers too, as
    /// [`Recipe::activations`](crate::Recipe::activations) would have engines do.
    pub fn activations(mut self, activations: Activations) -> Self {
        self.activations = activations;
        self
    }

    /// Runs both models.
    ///
    /// # Errors
    ///
    /// If either is not a supported model, if their vocabularies differ, if the text is too short,
    /// if a weight or a prediction is not finite, or if a file has changed since it was opened.
    pub fn run(&self, reference: &Checkpoint, candidate: &Checkpoint) -> Result<Score> {
        Ok(self.score(reference, &[candidate], &Monitor::silent())?[0])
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
        Ok(self.score(reference, &[candidate], &Monitor::new(observer))?[0])
    }

    /// Like [`run_with`](Self::run_with), for several candidates. The reference runs only once.
    ///
    /// # Errors
    ///
    /// As [`run_with`](Self::run_with).
    pub fn run_candidates(
        &self,
        reference: &Checkpoint,
        candidates: &[&Checkpoint],
        observer: impl FnMut(Progress) -> ControlFlow<()> + Send,
    ) -> Result<CandidateScores> {
        let scores = self.score(reference, candidates, &Monitor::new(observer))?;
        let row = |(candidate, score): (&&Checkpoint, Score)| {
            let tensors = candidate.tensors().iter();
            let weights: usize =
                tensors.clone().map(|tensor| tensor.shape().iter().product::<usize>()).sum();
            CandidateScore {
                candidate: candidate.path().display().to_string(),
                bytes: candidate.files().bytes,
                bits_per_weight: 8.0 * tensors.map(TensorInfo::stored_bytes).sum::<u64>() as f64
                    / weights as f64,
                score,
            }
        };
        Ok(CandidateScores { candidates: candidates.iter().zip(scores).map(row).collect() })
    }

    fn score(
        &self,
        reference: &Checkpoint,
        candidates: &[&Checkpoint],
        monitor: &Monitor<'_>,
    ) -> Result<Vec<Score>> {
        let measure = || {
            let read = |checkpoint| Reader::new(checkpoint, Activations::Dynamic);
            let reference = read(reference)?;
            let candidates = candidates.iter().copied().map(read).collect::<Result<Vec<_>>>()?;
            let load = self
                .runner_options
                .loader(&Vec::from_iter([&reference].into_iter().chain(&candidates)))?;
            let reference = load(reference)?;
            let candidates = candidates.into_iter().map(load).collect::<Result<Vec<_>>>()?;
            for candidate in candidates.iter().chain([&reference]) {
                self.check(&*reference, &**candidate)
                    .in_file(candidate.reader().checkpoint.path())?;
            }
            self.measure(&*reference, &candidates, monitor)
        };
        let scores = measure();
        [&reference]
            .into_iter()
            .chain(candidates)
            .try_for_each(|checkpoint| checkpoint.stamps().check())
            .and(scores)
    }

    /// Scores `source` against itself under each fake quantization. `roundings` is called only once
    /// the model is known to run.
    pub(crate) fn score_rounded(
        &self,
        source: &Checkpoint,
        roundings: impl FnOnce() -> Result<Vec<FakeQuantizers>>,
        monitor: &Monitor<'_>,
    ) -> Result<Vec<Score>> {
        let reference = Reader::new(source, Activations::Dynamic)?;
        let load = self.runner_options.loader(&[&reference])?;
        let reference = &*load(reference)?;
        self.check(reference, reference)?;
        let mut candidates = Vec::new();
        for roundings in roundings()? {
            let mut reader = Reader::new(source, self.activations)?;
            reader.roundings = roundings;
            candidates.push(load(reader)?);
        }
        self.measure(reference, &candidates, monitor)
    }

    fn check(&self, reference: &dyn Runner, candidate: &dyn Runner) -> Result<()> {
        ensure!(self.windows > 0, InvalidArgument, "evaluating needs at least one window");
        ensure!(self.window_len > 1, InvalidArgument, "a window needs at least two tokens");
        let sizes = [reference, candidate].map(|runner| runner.outline().vocabulary_len);
        ensure!(
            sizes[0] == sizes[1],
            Shape,
            "the two models have vocabularies of different sizes, {sizes:?}"
        );
        reference.check_head().and(candidate.check_head())
    }

    fn measure(
        &self,
        reference: &dyn Runner,
        candidates: &[Box<dyn Runner>],
        monitor: &Monitor<'_>,
    ) -> Result<Vec<Score>> {
        let Self { windows, window_len, .. } = *self;
        let tokens = match &self.source {
            Source::Text(text) => text.first_windows(reference.reader(), windows, window_len)?,
            Source::Sampled => {
                let len = self.sampled_len(windows)?;
                let tokenizer = Tokenizer::of(reference.reader()).ok();
                let openings = Openings::new(reference, tokenizer.as_ref());
                sample(reference, &openings, len.div_ceil(WINDOW), SEED, Precision::F32, monitor)?
            }
            Source::Answers { prompts } => {
                return self.measure_answers(reference, candidates, prompts, monitor);
            }
        };
        let windows = tokens.chunks(window_len).take(windows).map(|window| (window, 1..window_len));
        self.score_windows(reference, candidates, &Vec::from_iter(windows), monitor)
    }

    fn sampled_len(&self, windows: usize) -> Result<usize> {
        let len = windows.saturating_mul(self.window_len);
        ensure!(
            len <= MAX_SAMPLED,
            InvalidArgument,
            "too many tokens to sample: {len}, and the limit is {MAX_SAMPLED}; ask for fewer windows"
        );
        Ok(len)
    }

    fn measure_answers(
        &self,
        reference: &dyn Runner,
        candidates: &[Box<dyn Runner>],
        prompts: &Text,
        monitor: &Monitor<'_>,
    ) -> Result<Vec<Score>> {
        let unanswered = unanswered(reference, prompts, [self.windows, self.window_len], SEED)?;
        self.sampled_len(unanswered.len())?;
        let answers_of = |model: &dyn Runner| {
            let mut answers = unanswered.clone();
            model.sample(&mut answers, Precision::F32, monitor).map(|()| answers)
        };
        let mut answers = answers_of(reference)?;
        let [unended_original, looping_original] = failures(&answers);
        // Answers of about one length waste least on padding.
        answers.sort_by_key(|answer| answer.tokens.len());
        let windows =
            answers.iter().map(|each| (&*each.tokens, each.prompt_len..each.tokens.len()));
        let mut scores =
            self.score_windows(reference, candidates, &Vec::from_iter(windows), monitor)?;
        for (score, candidate) in scores.iter_mut().zip(candidates) {
            let [unended, looping] = failures(&answers_of(&**candidate)?);
            let count = answers.len();
            score.answers =
                Some(AnswerCounts { count, unended_original, unended, looping_original, looping });
        }
        Ok(scores)
    }

    fn score_windows(
        &self,
        reference: &dyn Runner,
        candidates: &[Box<dyn Runner>],
        windows: &[Window<'_>],
        monitor: &Monitor<'_>,
    ) -> Result<Vec<Score>> {
        let batches = windows.chunks((BATCH_LEN / self.window_len).max(1));
        let runners = candidates.iter().map(Box::as_ref).chain([reference]);
        let steps = 1 + runners.map(|runner| runner.outline().layers).sum::<usize>();
        monitor.start("evaluating", (batches.len() * steps) as u64)?;

        let mut measures: Vec<_> = candidates.iter().map(|_| Vec::new()).collect();
        for batch in batches {
            let len = batch.iter().map(|(tokens, _)| tokens.len()).max().unwrap_or_default();
            let padded = batch.iter().flat_map(|(tokens, _)| tokens.iter().cycle().take(len));
            let tokens: Vec<_> = padded.copied().collect();
            let all = compare(reference, candidates, &tokens, len, monitor)?;
            for (measures, comparisons) in measures.iter_mut().zip(all) {
                for (window, (_, predicted)) in comparisons.chunks(len).zip(batch) {
                    measures.extend(predicted.clone().map(|at| window[at - 1].measures()));
                }
            }
        }
        measures.iter().map(|measures| Score::of(measures)).collect()
    }
}

/// Compares each candidate's prediction with the reference's, at every position of a batch.
fn compare<'a>(
    reference: &'a dyn Runner,
    candidates: &'a [Box<dyn Runner>],
    tokens: &[u32],
    window_len: usize,
    monitor: &'a Monitor<'_>,
) -> Result<Vec<Vec<Divergence>>> {
    let reference = reference.predict(tokens, window_len, monitor)?;
    let candidates =
        candidates.iter().map(|candidate| candidate.predict(tokens, window_len, monitor));
    let mut candidates = candidates.collect::<Result<Vec<_>>>()?;
    let following = tokens.iter().cycle().skip(1).take(tokens.len());
    let mut all =
        vec![following.copied().map(Divergence::new).collect::<Vec<_>>(); candidates.len()];
    for tile in reference {
        let Tile { first_token, first_id, logits: expected } = tile?;
        for (tiles, comparisons) in candidates.iter_mut().zip(&mut all) {
            let mut logits = tiles.next().expect("all have the same tiles")?.logits;
            let each =
                logits.values.par_chunks_mut(expected.rows()).zip(&mut comparisons[first_token..]);
            each.enumerate().for_each(|(token, (logits, comparison))| {
                comparison.add(first_id, [&mut expected.column(token).to_vec(), logits]);
            });
        }
    }
    monitor.advance(1).map(|()| all)
}

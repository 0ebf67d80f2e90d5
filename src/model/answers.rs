//! Evaluating on answers: the prompts as a model is to answer them, and how often its answers fail to
//! end or fall into a loop. A quantized model can do either far more often at an equal KL divergence.

use std::collections::HashMap;
use std::sync::Arc;

use super::runner::Runner;
use super::sampling::{Passage, Random};
use super::text::{Template, Text, Tokenizer};
use crate::error::{Result, ensure, error};

/// What reasoning models are commonly run at. At 1, chance breaks most loops.
const TEMPERATURE: f32 = 0.6;
/// An answer loops if it has the same run of so many tokens so many times.
const LOOP_LEN: usize = 32;
const LOOP_TURNS: usize = 3;

/// The answers to the first `count` of the `prompts`, yet to be sampled. Each has at most `window_len`
/// tokens with its prompt. Every model that is given a copy draws by the same random numbers.
pub(super) fn unanswered(
    reference: &dyn Runner,
    prompts: &Text,
    [count, window_len]: [usize; 2],
    seed: u64,
) -> Result<Vec<Passage>> {
    let model = reference.reader();
    let (tokenizer, template) = (Tokenizer::of(model)?, Template::of(model)?);
    let mut stops: Vec<_> = model.stop_ids()?.into_iter().map(|id| id as u32).collect();
    let settings = model.tokenizer_settings()?;
    if let [stop] = tokenizer.encode(settings.special_token("eos").unwrap_or_default())?[..] {
        stops.push(stop);
    }
    let stops = Arc::<[_]>::from(stops);
    // A template writes the start token itself.
    let prefix = tokenizer.prefix().filter(|_| template.is_none());

    let begin = |(index, prompt): (usize, String)| {
        let tokens: Vec<_> = prefix.into_iter().chain(tokenizer.encode(&prompt)?).collect();
        let (number, len) = (index + 1, tokens.len());
        ensure!(len > 0, InvalidArgument, "prompt {number} has no tokens");
        ensure!(
            len < window_len,
            InvalidArgument,
            "prompt {number} has {len} tokens with any chat template, and leaves no room for an answer in a window of {window_len}; use longer windows"
        );
        let random = Random::new(seed, index);
        Ok(Passage::answer(tokens, window_len, (stops.clone(), TEMPERATURE), random))
    };
    let rendered = prompts.prompts(count, template.as_ref())?;
    prompts.locate(match rendered.is_empty() {
        true => Err(error!(InvalidArgument, "there are no prompts to answer")),
        false => rendered.into_iter().enumerate().map(begin).collect(),
    })
}

/// The numbers of answers that have not ended, and of those that loop.
pub(super) fn failures(answers: &[Passage]) -> [usize; 2] {
    let unended = answers.iter().filter(|answer| !answer.has_stopped());
    let looping = answers.iter().filter(|answer| loops(&answer.tokens[answer.prompt_len..]));
    [unended.count(), looping.count()]
}

fn loops(tokens: &[u32]) -> bool {
    let mut counts = HashMap::<_, usize>::new();
    tokens.windows(LOOP_LEN).for_each(|run| *counts.entry(run).or_default() += 1);
    counts.into_values().any(|count| count >= LOOP_TURNS)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn saying_a_thing_twice_is_no_loop_and_three_times_is() {
        let repeated = |len: u32, times: usize| Vec::from_iter(0..len).repeat(times);
        assert!(!loops(&repeated(100, 2)) && loops(&repeated(100, 3)));
        assert!(!loops(&repeated(1, 20)) && loops(&repeated(1, 40)) && loops(&repeated(5, 10)));
    }
}

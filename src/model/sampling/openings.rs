//! The prompts that start the passages which a model samples for calibration or evaluation.
//!
//! Left to itself, a model writes much the same kind of text in most passages, and which other
//! kinds turn up is luck. Set phrases lead it into the kinds that people give to models. A model
//! with a chat template mostly answers questions, since that is what it will do.

use super::PASSAGE_LEN;
use super::questions::FOR_CALIBRATION;
use crate::model::runner::{Outline, Runner};
use crate::model::text::{Template, Tokenizer};

/// Prompts for many kinds of text, interleaved so that even a few passages cover several kinds.
const PHRASES: [&str; 32] = [
    "import os\nimport sys\n\n\ndef",
    "Chapter 3\n\n\"Where have you been?\" she",
    "Syntax\n======\n\nThe",
    "Problem 4. Let $x$ be",
    "User: Can you help me with",
    "#include <stdio.h>\n\nstatic",
    "# Getting started\n\nTo install",
    "Die Geschichte der",
    "Officials said on Tuesday that",
    "{\n  \"name\": \"",
    "NAME\n       The command",
    "Abstract\n\nWe propose",
    "class Node:\n    \"\"\"",
    "我们今天要讨论的是",
    "Q: Why does my function return",
    "Ingredients:\n- 2",
    "export async function",
    "3.2. Reference\n\nThis method is called when",
    "La ciudad de",
    "| Year | Name | Total |\n|",
    "Section 12. The parties agree that",
    "Step 1: First, we calculate",
    "For example:\n\n```python\n",
    "Hi everyone, I've been",
    "public class",
    "Le gouvernement a",
    "The patient was a",
    "Parameters\n----------\n",
    "SELECT",
    "\\section{Introduction}\n",
    "<!DOCTYPE html>\n<html",
    "В этой статье",
];

/// It stands in for a template's own, which may be longer than a passage.
const SYSTEM_PROMPT: &str = "You are a helpful assistant.";

/// The tokenized prompts of one model.
#[derive(Clone, Debug)]
pub(in crate::model) struct Openings {
    /// The token (usually BOS) that the tokenizer puts before every text.
    prefix: Option<u32>,
    /// The tokens that came before a document in training.
    boundary: Vec<u32>,
    phrases: Vec<Vec<u32>>,
    /// Questions in the chat template, up to where the answer or its thinking begins.
    questions: Vec<Vec<u32>>,
    vocabulary_len: usize,
}

impl Openings {
    /// Tokenizes the prompts. Those that cannot be rendered or encoded, as without a tokenizer, are
    /// left out.
    pub fn new(model: &dyn Runner, tokenizer: Option<&Tokenizer>) -> Self {
        let Outline { bos_token: start, vocabulary_len, .. } = model.outline();
        let Some(tokenizer) = tokenizer else {
            let boundary = Vec::from_iter(start);
            let (phrases, questions) = Default::default();
            return Self { prefix: start, boundary, phrases, questions, vocabulary_len };
        };
        let encode = |text: &str| {
            let mut tokens = tokenizer.encode(text).unwrap_or_default();
            tokens.retain(|&token| (token as usize) < vocabulary_len);
            tokens
        };
        let prefix = tokenizer.prefix().filter(|&token| (token as usize) < vocabulary_len);
        // A start token that the tokenizer never adds only stood between documents. As the very
        // first token, it leaves some models without an attention sink, and they write nonsense.
        let mut boundary = if prefix.is_some() { Vec::new() } else { encode(".") };
        boundary.extend(prefix.or(start));

        let template = Template::of(model.reader()).ok().flatten();
        let ask = |(index, question): (usize, &str)| {
            // Thinking outlasts a passage, so only with it turned off are there answers too.
            let thinks = index % 3 != 1;
            let mut systems = [None, Some(SYSTEM_PROMPT)];
            systems.rotate_left(index % 2);
            let render = |system| template.as_ref()?.ask(system, question, Some(thinks)).ok();
            let mut prompts = systems.into_iter().filter_map(render).map(|text| encode(&text));
            prompts.find(|tokens| (1..=PASSAGE_LEN * 3 / 4).contains(&tokens.len()))
        };
        let questions = FOR_CALIBRATION.into_iter().enumerate().filter_map(ask).collect();
        Self { prefix, boundary, phrases: PHRASES.map(encode).into(), questions, vocabulary_len }
    }

    /// The prompt of passage `index`. With a chat template, two in three are questions.
    pub fn of_passage(&self, index: usize, chance: f64) -> Vec<u32> {
        match (self.questions.len(), index % 3) {
            (0, _) => self.of_document(index, chance),
            (_, 2) => self.of_document(index / 3, chance),
            (len, _) => self.questions[(index - index / 3) % len].clone(),
        }
    }

    /// Every other document starts with a phrase. Two thirds of the rest start as one does in
    /// training, and the others with a token that `chance`, in `[0, 1)`, picks.
    fn of_document(&self, index: usize, chance: f64) -> Vec<u32> {
        let turn = index / 2;
        let has_phrase = index % 2 == 1;
        let phrase = self.phrases.get(turn % PHRASES.len()).filter(|phrase| !phrase.is_empty());
        if let Some(phrase) = phrase.filter(|_| has_phrase) {
            return self.prefix.iter().chain(phrase).copied().collect();
        }
        if turn % 3 < 2 && !self.boundary.is_empty() {
            return self.boundary.clone();
        }
        self.prefix.into_iter().chain([(chance * self.vocabulary_len as f64) as u32]).collect()
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::model::network::Network;

    /// The `bos_token_id` of the fixture's config.
    const START: u32 = 1;

    fn copy_of_fixture() -> tempfile::TempDir {
        let folder = tempfile::tempdir().unwrap();
        for name in ["config.json", "model.safetensors", "tokenizer.json"] {
            let copy = folder.path().join(name);
            std::fs::copy(format!("fixtures/models/llama/{name}"), copy).unwrap();
        }
        folder
    }

    fn openings_with(post_processor: Value) -> Vec<Vec<u32>> {
        let folder = copy_of_fixture();
        let text = std::fs::read(folder.path().join("tokenizer.json")).unwrap();
        let mut tokenizer: Value = serde_json::from_slice(&text).unwrap();
        tokenizer["post_processor"] = post_processor;
        std::fs::write(folder.path().join("tokenizer.json"), tokenizer.to_string()).unwrap();

        let model = Network::at(folder.path());
        let openings = Openings::new(&model, Some(&Tokenizer::of(model.reader()).unwrap()));
        (0..12).map(|index| openings.of_passage(index, 0.5)).collect()
    }

    #[test]
    fn the_start_token_comes_first_only_if_the_tokenizer_puts_it_there() {
        let bare = openings_with(Value::Null);
        assert!(bare.iter().all(|tokens| tokens[0] != START), "{bare:?}");
        assert_eq!(bare.iter().filter(|tokens| tokens[1..] == [START]).count(), 4);

        let adds = json!({"type": "BertProcessing", "cls": ["<s>", START], "sep": ["</s>", 2]});
        let prefixed = openings_with(adds);
        assert!(prefixed.iter().all(|tokens| tokens[0] == START), "{prefixed:?}");
        assert_eq!(prefixed.iter().filter(|tokens| tokens.len() == 1).count(), 4);
        assert_eq!(prefixed[1][1..], bare[1]);
    }

    #[test]
    fn a_chat_model_is_asked_questions_with_thinking_and_without_a_long_system_prompt() {
        let folder = copy_of_fixture();
        let template = "{% if messages[0].role != 'system' %}{{ 'Be good. ' * 99 }}{% endif %}\
            {{ messages[-1].content }}{% if add_generation_prompt %}\
            {{ ' Hm' if enable_thinking else ' So' }}{% endif %}";
        std::fs::write(folder.path().join("chat_template.jinja"), template).unwrap();
        let model = Network::at(folder.path());
        let tokenizer = Tokenizer::of(model.reader()).unwrap();
        let openings = Openings::new(&model, Some(&tokenizer));
        for (index, question, start) in [(0, 0, " Hm"), (1, 1, " So"), (3, 2, " Hm")] {
            let prompt = tokenizer.encode(&format!("{}{start}", FOR_CALIBRATION[question]));
            assert_eq!(openings.of_passage(index, 0.5), prompt.unwrap());
        }
        assert_eq!(openings.of_passage(5, 0.5), tokenizer.encode(PHRASES[0]).unwrap());
    }

    #[test]
    fn the_tokenizer_knows_the_start_token_better_than_the_config() {
        let adds = json!({"type": "BertProcessing", "cls": ["<s>", 7], "sep": ["</s>", 2]});
        assert!(openings_with(adds).iter().all(|tokens| tokens[0] == 7));
    }
}

//! The first words of the passages that a model samples.
//!
//! Left to itself, a model writes much the same kind of text in most passages, and which other
//! kinds turn up is luck. These lead it into the kinds that people give to models.

use crate::model::text::Tokenizer;
use crate::model::weights::Weights;

/// Kinds take turns, so that a few passages cover them too.
const OPENINGS: [&str; 32] = [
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

/// Those that the model has tokens for. Sampling also works without a tokenizer, and so with none.
pub(super) fn openings(model: &Weights<'_>) -> Vec<Vec<u32>> {
    let Ok(tokenizer) = Tokenizer::of(model) else { return Vec::new() };
    let is_known = |&token: &u32| (token as usize) < model.architecture.vocabulary_len;
    let encoded = OPENINGS.iter().filter_map(|opening| tokenizer.encode(opening).ok());
    encoded.filter(|tokens| !tokens.is_empty() && tokens.iter().all(is_known)).collect()
}

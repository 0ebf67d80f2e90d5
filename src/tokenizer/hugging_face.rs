//! Reads a Hugging Face `tokenizer.json` (byte-level or SentencePiece-style BPE) for conversion to
//! GGUF, and notes where llama.cpp would tokenize differently.

use std::collections::HashMap;
use std::path::Path;

use serde::Deserialize;
use serde_json::Value;

use super::added_tokens::AddedToken;
use super::pre_tokenizer::{PreTokenizer, WordRule};
use super::{Algorithm, Kind, SPACE, Token, UNSTRIPPED, Vocabulary};
use crate::checkpoint::discover::json::read_json;
use crate::checkpoint::discover::names::MAX_TOKENIZER;
use crate::error::{Result, ensure, error};
use crate::family::Config;

#[derive(Deserialize)]
struct Tokenizer {
    model: Bpe,
    #[serde(default)]
    added_tokens: Vec<AddedToken>,
    #[serde(default)]
    normalizer: Value,
    #[serde(default)]
    pre_tokenizer: Value,
    #[serde(default)]
    post_processor: Value,
}

#[derive(Deserialize)]
struct Bpe {
    vocab: HashMap<String, usize>,
    merges: Vec<Merge>,
    unk_token: Option<String>,
    #[serde(default)]
    byte_fallback: bool,
    #[serde(default)]
    ignore_merges: bool,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Merge {
    Joined(String),
    Pair([String; 2]),
}

pub(super) fn read(path: &Path, settings: &Config) -> Result<Vocabulary> {
    let mut tokenizer: Tokenizer = read_json(path, MAX_TOKENIZER)?;
    tokenizer.add_declared_tokens(settings);
    let mut differences = Vec::new();
    let algorithm = match WordRule::of(steps(&tokenizer.pre_tokenizer, "pretokenizers")) {
        Some(words) => tokenizer.byte_level_algorithm(words, &mut differences),
        None => tokenizer.sentencepiece_algorithm(&mut differences),
    };
    let algorithm = algorithm.ok_or_else(|| {
        let known = PreTokenizer::listed();
        error!(
            Unsupported,
            "the tokenizer is neither SentencePiece's BPE nor a byte-level BPE of a known kind ({known})"
        )
    })?;
    let strips_after_specials = tokenizer.strips_as_llama_cpp_can();
    let has_whitespace_rule = |token: &AddedToken| {
        token.lstrip || token.single_word || token.rstrip && !strips_after_specials
    };
    if tokenizer.added_tokens.iter().any(has_whitespace_rule) {
        differences.push("the white space around some special tokens");
    }
    let [first, last] = tokenizer.tokens_around_text()?;
    let tokens = tokenizer.tokens(matches!(algorithm, Algorithm::Pieces { .. }));
    Ok(Vocabulary { tokens, algorithm, first, last, strips_after_specials, differences })
}

impl Tokenizer {
    fn add_declared_tokens(&mut self, settings: &Config) {
        let Self { added_tokens: added, model, .. } = self;
        let mut places: HashMap<_, _> =
            added.iter().map(|token| token.content.clone()).zip(0..).collect();
        let mut free_ids = added
            .iter()
            .map(|token| token.id.saturating_add(1))
            .fold(model.vocab.len(), usize::max)..usize::MAX;
        for token in AddedToken::declared_in(settings, |text| places.contains_key(text)) {
            let place = *places.entry(token.content.clone()).or_insert(added.len());
            if let Some(known) = added.get_mut(place) {
                *known = AddedToken { id: known.id, ..token };
            } else {
                let id = model.vocab.get(&token.content).copied().or_else(|| free_ids.next());
                added.extend(id.map(|id| AddedToken { id, ..token }));
            }
        }
    }

    fn byte_level_algorithm(
        &self,
        words: WordRule<'_>,
        differences: &mut Vec<&str>,
    ) -> Option<Algorithm> {
        let composes = match steps(&self.normalizer, "normalizers") {
            [] => false,
            [only] if only["type"] == "NFC" => true,
            _ => return None,
        };
        differences.extend(composes.then_some("text that is not in Unicode's composed form"));
        let pre_tokenizer = PreTokenizer::find(words, self.model.ignore_merges, composes)?;
        differences.extend(pre_tokenizer.differences);
        let merges = self.model.merges.iter().map(|merge| merge.joined_by(" ")).collect();
        Some(Algorithm::Bytes { pre_tokenizer: pre_tokenizer.names[0], merges })
    }

    fn sentencepiece_algorithm(&self, differences: &mut Vec<&str>) -> Option<Algorithm> {
        let space = SPACE.to_string();
        let replaces = |step: &Value| step["pattern"]["String"] == " " && step["content"] == space;
        let mut splits = steps(&self.pre_tokenizer, "pretokenizers");
        // Gemma splits at spaces once none is left.
        if matches!(splits, [split] if split["type"] == "Split" && split["pattern"]["String"] == " ")
        {
            splits = &[];
        }
        let adds_space = match (steps(&self.normalizer, "normalizers"), splits) {
            ([replace], []) if replaces(replace) => false,
            ([prepend, replace], []) if prepend["prepend"] == space && replaces(replace) => {
                if self.added_tokens.iter().any(|token| token.normalized) {
                    differences.push("the spaces around some special tokens");
                }
                true
            }
            ([], [metaspace]) if metaspace["replacement"] == space => {
                self.metaspace(metaspace, differences)
            }
            _ => return None,
        };
        self.model.byte_fallback.then_some(Algorithm::Pieces { adds_space })
    }

    /// Whether a Metaspace step adds a prefix space. llama.cpp then adds one to every stretch of
    /// ordinary text.
    fn metaspace(&self, step: &Value, differences: &mut Vec<&str>) -> bool {
        let has_inner_space = |text: &String| text.chars().skip(1).any(|c| c == SPACE);
        if step["split"] != false && self.model.vocab.keys().any(has_inner_space) {
            differences.push("runs of spaces");
        }
        let adds_space = step["prepend_scheme"] != "never" && step["add_prefix_space"] != false;
        if adds_space {
            differences.push(match step["prepend_scheme"] == "first" {
                true => "a space at the start, or the text right after a special token,",
                false => "a space at the start, or right after a special token,",
            });
        }
        adds_space
    }

    fn strips_as_llama_cpp_can(&self) -> bool {
        let has = |text: &str| self.added_tokens.iter().any(|token| token.content == text);
        let agrees = |token: &AddedToken| token.rstrip != UNSTRIPPED.contains(&&*token.content);
        UNSTRIPPED.into_iter().chain(["</s>"]).all(has) && self.added_tokens.iter().all(agrees)
    }

    fn tokens(&self, are_pieces: bool) -> Vec<(usize, Token)> {
        let mut ranks = HashMap::new();
        for (rank, merge) in self.model.merges.iter().enumerate().filter(|_| are_pieces) {
            ranks.entry(merge.joined_by("")).or_insert(rank);
        }
        let token = |text: &String, kind| {
            let is_unknown = are_pieces && self.model.unk_token.as_ref() == Some(text);
            let score = -(*ranks.get(text).unwrap_or(&self.model.merges.len()) as f32);
            Token { text: text.clone(), kind: if is_unknown { Kind::Unknown } else { kind }, score }
        };
        let ordinary = self.model.vocab.iter().map(|(text, &id)| {
            (id, token(text, if are_pieces && is_byte(text) { Kind::Byte } else { Kind::Normal }))
        });
        // llama.cpp would print an added token's spaces as they are written.
        let is_spaced_piece = |added: &AddedToken| {
            are_pieces
                && !added.special
                && added.content.contains(SPACE)
                && ranks.contains_key(&added.content)
        };
        let added = self
            .added_tokens
            .iter()
            .filter(|added| !(is_spaced_piece(added) || are_pieces && is_byte(&added.content)));
        let added = added.map(|added| {
            let kind = if added.special { Kind::Control } else { Kind::UserDefined };
            (added.id, token(&added.content, kind))
        });
        let mut tokens: Vec<_> = ordinary.collect();
        // The order of a map must not decide between two tokens that claim one id.
        tokens.sort_unstable_by(|(id, token), (other_id, other)| {
            id.cmp(other_id).then(token.text.cmp(&other.text))
        });
        tokens.extend(added);
        tokens
    }

    /// The tokens that the post-processor adds before and after a text (BOS and EOS). Like
    /// transformers, this takes no notice of `add_bos_token` and `add_eos_token` in the settings
    /// beside the file.
    fn tokens_around_text(&self) -> Result<[Option<usize>; 2]> {
        let mut sides = [Vec::new(), Vec::new()];
        for step in steps(&self.post_processor, "processors") {
            let mut side = 0;
            for piece in step["single"].as_array().into_iter().flatten() {
                let Some(name) = piece["SpecialToken"]["id"].as_str() else {
                    side = 1;
                    continue;
                };
                sides[side]
                    .extend(step["special_tokens"][name]["ids"].as_array().into_iter().flatten());
            }
            // The processors of BERT and RoBERTa have no template.
            for (side, key) in sides.iter_mut().zip(["cls", "sep"]) {
                side.extend(step[key].get(1));
            }
        }
        let is_single = sides.iter().all(|ids| ids.len() <= 1);
        ensure!(
            is_single,
            Unsupported,
            "adds several tokens to one end of a text, but llama.cpp can add only one"
        );
        Ok(sides.map(|ids| ids.first().and_then(|id| id.as_u64()).map(|id| id as usize)))
    }
}

impl Merge {
    fn joined_by(&self, separator: &str) -> String {
        match self {
            Self::Joined(joined) => joined.replacen(' ', separator, 1),
            Self::Pair(pair) => pair.join(separator),
        }
    }
}

/// Whether a piece stands for a byte, as `<0x0A>` does.
fn is_byte(text: &str) -> bool {
    let digits = text.strip_prefix("<0x").and_then(|rest| rest.strip_suffix('>'));
    digits.is_some_and(|digits| digits.len() == 2 && u8::from_str_radix(digits, 16).is_ok())
}

/// The steps of a sequence, a lone step, or none.
fn steps<'a>(stage: &'a Value, key: &str) -> &'a [Value] {
    match stage[key].as_array() {
        Some(steps) => steps,
        None if stage.is_null() => &[],
        None => std::slice::from_ref(stage),
    }
}

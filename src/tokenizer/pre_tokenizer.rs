//! Pre-tokenizers of byte-level BPE: the regular expressions that split text into words, with their
//! names in GGUF's `tokenizer.ggml.pre`.
//!
//! llama.cpp knows them by name only, and a wrong name still runs.

use serde_json::{Value, json};

pub(super) struct PreTokenizer {
    /// llama.cpp's names for the pre-tokenizer. The first is the one that is written.
    pub names: &'static [&'static str],
    pub words: WordRule<'static>,
    /// A word that is a token is taken whole, whatever the merges would make of it.
    pub ignores_merges: bool,
    /// The tokenizers of this kind apply NFC normalization first, which llama.cpp does not.
    pub composes: bool,
    /// The kinds of text that llama.cpp's version of the pattern cuts elsewhere.
    pub differences: &'static [&'static str],
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum WordRule<'a> {
    Gpt2,
    /// GPT-2's pattern, with each digit split off.
    Gpt2Digits,
    Matches(&'a str),
    /// Each pattern splits the words that the one before has left.
    InTurn([&'a str; 3]),
}

const LLAMA_3: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const QWEN_2: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const TEKKEN: &str = r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const GPT_4O: &str = r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+";

const QWEN_3_5: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const KIMI: &str = r"[\p{Han}]+|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const DEEPSEEK: [&str; 3] = [
    r"\p{N}{1,3}",
    "[\u{4e00}-\u{9fa5}\u{3040}-\u{309f}\u{30a0}-\u{30ff}]+",
    "[!\"#$%&'()*+,\\-./:;<=>?@\\[\\\\\\]^_`{|}~][A-Za-z]+|[^\r\n\\p{L}\\p{P}\\p{S}]?[\\p{L}\\p{M}]+| ?[\\p{P}\\p{S}]+[\r\n]*|\\s*[\r\n]+|\\s+(?!\\S)|\\s+",
];

const MARKS: &[&str] = &["the combining marks of scripts such as Hindi's, as of build b9222,"];

const USUAL: PreTokenizer = PreTokenizer {
    names: &[],
    words: WordRule::Gpt2,
    ignores_merges: false,
    composes: false,
    differences: &[],
};

pub(super) const KIMI_K2: PreTokenizer = PreTokenizer {
    names: &["kimi-k2"],
    words: WordRule::Matches(KIMI),
    differences: MARKS,
    ..USUAL
};

pub(super) const PRE_TOKENIZERS: &[PreTokenizer] = &[
    PreTokenizer { names: &["gpt-2", "granite-docling"], ..USUAL },
    PreTokenizer { names: &["olmo"], composes: true, ..USUAL },
    KIMI_K2,
    PreTokenizer { names: &["deepseek-v3"], words: WordRule::InTurn(DEEPSEEK), ..USUAL },
    PreTokenizer {
        names: &["qwen35"],
        words: WordRule::Matches(QWEN_3_5),
        composes: true,
        ..USUAL
    },
    PreTokenizer {
        names: &["smollm", "refact", "starcoder"],
        words: WordRule::Gpt2Digits,
        ..USUAL
    },
    PreTokenizer {
        names: &["llama-bpe", "llama3", "llama-v3", "lfm2", "glm4"],
        words: WordRule::Matches(LLAMA_3),
        ignores_merges: true,
        ..USUAL
    },
    PreTokenizer { names: &["dbrx", "smaug-bpe"], words: WordRule::Matches(LLAMA_3), ..USUAL },
    PreTokenizer {
        names: &["qwen2", "deepseek-r1-qwen"],
        words: WordRule::Matches(QWEN_2),
        composes: true,
        ..USUAL
    },
    PreTokenizer {
        names: &["tekken", "pixtral"],
        words: WordRule::Matches(TEKKEN),
        ignores_merges: true,
        differences: MARKS,
        ..USUAL
    },
    PreTokenizer {
        names: &["gpt-4o"],
        words: WordRule::Matches(GPT_4O),
        differences: MARKS,
        ..USUAL
    },
    PreTokenizer {
        names: &["minimax-m2"],
        words: WordRule::Matches(GPT_4O),
        composes: true,
        differences: MARKS,
        ..USUAL
    },
];

impl PreTokenizer {
    /// The pre-tokenizer with this rule. `ignores_merges` changes nothing where merges can make
    /// every token, as they usually can, so it only decides between two that find the same words.
    pub fn find(
        words: WordRule<'_>,
        ignores_merges: bool,
        composes: bool,
    ) -> Option<&'static Self> {
        let alike = PRE_TOKENIZERS.iter().filter(|pre_tokenizer| pre_tokenizer.words == words);
        alike.min_by_key(|one| (one.ignores_merges != ignores_merges, one.composes != composes))
    }

    /// The names, for a message.
    pub fn listed() -> String {
        PRE_TOKENIZERS
            .iter()
            .map(|pre_tokenizer| pre_tokenizer.names[0])
            .collect::<Vec<_>>()
            .join(", ")
    }
}

impl<'a> WordRule<'a> {
    /// Recognizes the rule from the steps of a `pre_tokenizer` in `tokenizer.json`.
    pub fn of(steps: &'a [Value]) -> Option<Self> {
        let (bytes, before) = steps.split_last()?;
        if bytes["type"] != "ByteLevel" || bytes["add_prefix_space"] == true {
            return None;
        }
        let pattern = |step: &'a Value| {
            let keeps_matches = step["behavior"] == "Isolated"
                || step["behavior"] == "Removed" && step["invert"] == true;
            step["pattern"]["Regex"]
                .as_str()
                .filter(|_| keeps_matches && bytes["use_regex"] == false)
        };
        match before {
            [first, second, third] => {
                Some(Self::InTurn([pattern(first)?, pattern(second)?, pattern(third)?]))
            }
            [split] if bytes["use_regex"] == false => pattern(split).map(Self::Matches),
            _ if bytes["use_regex"] == false => None,
            [] => Some(Self::Gpt2),
            [digits] if digits["individual_digits"] == true => Some(Self::Gpt2Digits),
            _ => None,
        }
    }

    /// The inverse of [`of`](Self::of).
    pub fn steps(self) -> Value {
        let bytes = |splits| json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true, "use_regex": splits});
        let split = |pattern| json!({"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": false});
        match self {
            Self::Gpt2 => json!([bytes(true)]),
            Self::Gpt2Digits => json!([{"type": "Digits", "individual_digits": true}, bytes(true)]),
            Self::Matches(pattern) => json!([split(pattern), bytes(false)]),
            Self::InTurn(patterns) => {
                patterns.map(split).into_iter().chain([bytes(false)]).collect()
            }
        }
    }
}

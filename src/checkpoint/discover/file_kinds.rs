//! What a file in a model's folder is for, as far as its path tells.

use std::path::Path;

use super::names::{
    GENERATION_FILE, MODELOPT_CONFIG_FILE, MODULES_FILE, PIPELINE_FILE, TOKENIZER_FILE,
    TOKENIZER_SETTINGS_FILE, is_named_as_copy,
};
use super::paths::{file_name, has_extension};
use crate::family::CONFIG_FILE;

/// What loaders read beside the weights and the tokenizer.
#[rustfmt::skip]
const SETTINGS_FILES: [&str; 9] = [
    CONFIG_FILE, MODELOPT_CONFIG_FILE, GENERATION_FILE, "params.json", MODULES_FILE,
    PIPELINE_FILE, "preprocessor_config.json", "processor_config.json",
    "video_preprocessor_config.json",
];
/// A tokenizer has one of these at least.
#[rustfmt::skip]
pub(crate) const VOCABULARY_FILES: [&str; 7] = [
    TOKENIZER_FILE, "vocab.json", "vocab.txt", "tokenizer.model", "spiece.model",
    "sentencepiece.bpe.model", "tekken.json",
];
#[rustfmt::skip]
const OTHER_TOKENIZER_FILES: [&str; 6] = [
    TOKENIZER_SETTINGS_FILE, "special_tokens_map.json", "added_tokens.json", "merges.txt",
    "chat_template.jinja", "chat_template.json",
];
/// Folders in which repositories keep the weights for other runtimes.
const COPY_FOLDERS: [&str; 5] = ["original", "onnx", "openvino", "coreml", "metal"];
const COPY_EXTENSIONS: [&str; 8] =
    ["ckpt", "gguf", "h5", "msgpack", "onnx", "onnx_data", "ot", "tflite"];
/// Files of tensors, which may be a part of the model, such as a head or a speaker's voice.
const TENSOR_EXTENSIONS: [&str; 5] = ["bin", "pt", "pth", "safetensors", "sft"];
const TOKENIZER_EXTENSIONS: [&str; 6] = ["jinja", "model", "spm", "tiktoken", "codes", "bpe"];
const DATA_EXTENSIONS: [&str; 6] = ["jsonl", "ndjson", "parquet", "arrow", "log", "out"];
const DOCUMENT_EXTENSIONS: [&str; 5] = ["md", "pdf", "rst", "html", "docx"];
const IMAGE_EXTENSIONS: [&str; 6] = ["png", "jpg", "jpeg", "gif", "svg", "webp"];

/// Words in the names of what training, evaluation and their launchers leave behind.
#[rustfmt::skip]
const RUN_WORDS: &[&str] = &[
    "checkpoint", "checkpoints", "step", "epoch", "best", "last", "backup", "optimizer", "optim",
    "rng", "scaler", "states", "trainer", "train", "training", "finetune", "sft", "dpo", "args",
    "log", "logs", "run", "runs", "wandb", "mlruns", "tensorboard", "eval", "results", "ds",
    "deepspeed", "fsdp", "accelerate", "data", "dataset", "calib", "calibration", "cache",
    "pycache", "venv", "secret", "secrets", "credentials",
];
#[rustfmt::skip]
const LEGAL_WORDS: [&str; 12] = [
    "readme", "license", "licence", "licenses", "copying", "copyright", "notice", "notices",
    "policy", "terms", "citation", "attribution",
];
const PRIVATE_WORDS: [&str; 4] = ["key", "internal", "private", "confidential"];
/// How the names of settings and of vocabularies in JSON end.
const SETTINGS_WORDS: [&str; 7] =
    ["config", "configuration", "vocab", "tokenizer", "normalizer", "template", "stats"];
/// How the names of the Python files start that loaders import.
#[rustfmt::skip]
const CODE_WORDS: [&str; 10] = [
    "modeling", "modular", "configuration", "tokenization", "processing", "image", "video",
    "feature", "pipeline", "handler",
];

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum FileKind {
    /// A loader reads it, or it is the card or a licence.
    Needed,
    /// It is needed if the card links to it.
    Illustration,
    /// It is needed if the model's settings name its folder.
    OfFolder,
    /// It is needed if the model's settings or code name it.
    Unknown,
    /// A hidden file, a second copy of the weights, or what a run has left.
    Unwanted,
}

impl FileKind {
    /// `relative` is a path within the folder of one model.
    pub fn of(relative: &Path) -> Self {
        let has = |extensions: &[&str]| extensions.iter().any(|own| has_extension(relative, own));
        let name = file_name(relative);
        let words = words_of(&name);
        let is_among =
            |word: Option<&String>, known: &[&str]| word.is_some_and(|own| known.contains(&&**own));
        let is_text = has(&DOCUMENT_EXTENSIONS) || has(&["txt", "cff", "bib"]);
        let is_legal = (is_text || relative.extension().is_none())
            && words_of(&relative.to_string_lossy())
                .iter()
                .any(|own| LEGAL_WORDS.contains(&&**own));
        let is_settings = has(&["json"])
            && (is_among(words.last(), &SETTINGS_WORDS) || is_among(words.first(), &["config"]));
        let is_code = has(&["py"])
            && (is_among(words.first(), &CODE_WORDS)
                || name == "__init__.py"
                || relative.starts_with("custom_generate"));

        if name.starts_with('.') || words.iter().any(|own| PRIVATE_WORDS.contains(&&**own)) {
            Self::Unwanted
        } else if is_legal || is_loader_file(relative) || name == "dict.txt" {
            Self::Needed
        } else if has(&IMAGE_EXTENSIONS) || has(&DOCUMENT_EXTENSIONS) {
            Self::Illustration
        } else if is_second_copy(relative) || is_left_by_run(&name) || has(&DATA_EXTENSIONS) {
            Self::Unwanted
        } else if is_settings || is_code || has(&TENSOR_EXTENSIONS) || has(&TOKENIZER_EXTENSIONS) {
            Self::Needed
        } else {
            Self::Unknown
        }
    }
}

/// The runs of letters before the extension, in lower case.
fn words_of(name: &str) -> Vec<String> {
    let stem = name.rsplit_once('.').map_or(name, |(stem, _)| stem).to_lowercase();
    stem.split(|c: char| !c.is_alphabetic()).filter(|w| !w.is_empty()).map(Into::into).collect()
}

/// Whether a file or a folder is named as a run's state, log or data.
pub(crate) fn is_left_by_run(name: &str) -> bool {
    let words = words_of(name);
    // diffusers has a folder of this name.
    words == ["scheduler"] && name.contains('.')
        || words.iter().any(|own| RUN_WORDS.contains(&&**own))
}

pub(crate) fn tokenizer_files() -> impl Iterator<Item = &'static str> {
    VOCABULARY_FILES.into_iter().chain(OTHER_TOKENIZER_FILES)
}

/// What loaders read beside the weights, so that it is a part of the model.
pub(crate) fn loader_files() -> impl Iterator<Item = &'static str> {
    SETTINGS_FILES.into_iter().chain(tokenizer_files())
}

pub(crate) fn is_loader_file(path: &Path) -> bool {
    loader_files().any(|name| path.ends_with(name))
}

/// Whether a file or folder holds a training run's earlier weights, or its optimizer.
pub(crate) fn is_training_state(name: &str) -> bool {
    name == "optimizer.pt"
        || name.strip_prefix("checkpoint-").is_some_and(|step| step.parse::<u64>().is_ok())
}

/// Whether a path within a model's folder looks like the weights in another form or at another step.
pub(crate) fn is_second_copy(relative: &Path) -> bool {
    let has = |extensions: &[&str]| extensions.iter().any(|own| has_extension(relative, own));
    let in_copy_folder = COPY_FOLDERS.iter().any(|folder| relative.starts_with(folder));
    // A subfolder's `model.safetensors` is another module, as in sentence-transformers.
    let at_top = relative.components().count() == 1;
    let is_of_run = relative.iter().any(|part| is_left_by_run(&part.to_string_lossy()));
    has(&COPY_EXTENSIONS)
        || has(&TENSOR_EXTENSIONS)
            && (in_copy_folder || is_of_run || at_top && is_named_as_copy(&file_name(relative)))
}

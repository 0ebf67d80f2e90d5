//! Classifying the files of a model folder by path: configs, tokenizer, licences, copies of the
//! weights, training leftovers. This decides which are copied to an output, replaced or downloaded.

use std::path::Path;

use super::names::{
    GENERATION_FILE, MODELOPT_CONFIG_FILE, MODULES_FILE, PIPELINE_FILE, TOKENIZER_FILE,
    TOKENIZER_SETTINGS_FILE, is_named_as_copy,
};
use super::paths::{file_name, has_extension};
use crate::family::CONFIG_FILE;

/// The config files that loaders read.
#[rustfmt::skip]
const SETTINGS_FILES: [&str; 9] = [
    CONFIG_FILE, MODELOPT_CONFIG_FILE, GENERATION_FILE, "params.json", MODULES_FILE,
    PIPELINE_FILE, "preprocessor_config.json", "processor_config.json",
    "video_preprocessor_config.json",
];
/// Vocabulary files. A tokenizer has at least one.
#[rustfmt::skip]
pub(crate) const VOCABULARY_FILES: [&str; 8] = [
    TOKENIZER_FILE, "vocab.json", "vocab.txt", "tokenizer.model", "spiece.model",
    "sentencepiece.bpe.model", "tekken.json", "tiktoken.model",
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
/// The last words in the names of JSON configs and vocabularies.
const SETTINGS_WORDS: [&str; 7] =
    ["config", "configuration", "vocab", "tokenizer", "normalizer", "template", "stats"];
/// The first words in the names of Python files that loaders import (`trust_remote_code`).
#[rustfmt::skip]
const CODE_WORDS: [&str; 10] = [
    "modeling", "modular", "configuration", "tokenization", "processing", "image", "video",
    "feature", "pipeline", "handler",
];

/// Whether, or on what condition, a side file is copied to the output.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum FileKind {
    /// A file that a loader reads, the model card, or a licence.
    Needed,
    /// An image or document: needed if the model card links to it.
    Illustration,
    /// A file that is needed if the model's configs name its folder.
    NeededWithFolder,
    /// Any other file: needed if the model's configs or code name it.
    Unknown,
    /// A hidden file, a second copy of the weights, or a training run's leftovers.
    Unwanted,
}

impl FileKind {
    /// Classifies a file by its path within the folder of one model.
    pub fn of(relative: &Path) -> Self {
        let has = |extensions: &[&str]| extensions.iter().any(|ext| has_extension(relative, ext));
        let name = file_name(relative);
        let words = words_of(&name);
        let is_among = |word: Option<&String>, known: &[&str]| {
            word.is_some_and(|word| known.contains(&&**word))
        };
        let is_text = has(&DOCUMENT_EXTENSIONS) || has(&["txt", "cff", "bib"]);
        let is_legal = (is_text || relative.extension().is_none())
            && words_of(&relative.to_string_lossy())
                .iter()
                .any(|word| LEGAL_WORDS.contains(&&**word));
        let is_settings = has(&["json"])
            && (is_among(words.last(), &SETTINGS_WORDS) || is_among(words.first(), &["config"]));
        let is_code = has(&["py"])
            && (is_among(words.first(), &CODE_WORDS)
                || name == "__init__.py"
                || relative.starts_with("custom_generate"));

        if name.starts_with('.') || words.iter().any(|word| PRIVATE_WORDS.contains(&&**word)) {
            Self::Unwanted
        } else if is_legal || is_loader_file(relative) || name == "dict.txt" {
            Self::Needed
        } else if has(&IMAGE_EXTENSIONS) || has(&DOCUMENT_EXTENSIONS) {
            Self::Illustration
        } else if is_second_copy(relative) || is_training_artifact(&name) || has(&DATA_EXTENSIONS) {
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

/// Whether a file or folder is named like a training run's state, log or data.
pub(crate) fn is_training_artifact(name: &str) -> bool {
    let words = words_of(name);
    // diffusers has a folder of this name.
    words == ["scheduler"] && name.contains('.')
        || words.iter().any(|word| RUN_WORDS.contains(&&**word))
}

pub(crate) fn tokenizer_files() -> impl Iterator<Item = &'static str> {
    VOCABULARY_FILES.into_iter().chain(OTHER_TOKENIZER_FILES)
}

/// The config and tokenizer files that loaders read, and that are thus part of the model.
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

/// Whether a relative path looks like the weights in another format or from another training step.
pub(crate) fn is_second_copy(relative: &Path) -> bool {
    let has = |extensions: &[&str]| extensions.iter().any(|ext| has_extension(relative, ext));
    let in_copy_folder = COPY_FOLDERS.iter().any(|folder| relative.starts_with(folder));
    // A subfolder's `model.safetensors` is another module, as in sentence-transformers.
    let at_top = relative.components().count() == 1;
    let is_of_run = relative.iter().any(|part| is_training_artifact(&part.to_string_lossy()));
    has(&COPY_EXTENSIONS)
        || has(&TENSOR_EXTENSIONS)
            && (in_copy_folder || is_of_run || at_top && is_named_as_copy(&file_name(relative)))
}

//! The files that travel with the weights: tokenizer, chat template, code, licence.

use std::collections::HashSet;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use super::edition::without_variant;
use super::folder::{Files, is_named_as_copy};
use super::index::index_without_variant;
use super::json::{read_config, to_text};
use super::pipeline::PIPELINE_FILE;
use super::sentence_model::{MODULES_FILE, module_paths};
use crate::checkpoint::adapter::{ADAPTER_CONFIG_FILE, is_of_adapter};
use crate::checkpoint::layout::MODELOPT_CONFIG_FILE;
use crate::checkpoint::local_paths::without_local_paths;
use crate::checkpoint::paths::{file_name, has_extension, list};
use crate::checkpoint::{GENERATION_FILE, TOKENIZER_FILE, TOKENIZER_SETTINGS_FILE};
use crate::container::InputFile;
use crate::error::{Locate, Result, ensure};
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
const INDEX_SUFFIXES: [&str; 4] =
    [".safetensors.index.json", ".bin.index.json", ".h5.index.json", ".msgpack.index.json"];
const NEVER_COPIED: [&str; 2] = [".git", ".cache"];
/// Folders in which repositories keep the weights for other runtimes.
const COPY_FOLDERS: [&str; 5] = ["original", "onnx", "openvino", "coreml", "metal"];
const COPY_EXTENSIONS: [&str; 8] =
    ["ckpt", "gguf", "h5", "msgpack", "onnx", "onnx_data", "ot", "tflite"];
/// What transformers' `Trainer` saves beside a model, with the paths of the machine in it.
const TRAINER_FILES: [&str; 5] =
    ["training_args.bin", "trainer_state.json", "scheduler.pt", "scaler.pt", "rng_state.pth"];
/// These also hold small things that are not the weights, such as a head of its own.
const AMBIGUOUS_EXTENSIONS: [&str; 4] = ["bin", "pt", "pth", "safetensors"];

/// A file that goes into the output beside the weights.
#[derive(Clone, Debug)]
pub(crate) struct SideFile {
    pub source: PathBuf,
    /// Its path within the output.
    pub relative: PathBuf,
    /// What it holds in the output, if not the source's bytes. Then the source need not exist.
    pub text: Option<String>,
}

impl SideFile {
    /// Settings that name a local path are written without it.
    fn new(source: PathBuf, relative: PathBuf) -> Self {
        let may_name_paths = [CONFIG_FILE, PIPELINE_FILE, TOKENIZER_SETTINGS_FILE];
        let cleaned = || {
            may_name_paths.iter().find(|name| source.ends_with(name))?;
            let settings = read_config(&source).ok()??;
            let cleaned = without_local_paths(settings.clone());
            (cleaned.as_json() != settings.as_json()).then(|| to_text(cleaned.as_json()))
        };
        Self { text: cleaned(), source, relative }
    }

    pub fn len(&self) -> Result<u64> {
        match &self.text {
            Some(text) => Ok(text.len() as u64),
            None => Ok(self.source.metadata().in_file(&self.source)?.len()),
        }
    }

    /// What it holds in the output.
    pub fn open(&self) -> Result<Box<dyn Read + '_>> {
        match &self.text {
            Some(text) => Ok(Box::new(text.as_bytes())),
            None => Ok(Box::new(File::open(&self.source).in_file(&self.source)?)),
        }
    }
}

/// The other files of a model's folder. Those that are left out go by their paths within it.
#[derive(Debug, Default)]
pub(crate) struct SideFiles {
    pub copied: Vec<SideFile>,
    /// Second copies of the weights.
    pub skipped: Vec<PathBuf>,
    /// Dangling links, sockets and pipes that the model does not need.
    pub unreadable: Vec<PathBuf>,
}

/// The folder of one model, or the top of a pipeline.
pub(crate) struct Home<'a> {
    /// The source's folder, which the output's stands for.
    pub root: &'a Path,
    pub folder: &'a Path,
    /// The folders in it that are homes of their own.
    pub inner: &'a [PathBuf],
    pub weights: &'a Files,
    /// Whether its weights and its config are side files too.
    pub is_copied: bool,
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

/// Whether a path within a model's folder looks like the weights in another form.
pub(crate) fn is_second_copy(relative: &Path) -> bool {
    let is_one_of =
        |extensions: &[&str]| extensions.iter().any(|found| has_extension(relative, found));
    let in_copy_folder = COPY_FOLDERS.iter().any(|folder| relative.starts_with(folder));
    // A subfolder's `model.safetensors` is another module, as in sentence-transformers.
    let at_top = relative.components().count() == 1;
    relative.iter().next().is_some_and(|top| is_training_state(&top.to_string_lossy()))
        || TRAINER_FILES.iter().any(|name| relative == *name)
        || is_one_of(&COPY_EXTENSIONS)
        || is_one_of(&AMBIGUOUS_EXTENSIONS)
            && (in_copy_folder || at_top && is_named_as_copy(&file_name(relative)))
}

fn may_be_loaded(path: &Path) -> bool {
    is_loader_file(path)
        || ["jinja", "py", "safetensors"].iter().any(|extension| has_extension(path, extension))
}

impl SideFiles {
    pub(crate) fn add(&mut self, home: &Home<'_>) -> Result<()> {
        let Files { main, index, extra, .. } = home.weights;
        let own = main.iter().chain(extra).chain(index).collect();
        self.visit(home, &own, home.folder, &mut Vec::new())
    }

    /// For a model with an adapter merged into it, which may bring a `tokenizer` in its folder.
    pub(crate) fn adapt(&mut self, tokenizer: Option<&Path>) {
        // Loaders would apply it a second time.
        let is_adapter = |path: &Path| path == ADAPTER_CONFIG_FILE || is_of_adapter(path);
        self.copied.retain(|file| !is_adapter(&file.relative));
        let Some(folder) = tokenizer else { return };
        self.copied.retain(|file| !tokenizer_files().any(|name| file.relative == *name));
        let own = tokenizer_files().map(|name| SideFile::new(folder.join(name), name.into()));
        self.copied.extend(own.filter(|file| file.source.is_file()));
    }

    /// Has generation stop at these tokens too.
    pub(crate) fn add_stops(&mut self, ids: impl Iterator<Item = usize>) -> Result<()> {
        let file = self.copied.iter_mut().find(|file| file.relative == *GENERATION_FILE);
        let Some(file) = file else { return Ok(()) };
        let mut settings = read_config(&file.source)?.unwrap_or_default();
        for id in ids {
            if settings.add_stop(id) {
                file.text = Some(to_text(settings.as_json()));
            }
        }
        Ok(())
    }

    /// Takes an `adapter`'s pooling, heads and prompts in place of those of the model in `root`.
    pub(crate) fn adopt_modules(&mut self, root: &Path, adapter: &Path) -> Result<()> {
        let is_within = |paths: &[PathBuf], file: &SideFile| {
            paths.iter().any(|path| file.relative.starts_with(path))
        };
        let replaced = module_paths(root)?;
        self.copied.retain(|file| !is_within(&replaced, file));

        let mut brought = Self::default();
        let weights = &Files::default();
        brought.add(&Home {
            root: adapter,
            folder: adapter,
            inner: &[],
            weights,
            is_copied: false,
        })?;
        let wanted = module_paths(adapter)?;
        self.copied.extend(brought.copied.into_iter().filter(|file| is_within(&wanted, file)));
        Ok(())
    }

    /// `own` are the files of the home's weights.
    fn visit(
        &mut self,
        home: &Home<'_>,
        own: &HashSet<&PathBuf>,
        folder: &Path,
        parents: &mut Vec<PathBuf>,
    ) -> Result<()> {
        let real = folder.canonicalize().in_file(folder)?;
        ensure!(
            !parents.contains(&real),
            InvalidFile,
            "{} links to a folder above it",
            folder.display()
        );
        parents.push(real);
        for path in list(folder)? {
            let relative = path.strip_prefix(home.root).unwrap_or(&path).to_owned();
            let is_copy = is_second_copy(path.strip_prefix(home.folder).unwrap_or(&path));
            if own.contains(&path) {
                if home.is_copied {
                    self.copied.push(home.carried(path, &relative)?);
                }
            } else if home.leaves_out(&path) {
                continue;
            } else if path.is_dir() && !is_copy {
                self.visit(home, own, &path, parents)?;
            } else if is_copy || home.weights.second_copies.contains(&path) {
                self.skipped.push(relative);
            } else if !path.is_file() && !may_be_loaded(&path) {
                self.unreadable.push(relative);
            } else {
                // What cannot be read is found now, before anything is written.
                InputFile::open(&path)?;
                self.copied.push(SideFile::new(path, relative));
            }
        }
        parents.pop();
        Ok(())
    }
}

impl Home<'_> {
    /// A file of its weights as a side file, under the name that loaders open unasked.
    fn carried(&self, source: PathBuf, relative: &Path) -> Result<SideFile> {
        let relative = relative.with_file_name(without_variant(&file_name(&source)));
        let is_index = self.weights.index.as_ref() == Some(&source);
        let text = if is_index { index_without_variant(&source)? } else { None };
        Ok(SideFile { source, relative, text })
    }

    /// Whether a file that holds none of its weights is left out without a word.
    fn leaves_out(&self, path: &PathBuf) -> bool {
        let name = without_variant(&file_name(path));
        let is_index = INDEX_SUFFIXES.iter().any(|suffix| name.ends_with(suffix));
        let is_rewritten = !self.is_copied && [CONFIG_FILE, MODELOPT_CONFIG_FILE].contains(&&*name);
        NEVER_COPIED.contains(&&*name)
            || self.inner.contains(path)
            || (is_index || is_rewritten) && path.parent() == Some(self.folder)
    }
}

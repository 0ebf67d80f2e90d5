//! Selects the side files that are copied into an output with the weights: tokenizer, chat
//! template, generation config, custom code, licence.

mod local_paths;
mod references;

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use crate::checkpoint::Checkpoint;
use crate::checkpoint::discover::file_kinds::{
    FileKind, VOCABULARY_FILES, is_training_artifact, tokenizer_files,
};
use crate::checkpoint::discover::folder::Files;
use crate::checkpoint::discover::index::index_without_variant;
use crate::checkpoint::discover::json::{read_config, to_text};
use crate::checkpoint::discover::names::{
    ADAPTER_CONFIG_FILE, GENERATION_FILE, MODELOPT_CONFIG_FILE, TOKENIZER_SETTINGS_FILE,
    is_of_adapter, without_variant,
};
use crate::checkpoint::discover::paths::{file_name, has_extension, list};
use crate::checkpoint::discover::sentence_model::module_paths;
use crate::checkpoint::read::pipeline::Component;
use crate::checkpoint::write::output::Origin;
use crate::checkpoint::write::side_file::SideFile;
use crate::container::InputFile;
use crate::error::{Locate, Result};
use crate::family::CONFIG_FILE;
use crate::tokenizer::chat_templates::{
    PROCESSOR_TEMPLATE_FILE, TEMPLATE_FILE, TEMPLATE_FOLDER, TEMPLATE_KEY,
};
use references::References;

pub(super) use local_paths::{LocalPaths, is_local_model, remove_local_paths, without_local_paths};

/// No loader looks further down than this many folders.
const MAX_DEPTH: usize = 3;
const INDEX_SUFFIXES: [&str; 4] =
    [".safetensors.index.json", ".bin.index.json", ".h5.index.json", ".msgpack.index.json"];

impl SideFile {
    /// A side file to copy. JSON configs are written without their local paths.
    fn new(source: PathBuf, relative: PathBuf) -> Self {
        let is_vocabulary = VOCABULARY_FILES.iter().any(|name| source.ends_with(name));
        let is_settings = has_extension(&source, "json") && !is_vocabulary;
        let cleaned = || {
            let settings = is_settings.then(|| read_config(&source))?.ok()??;
            let cleaned = without_local_paths(settings.clone());
            (cleaned.as_json() != settings.as_json()).then(|| to_text(cleaned.as_json()))
        };
        Self { text: cleaned(), source, relative }
    }

    fn is_within(&self, paths: &[PathBuf]) -> bool {
        paths.iter().any(|path| self.relative.starts_with(path))
    }
}

/// The files of a model's folder other than its weights. Skipped paths are relative to the folder.
#[derive(Debug, Default)]
pub(crate) struct SideFiles {
    pub copied: Vec<SideFile>,
    /// A folder stands for all that is in it.
    pub skipped: Vec<PathBuf>,
}

/// The folder of one model, or the top of a pipeline.
struct ModelFolder<'a> {
    /// The source's root folder, which paths in the output are relative to.
    pub root: &'a Path,
    pub folder: &'a Path,
    /// The subfolders that are pipeline components, which are visited separately.
    pub inner: &'a [PathBuf],
    pub weights: &'a Files,
    /// Whether the folder is copied unconverted, so that its weights and config are side files too.
    pub is_copied: bool,
}

impl SideFiles {
    pub fn of(source: &Checkpoint) -> Result<Self> {
        let mut found = Self::default();
        let Some(root) = source.folder() else { return Ok(found) };
        let inner: Vec<_> =
            source.all_components().iter().map(|component| root.join(&component.name)).collect();
        let weights = source.files();
        let is_copied = !inner.is_empty();
        found.add(&ModelFolder { root, folder: root, inner: &inner, weights, is_copied })?;
        for (Component { files, is_copied, .. }, folder) in
            source.all_components().iter().zip(&inner)
        {
            found.add(&ModelFolder {
                root,
                folder,
                inner: &[],
                weights: files,
                is_copied: *is_copied,
            })?;
        }
        if !source.adapters().is_empty() {
            let [tokenizer, templates] = [source.tokenizer_folder(), source.template_folder()];
            found.adapt(root, tokenizer.unwrap_or(root), templates.unwrap_or(root))?;
            found.add_stops(source.adapters().iter().filter_map(|adapter| adapter.stop))?;
        }
        if let Some(adapter) = source.modules_folder().filter(|&folder| folder != root) {
            found.adopt_modules(root, adapter)?;
        }
        Ok(found)
    }

    /// The files that an output inherits from `source`, whose side files these are.
    pub fn origin(&self, source: &Checkpoint) -> Origin {
        let mut weights = vec![source.path().to_owned()];
        weights.extend(source.files().main.iter().chain(&source.files().extra).cloned());
        weights.extend(
            source
                .adapters()
                .iter()
                .flat_map(|adapter| [adapter.folder.clone(), adapter.weights.clone()]),
        );
        let copied = self.copied.iter().map(|file| file.source.clone());
        let skipped = self.skipped.iter().map(|path| source.path().join(path));
        let paths = weights.iter().cloned().chain(copied).chain(skipped).collect();
        Origin { side_files: self.copied.clone(), paths, permission_sources: weights }
    }

    /// Copies what is known to be needed, and what that refers to. The output may be published, so
    /// all else stays behind.
    fn add(&mut self, model: &ModelFolder<'_>) -> Result<()> {
        let Files { main, index, extra, .. } = model.weights;
        let weight_files: HashSet<_> = main.iter().chain(extra).chain(index).collect();
        let mut others = Vec::new();
        model.visit(model.folder, 0, &mut others)?;
        for (path, _) in others.extract_if(.., |(path, _)| weight_files.contains(path)) {
            if model.is_copied {
                self.copied.push(model.weight_file(path)?);
            }
        }
        others.retain(|(path, _)| !model.is_rewritten(path));
        // A subfolder's config is needed only beside other needed files, or if the folder is
        // referenced.
        let has_more = |(path, kind): &&(PathBuf, FileKind)| {
            *kind == FileKind::Needed && !has_extension(path, "json")
        };
        let filled: HashSet<_> = others
            .iter()
            .filter(has_more)
            .filter_map(|(path, _)| Some(path.parent()?.to_owned()))
            .collect();
        for (path, kind) in &mut others {
            let is_alone =
                path.parent().is_some_and(|dir| dir != model.folder && !filled.contains(dir));
            if is_alone && *kind == FileKind::Needed && path.ends_with(CONFIG_FILE) {
                *kind = FileKind::NeededWithFolder;
            }
        }

        let mut references = References::default();
        references.add(&model.folder.join(CONFIG_FILE));
        let mut used_folders = HashSet::new();
        loop {
            let needed = others.extract_if(.., |(path, kind)| references.need(path, *kind));
            let needed: Vec<_> = needed.collect();
            if needed.is_empty() {
                break;
            }
            for (path, kind) in needed {
                // What cannot be read is found now, before anything is written.
                let file = InputFile::open(&path)?;
                if kind != FileKind::Illustration {
                    file.check_is_not_a_pointer().in_file(&path)?;
                }
                references.add(&path);
                let relative = model.relative(&path);
                used_folders.extend(relative.ancestors().map(Path::to_owned));
                self.copied.push(SideFile::new(path, relative));
            }
        }

        used_folders.extend([PathBuf::new(), model.relative(model.folder)]);
        for (path, _) in others {
            let relative = model.relative(&path);
            let unused = relative.ancestors().take_while(|part| !used_folders.contains(*part));
            self.skipped.extend(unused.last().map(Path::to_owned));
        }
        self.skipped.dedup();
        Ok(())
    }

    /// Adjusts the files for merged LoRA adapters. The tokenizer and the chat templates come from
    /// the folders `tokenizer` and `templates`, which may be an adapter's.
    fn adapt(&mut self, root: &Path, tokenizer: &Path, templates: &Path) -> Result<()> {
        // Loaders would apply the adapter a second time.
        self.copied
            .retain(|file| file.relative != *ADAPTER_CONFIG_FILE && !is_of_adapter(&file.relative));
        if tokenizer != root {
            self.replace_with(
                tokenizer,
                &tokenizer_files().map(PathBuf::from).collect::<Vec<_>>(),
            )?;
        }
        self.replace_with(
            templates,
            &[TEMPLATE_FILE, PROCESSOR_TEMPLATE_FILE, TEMPLATE_FOLDER].map(PathBuf::from),
        )?;
        if templates == tokenizer {
            return Ok(());
        }
        let [source, of_templates] =
            [tokenizer, templates].map(|folder| folder.join(TOKENIZER_SETTINGS_FILE));
        let mut settings = without_local_paths(read_config(&source)?.unwrap_or_default());
        let stated = read_config(&of_templates)?.unwrap_or_default().get(TEMPLATE_KEY).clone();
        if *settings.get(TEMPLATE_KEY) != stated {
            settings.set(TEMPLATE_KEY, stated);
            let relative = PathBuf::from(TOKENIZER_SETTINGS_FILE);
            self.copied.retain(|file| file.relative != relative);
            self.copied.push(SideFile {
                source,
                relative,
                text: Some(to_text(settings.as_json())),
            });
        }
        Ok(())
    }

    /// Adds these stop token ids to the generation config.
    fn add_stops(&mut self, ids: impl Iterator<Item = usize>) -> Result<()> {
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

    /// Takes an `adapter`'s sentence-transformers modules (pooling, heads and prompts) in place of
    /// those of the model in `root`.
    fn adopt_modules(&mut self, root: &Path, adapter: &Path) -> Result<()> {
        let replaced = module_paths(root)?;
        self.copied.retain(|file| !file.is_within(&replaced));
        self.replace_with(adapter, &module_paths(adapter)?)
    }

    /// Replaces the files under `paths` with those of another folder.
    fn replace_with(&mut self, folder: &Path, paths: &[PathBuf]) -> Result<()> {
        let mut brought = Self::default();
        let weights = &Files::default();
        brought.add(&ModelFolder {
            root: folder,
            folder,
            inner: &[],
            weights,
            is_copied: false,
        })?;
        self.copied.retain(|file| !file.is_within(paths));
        self.copied.extend(brought.copied.into_iter().filter(|file| file.is_within(paths)));
        Ok(())
    }
}

impl ModelFolder<'_> {
    /// Lists the files under a folder, and the folders that are not worth entering.
    fn visit(
        &self,
        folder: &Path,
        depth: usize,
        found: &mut Vec<(PathBuf, FileKind)>,
    ) -> Result<()> {
        for path in list(folder)?.into_iter().filter(|path| !self.inner.contains(path)) {
            let name = file_name(&path);
            let kind = if self.weights.second_copies.contains(&path) {
                FileKind::Unwanted
            } else if !path.is_dir() {
                FileKind::of(path.strip_prefix(self.folder).unwrap_or(&path))
            } else if depth == MAX_DEPTH
                || name.starts_with('.')
                || is_training_artifact(&name)
                || links_to_ancestor(&path)?
            {
                FileKind::Unwanted
            } else {
                self.visit(&path, depth + 1, found)?;
                continue;
            };
            found.push((path, kind));
        }
        Ok(())
    }

    fn relative(&self, path: &Path) -> PathBuf {
        path.strip_prefix(self.root).unwrap_or(path).to_owned()
    }

    /// A weight file as a side file, renamed without its variant (`fp16`) so that loaders find it.
    fn weight_file(&self, source: PathBuf) -> Result<SideFile> {
        let relative = self.relative(&source).with_file_name(without_variant(&file_name(&source)));
        let is_index = self.weights.index.as_ref() == Some(&source);
        let text = if is_index { index_without_variant(&source)? } else { None };
        Ok(SideFile { source, relative, text })
    }

    /// Whether the output has its own version of a file, if it needs any.
    fn is_rewritten(&self, path: &Path) -> bool {
        let name = without_variant(&file_name(path));
        let is_index = INDEX_SUFFIXES.iter().any(|suffix| name.ends_with(suffix));
        let is_config = !self.is_copied && [CONFIG_FILE, MODELOPT_CONFIG_FILE].contains(&&*name);
        (is_index || is_config) && path.parent() == Some(self.folder)
    }
}

/// Whether a folder is a symlink to one of its ancestors.
fn links_to_ancestor(folder: &Path) -> Result<bool> {
    let real = |path: &Path| path.canonicalize().in_file(path);
    Ok(real(folder.parent().unwrap_or(folder))?.starts_with(real(folder)?))
}

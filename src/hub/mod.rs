//! From a Hugging Face id to a local folder.

use std::path::{Path, PathBuf};

use hf_hub::repository::RepoTreeEntry;
use hf_hub::{HFClientBuilder, HFError};

use crate::checkpoint::{INDEX_FILE, is_second_copy, read_index};
use crate::error::{Error, Locate, Result, ensure, error};

/// The local path of a model: `source` itself if that exists, else a download of the Hub id
/// `org/name` or `org/name@revision`.
///
/// Downloads go to the standard cache and honour `HF_HOME`, `HF_TOKEN` and `HF_ENDPOINT`. Other
/// copies of the weights, such as ONNX and pickle files, are not fetched. If the Hub cannot be
/// reached, or `HF_HUB_OFFLINE` is 1, a cached model is used.
///
/// ```
/// let folder = microscale::hub::resolve("fixtures/models/llama")?;
/// assert!(folder.join("config.json").exists());
/// # Ok::<(), microscale::Error>(())
/// ```
///
/// # Errors
///
/// If it is neither a path nor an id, if the model is unknown or gated, or if it is not cached
/// and cannot be downloaded.
pub fn resolve(source: impl AsRef<Path>) -> Result<PathBuf> {
    let source = source.as_ref();
    if source.symlink_metadata().is_ok() {
        return Ok(source.to_owned());
    }
    let id = source.to_str().and_then(ModelId::parse);
    id.ok_or_else(|| error!(NotFound, "no such file or folder"))
        .and_then(|id| id.fetch())
        .in_file(source)
}

struct ModelId<'a> {
    owner: &'a str,
    name: &'a str,
    revision: Option<&'a str>,
}

impl<'a> ModelId<'a> {
    fn parse(text: &'a str) -> Option<Self> {
        let (id, revision) =
            text.split_once('@').map_or((text, None), |(id, revision)| (id, Some(revision)));
        let (owner, name) = id.split_once('/')?;
        let is_word = |word: &str| {
            word.starts_with(char::is_alphanumeric)
                && word.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
        };
        let is_file = name.ends_with(".safetensors") || name.ends_with(".gguf");
        (is_word(owner) && is_word(name) && !is_file).then_some(Self { owner, name, revision })
    }

    fn fetch(&self) -> Result<PathBuf> {
        let client = HFClientBuilder::new().retry_max_attempts(2).build_sync().map_err(explain)?;
        let (repository, revision) =
            (client.model(self.owner, self.name), || self.revision.map(str::to_owned));
        let cached = || {
            repository.snapshot_download().maybe_revision(revision()).local_files_only(true).send()
        };
        if std::env::var("HF_HUB_OFFLINE").is_ok_and(|offline| offline == "1") {
            return cached().map_err(|_| {
                error!(NotFound, "is not a local path nor cached, and HF_HUB_OFFLINE is set")
            });
        }
        let entries = match repository.list_tree().maybe_revision(revision()).recursive(true).send()
        {
            Ok(entries) => entries,
            Err(cause @ (HFError::Request { .. } | HFError::Http { .. })) => {
                return cached().map_err(|_| explain(cause));
            }
            Err(cause) => return Err(explain(cause)),
        };
        let file =
            |entry| if let RepoTreeEntry::File { path, .. } = entry { Some(path) } else { None };
        let files: Vec<_> = entries.into_iter().filter_map(file).collect();
        let mut shards = vec!["model.safetensors".to_owned()];
        if files.iter().any(|file| file == INDEX_FILE) {
            let index =
                repository.download_file().filename(INDEX_FILE).maybe_revision(revision()).send();
            shards = read_index(&index.map_err(explain)?)?.into_keys().collect();
        }
        let wanted = wanted_files(&files, &shards)?.map(|file| globset::escape(file)).collect();
        repository
            .snapshot_download()
            .maybe_revision(revision())
            .allow_patterns(wanted)
            .send()
            .map_err(explain)
    }
}

fn wanted_files<'a>(
    files: &'a [String],
    shards: &'a [String],
) -> Result<impl Iterator<Item = &'a String>> {
    let at_top = |extension| {
        files.iter().filter(move |file| file.ends_with(extension) && !file.contains('/'))
    };
    let weights: Vec<_> = match shards.iter().any(|shard| files.contains(shard)) {
        true => shards.iter().collect(),
        false if at_top(".safetensors").next().is_some() => at_top(".safetensors").collect(),
        false => at_top(".gguf")
            .collect::<Vec<_>>()
            .try_into()
            .map_or(Vec::new(), |[only]: [_; 1]| vec![only]),
    };
    ensure!(
        !weights.is_empty(),
        Unsupported,
        "has no safetensors weights, nor a single GGUF file; download the one you mean"
    );
    Ok(files.iter().filter(move |file| weights.contains(file) || !is_second_copy(Path::new(file))))
}

fn explain(cause: HFError) -> Error {
    let is_denied = match &cause {
        HFError::RevisionNotFound { .. } => {
            return error!(NotFound, "the model on Hugging Face has no such revision");
        }
        HFError::RepoNotFound { .. } | HFError::AuthRequired { .. } | HFError::Forbidden { .. } => {
            true
        }
        HFError::Http { context } => matches!(context.status.as_u16(), 401 | 403 | 404),
        _ => false,
    };
    if !is_denied {
        return error!(
            Io,
            "is not a local path nor cached, and cannot be downloaded from Hugging Face: {cause}"
        );
    }
    error!(
        NotFound,
        "is not a local path, and on Hugging Face it is unknown, private or gated; check the \
         spelling, or accept the model's terms and set HF_TOKEN"
    )
}

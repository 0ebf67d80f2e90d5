//! Downloading models from the Hugging Face Hub: resolves a model id, or a LoRA adapter's base
//! model, to a local path in the cache that `huggingface_hub` uses.

mod cache;
mod client;
mod id;
mod listing;
mod retry;
mod settings;

use std::path::{Path, PathBuf};

use rayon::prelude::*;

use crate::checkpoint::Checkpoint;
use crate::checkpoint::discover::index::read_index;
use crate::checkpoint::discover::json::{MAX_CONFIG, read_json};
use crate::checkpoint::discover::names::{ADAPTER_CONFIG_FILE, Stem};
use crate::error::{Locate, Result, ensure, error};
use crate::family::CONFIG_FILE;
use crate::suggestions::near_misses;
use cache::Cache;
use client::Client;
use id::ModelId;
use listing::Blob;
use retry::with_retries;

const CONNECTIONS: usize = 8;

/// The local path of a model: `source` itself if that exists, else a download of the Hub id
/// `org/name` or `org/name@revision`. With `org/name/path`, only that file or folder is fetched.
///
/// It shares the cache and the environment variables of `huggingface_hub`, such as `HF_HOME`,
/// `HF_TOKEN` and `HF_ENDPOINT`. Downloads are retried and resumed, and checked against their
/// hashes. Other copies of the weights, such as ONNX and variants, are not fetched. If the Hub
/// cannot be reached, or `HF_HUB_OFFLINE` is set, a cached model is used.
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
    id.ok_or_else(|| error!(NotFound, "no such file or folder")).and_then(fetch).in_file(source)
}

/// The local path of the model that an adapter was trained on, as [`resolve`] finds it; `None` if
/// the checkpoint is not an adapter. [`Checkpoint::with_adapter`] then merges the two.
///
/// ```
/// use microscale::{Checkpoint, hub};
///
/// let adapter = Checkpoint::open("fixtures/lora/adapter")?;
/// let base = Checkpoint::open(hub::resolve_base(&adapter)?.unwrap())?;
/// assert_eq!(hub::resolve_base(&base)?, None);
/// let tuned = base.with_adapter(adapter.path())?;
/// # Ok::<(), microscale::Error>(())
/// ```
///
/// # Errors
///
/// As [`resolve`], or if the adapter names no model.
pub fn resolve_base(adapter: &Checkpoint) -> Result<Option<PathBuf>> {
    #[derive(serde::Deserialize)]
    struct Settings {
        base_model_name_or_path: Option<String>,
        revision: Option<String>,
    }

    if !adapter.is_adapter() {
        return Ok(None);
    }
    let path = adapter.path().join(ADAPTER_CONFIG_FILE);
    let Settings { base_model_name_or_path: base, revision } = read_json(&path, MAX_CONFIG)?;
    let base = base.filter(|base| !base.is_empty());
    let base = base.ok_or_else(|| error!(NotFound, "names no base model")).in_file(&path)?;
    // A relative path starts where training ran, which is often above the adapter.
    let absolute = std::path::absolute(adapter.path())?;
    let mut nearby =
        [Path::new("")].into_iter().chain(absolute.ancestors()).map(|folder| folder.join(&base));
    if let Some(local) = nearby.find(|folder| folder.join(CONFIG_FILE).is_file()) {
        return Ok(Some(local));
    }
    let id = revision.map_or(base.clone(), |revision| format!("{base}@{revision}"));
    let of_adapter = format!("; it is the base model of {}", adapter.path().display());
    resolve(id).map(Some).map_err(|error| error.wrap_message("", &of_adapter))
}

/// An adapter merged into the base model that it names. Any other checkpoint stays as it is.
///
/// ```
/// use microscale::{Checkpoint, hub};
///
/// let tuned = hub::with_base(Checkpoint::open("fixtures/lora/adapter")?)?;
/// assert!(tuned.info("model.norm.weight").is_ok());
/// # Ok::<(), microscale::Error>(())
/// ```
///
/// # Errors
///
/// As [`resolve_base`] and [`Checkpoint::with_adapter`].
pub fn with_base(source: Checkpoint) -> Result<Checkpoint> {
    let hint = "; give the base model as the source, and this folder as its adapter";
    match resolve_base(&source).map_err(|error| error.wrap_message("", hint))? {
        Some(base) => Checkpoint::open(base)?.with_adapter(source.path()),
        None => Ok(source),
    }
}

/// A warning that names the files which a model in the cache lacks, if it lacks any. Other tools
/// fetch only what they need, so a model that [`resolve`] found offline may have no tokenizer.
pub fn partial_cache_warning(source: &Path, resolved: &Path) -> Option<String> {
    let (source, missing) = (source.display(), missing_files(resolved).join(", "));
    (!missing.is_empty()).then(|| {
        format!("{source} is cached only in part; these files are missing or damaged: {missing}")
    })
}

fn missing_files(folder: &Path) -> Vec<String> {
    let Some(listing) = cache::listing_of(folder) else { return Vec::new() };
    let shards = shards_in(&folder.join(Stem::TRANSFORMERS.index())).unwrap_or_default();
    let wanted = listing.files_for_model(&shards).unwrap_or_default().into_iter();
    let missing = wanted.filter(|(name, blob)| !blob.has_size_of(&folder.join(name)));
    missing.map(|(name, _)| name.to_owned()).collect()
}

fn fetch(id: ModelId<'_>) -> Result<PathBuf> {
    let cache = Cache::of(id);
    let locate = |snapshot: PathBuf| snapshot.iter().chain(Path::new(id.path)).collect::<PathBuf>();
    let cached = cache.find(id.revision).map(locate).filter(|path| path.exists());
    if settings::is_offline() {
        return cached.ok_or_else(|| {
            error!(NotFound, "is not a local path nor cached, and HF_HUB_OFFLINE is set")
        });
    }
    let client = Client::new(id)?;
    let commit = match &cached {
        None => with_retries(|| client.commit())?,
        // With a cached copy, fall back to it at once instead of retrying.
        Some(snapshot) => match client.commit() {
            Ok(commit) => commit,
            Err(_) => return Ok(snapshot.clone()),
        },
    };
    let commit =
        commit.ok_or_else(|| error!(NotFound, "the model on Hugging Face has no such revision"))?;
    download(&client, &cache, &commit, id.path)?;
    cache.save_revision(id.revision, &commit);
    Ok(locate(cache.snapshot(&commit)))
}

/// Downloads the needed files of a commit. They are linked into the snapshot only once all have
/// arrived, so that a partial download never passes for a model.
fn download(client: &Client<'_>, cache: &Cache, commit: &str, path: &str) -> Result<()> {
    let snapshot = cache.snapshot(commit);
    let listing = cache::listing_of(&snapshot).map_or_else(|| client.listing(commit), Ok)?;
    let obtain = |name: &str, blob: &Blob| match snapshot.join(name) {
        present if blob.has_size_of(&present) => Ok(present),
        _ => cache.obtain(blob, |file| client.download(commit, name, blob.size, file)),
    };
    let is_file = listing.files.contains_key(path);
    let folder = if is_file || path.is_empty() { String::new() } else { format!("{path}/") };
    let inner = listing.within(&folder);
    ensure!(
        folder.is_empty() || !inner.files.is_empty(),
        NotFound,
        "the repository has no file or folder `{path}`{}",
        near_misses(path, listing.files.keys().map(String::as_str))
    );
    let index = folder.clone() + &Stem::TRANSFORMERS.index();
    let wanted = match listing.files.get(&index) {
        _ if is_file => inner.files_for_path(path),
        Some(blob) => inner.files_for_model(&shards_in(&obtain(&index, blob)?)?)?,
        None => inner.files_for_model(&[])?,
    };
    let mut missing: Vec<_> =
        wanted.into_iter().map(|(name, blob)| (folder.clone() + name, blob)).collect();
    missing.retain(|(name, blob)| !blob.has_size_of(&snapshot.join(name)));
    cache.save_listing(commit, &listing);

    let pool = rayon::ThreadPoolBuilder::new().num_threads(CONNECTIONS).build();
    pool.map_err(|cause| error!(Io, "{cause}"))?.install(|| {
        missing.par_iter().with_max_len(1).try_for_each(|(name, blob)| obtain(name, blob).map(drop))
    })?;
    missing.iter().try_for_each(|(name, blob)| cache.link(commit, name, blob))
}

fn shards_in(index: &Path) -> Result<Vec<String>> {
    Ok(read_index(index)?.into_keys().collect())
}

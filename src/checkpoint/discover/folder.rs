//! Finding the weight files of a checkpoint or LoRA adapter when it is opened, and reading their
//! headers. Safetensors shards, with or without an index, come first, then GGUF, then pickles.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::file_kinds::is_second_copy;
use super::index::{Shards, read_index};
use super::names::{Stem, WeightVariant, has_pickle_extension, is_index, without_variant};
use super::paths::{file_name, has_extension, list};
use super::stamps::FileStamps;
use crate::container;
use crate::container::{Contents, MAX_TENSORS, Metadata, Opener, StoredTensor, pickle};
use crate::error::{Error, Locate, Result, ensure, error};

/// The stored tensors of a checkpoint, from all of its files.
#[derive(Debug, Default)]
pub(crate) struct WeightFiles {
    pub tensors: BTreeMap<Arc<str>, StoredTensor>,
    pub metadata: Metadata,
    pub files: Files,
    pub stamps: FileStamps,
}

/// The paths of a checkpoint's weight files, by role.
#[derive(Clone, Debug, Default)]
pub(crate) struct Files {
    /// The files that hold the model.
    pub main: Vec<PathBuf>,
    /// The shard index, if there is one.
    pub index: Option<PathBuf>,
    /// Other files whose tensors are all new, such as `mtp.safetensors`.
    pub extra: Vec<PathBuf>,
    /// Other files that only repeat the weights.
    pub second_copies: Vec<PathBuf>,
    /// The size of the main and extra files.
    pub bytes: u64,
}

/// All shards of the set that `stem-00001-of-00003.ext` belongs to; else the path alone.
fn shard_set(path: &Path) -> Vec<PathBuf> {
    let name = file_name(path);
    let parse = || {
        let (front, back) = name.rsplit_once("-of-")?;
        let (stem, digits) = front.rsplit_once('-')?;
        let (count, _) = back.split_once('.')?;
        let count = count.parse::<u16>().ok()?;
        let width = digits.len();
        digits.parse::<u16>().ok()?;
        let shard = |number| path.with_file_name(format!("{stem}-{number:0width$}-of-{back}"));
        let first = u16::from(!shard(0).exists());
        Some(
            (first..=count)
                .filter(|&n| n < count || first == 1 || shard(n).exists())
                .map(shard)
                .collect(),
        )
    };
    parse().unwrap_or_else(|| vec![path.to_owned()])
}

/// The shards of a model that has no index. Mistral's own copy counts only if it is all there is.
fn unindexed(files: &[&PathBuf]) -> BTreeSet<PathBuf> {
    let is_mistrals = |path: &Path| file_name(path).starts_with("consolidated");
    let has_others = files.iter().any(|path| !is_mistrals(path));
    let is_optimizer = |path: &Path| file_name(path).starts_with("optimizer");
    let mut shards = BTreeSet::new();
    for &path in files.iter().filter(|path| !is_optimizer(path)) {
        if !(has_others && is_mistrals(path) || shards.contains(path)) {
            shards.extend(shard_set(path));
        }
    }
    shards
}

fn check_are_one_model(files: &[&PathBuf], kind: &str) -> Result<()> {
    let set = shard_set(files[0]);
    let names: Vec<_> = files.iter().map(|path| file_name(path)).collect();
    let one_model = files.iter().all(|path| set.contains(path));
    ensure!(one_model, InvalidArgument, "holds several {kind} files; name one of {names:?}");
    Ok(())
}

/// Whether a file is a pickle of weights, and not of a training run's state.
fn is_pickled_model(path: &Path) -> bool {
    let others = ["training_args", "optimizer", "scheduler", "scaler", "rng_state"];
    has_pickle_extension(path) && !others.iter().any(|start| file_name(path).starts_with(start))
}

fn no_weights(entries: &[PathBuf]) -> Error {
    let step = |name: &String| name.strip_prefix("checkpoint-")?.parse::<u64>().ok();
    let names = entries.iter().map(|path| file_name(path));
    let last = names.filter(|name| step(name).is_some()).max_by_key(step);
    let hint = last.map(|name| format!("; the latest checkpoint of its training run is `{name}`"));
    error!(NotFound, "holds no .safetensors, .gguf or PyTorch file{}", hint.unwrap_or_default())
}

impl WeightFiles {
    pub fn from_file(path: &Path, opener: &Opener<'_>) -> Result<Self> {
        let mut weights = Self::default();
        weights.add_main(path, opener)?;
        let count = weights.metadata.remove(container::gguf::SPLIT_COUNT);
        if count.is_some_and(|count| count != "0" && count != "1") {
            let others: Vec<_> =
                shard_set(path).into_iter().filter(|shard| shard != path).collect();
            ensure!(
                !others.is_empty(),
                InvalidFile,
                "is one part of a split GGUF, but is not named like `a-00001-of-00002.gguf`"
            );
            others.iter().try_for_each(|shard| weights.add_main(shard, opener))?;
        }
        Ok(weights)
    }

    pub fn from_folder(folder: &Path, opener: &Opener<'_>) -> Result<Self> {
        let mut entries = list(folder)?;
        // Hidden files include the `._` companions that macOS leaves on foreign disks.
        entries.retain(|path| !file_name(path).starts_with('.'));
        let best = WeightVariant::best(entries.iter().map(|path| file_name(path)));
        let is_other = |path: &mut PathBuf| {
            best.zip(WeightVariant::of(&file_name(path)))
                .is_some_and(|(best, variant)| variant != best)
        };
        let others: Vec<_> = entries.extract_if(.., is_other).collect();
        let mut weights = Self::from_variant(folder, &entries, opener)?;
        weights.files.second_copies.extend(others);
        Ok(weights)
    }

    /// Reads a folder whose `entries` hold only one weight variant (fp32, fp16, ...).
    fn from_variant(folder: &Path, entries: &[PathBuf], opener: &Opener<'_>) -> Result<Self> {
        let plain_name = |path: &Path| without_variant(&file_name(path));
        let ending_in =
            |suffix| entries.iter().filter(move |path| plain_name(path).ends_with(suffix));
        let candidates: Vec<_> = ending_in(".safetensors").collect();
        let named = |name: String| entries.iter().find(|path| plain_name(path) == name);
        let diffusers_stem = Stem::among(entries).filter(|&stem| stem == Stem::DIFFUSERS);
        let stem = diffusers_stem.unwrap_or_default();
        let usual_file = named(stem.file());
        let other_index = ending_in(".safetensors.index.json").find(|_| usual_file.is_none());

        let mut weights = Self::default();
        let index = named(stem.index()).or(other_index);
        index.inspect(|index| weights.stamps.add(index));
        let shards = index.map(|index| read_index(index)).transpose()?;
        // Savers delete the shards of an earlier save, and leave its index.
        let is_stale = |shards: &Shards| {
            shards.keys().all(|shard| folder.join(shard).symlink_metadata().is_err())
                && candidates.iter().any(|path| stem.names(&plain_name(path)))
        };
        if let Some((index, shards)) = index.zip(shards.filter(|shards| !is_stale(shards))) {
            weights.add_indexed(index, shards, opener)?;
        } else if let Some(path) = usual_file {
            weights.add_main(path, opener)?;
        } else if !candidates.is_empty() {
            unindexed(&candidates).iter().try_for_each(|shard| weights.add_main(shard, opener))?;
        } else {
            return Self::from_folder_without_safetensors(entries, opener);
        }

        let main: HashSet<_> = weights.files.main.iter().cloned().collect();
        for path in candidates.into_iter().filter(|path| !main.contains(*path)) {
            weights.classify_extra(path, opener)?;
        }
        Ok(weights)
    }

    fn from_folder_without_safetensors(entries: &[PathBuf], opener: &Opener<'_>) -> Result<Self> {
        let ggufs: Vec<_> = entries.iter().filter(|path| has_extension(path, "gguf")).collect();
        if let Some(first) = ggufs.first() {
            check_are_one_model(&ggufs, "GGUF")?;
            return Self::from_file(first, opener);
        }
        Self::from_pickles(entries, opener)
    }

    fn from_pickles(entries: &[PathBuf], opener: &Opener<'_>) -> Result<Self> {
        let mut weights = Self::default();
        let is_usual = |path: &PathBuf| WeightVariant::of(&file_name(path)).is_some();
        let mut pickles: Vec<_> = entries.iter().filter(|path| is_pickled_model(path)).collect();
        if let Some(index) =
            entries.iter().find(|&path| is_usual(path) && is_index(&file_name(path)))
        {
            let shards = read_index(index)?;
            // Savers leave the index of an earlier save.
            if pickles.is_empty() || shards.keys().any(|shard| index.with_file_name(shard).exists())
            {
                weights.stamps.add(index);
                return weights.add_indexed(index, shards, opener).map(|()| weights);
            }
        }
        if pickles.iter().any(|path| is_usual(path)) {
            pickles.retain(|path| is_usual(path));
        }
        let Some(first) = pickles.first() else { return Err(no_weights(entries)) };
        check_are_one_model(&pickles, "PyTorch")?;
        shard_set(first).iter().try_for_each(|shard| weights.add_main(shard, opener))?;
        Ok(weights)
    }

    fn add_indexed(&mut self, index: &Path, shards: Shards, opener: &Opener<'_>) -> Result<()> {
        let index_name = file_name(index);
        ensure!(!shards.is_empty(), InvalidFile, "{index_name} names no tensors");
        self.files.index = Some(index.to_owned());
        for (shard, names) in shards {
            let path = index.with_file_name(shard);
            if path.symlink_metadata().is_err() {
                let missing =
                    error!(NotFound, "is missing, but {index_name} names it; download it");
                return Err(missing).in_file(&path);
            }
            self.add_main(&path, opener)?;
            let is_here = |name: &str| {
                self.tensors
                    .get(name)
                    .is_some_and(|found| found.file.path.as_os_str() == path.as_os_str())
            };
            if let Some(name) = names.iter().find(|name| !is_here(name)) {
                let absent =
                    error!(InvalidFile, "is not in this file, although {index_name} says so");
                return Err(absent).in_tensor(name).in_file(&path);
            }
        }
        Ok(())
    }

    fn add_main(&mut self, path: &Path, opener: &Opener<'_>) -> Result<()> {
        self.files.main.push(path.to_owned());
        let (contents, bytes) = self.read(path, opener)?;
        self.add(contents, bytes).in_file(path)
    }

    /// Classifies a safetensors file outside the main shards as extra weights or as a second copy.
    /// One that shares only some tensor names with the model is neither, and stays a side file.
    fn classify_extra(&mut self, path: &Path, opener: &Opener<'_>) -> Result<()> {
        if is_second_copy(file_name(path).as_ref()) {
            self.files.second_copies.push(path.to_owned());
            return Ok(());
        }
        let (contents, bytes) = self.read(path, opener)?;
        let existing: Vec<_> =
            contents.tensors.iter().filter_map(|new| self.tensors.get(&new.part.name)).collect();
        let are_main = existing.iter().all(|other| !self.files.extra.contains(&other.file.path));
        if existing.len() == contents.tensors.len() && are_main {
            self.files.second_copies.push(path.to_owned());
        } else if existing.is_empty() {
            self.files.extra.push(path.to_owned());
            self.add(contents, bytes).in_file(path)?;
        }
        Ok(())
    }

    fn add(&mut self, contents: Contents, bytes: u64) -> Result<()> {
        self.files.bytes += bytes;
        for (key, value) in contents.metadata {
            self.metadata.entry(key).or_insert(value);
        }
        for tensor in contents.tensors {
            if let Some(first) = self.tensors.insert(tensor.part.name.clone(), tensor) {
                let other = file_name(&first.file.path);
                let duplicate =
                    error!(InvalidFile, "is a duplicate: `{other}` already has this name");
                return Err(duplicate).in_tensor(&first.part.name);
            }
        }
        ensure!(
            self.tensors.len() <= MAX_TENSORS,
            InvalidFile,
            "exceeds the limit of {MAX_TENSORS} tensors"
        );
        Ok(())
    }

    fn read(&mut self, path: &Path, opener: &Opener<'_>) -> Result<(Contents, u64)> {
        self.stamps.add(path);
        let file = opener.open(path)?;
        let contents = if has_extension(path, "gguf") {
            container::gguf::read(&file)?
        } else if has_pickle_extension(path) && pickle::is_pickle(&file)? {
            pickle::read(&file, opener).in_file(path)?
        } else {
            container::safetensors::read(&file)?
        };
        Ok((contents, file.len))
    }
}

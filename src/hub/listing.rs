//! The file list of one commit on the Hub, and the choice of files to download: one copy of the
//! weights, with configs and tokenizer, but no other variants or exports such as ONNX.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::path::Path;

use ring::digest::{Context, SHA1_FOR_LEGACY_USE_ONLY, SHA256};
use serde::{Deserialize, Serialize};

use super::id::is_hash;
use crate::checkpoint::discover::file_kinds::is_second_copy;
use crate::checkpoint::discover::index::stays_inside;
use crate::checkpoint::discover::names::{PIPELINE_FILE, Stem, WeightVariant};
use crate::checkpoint::discover::pipeline::may_be_single_file_copy;
use crate::container::gguf::Split;
use crate::error::{Result, ensure};
use crate::family::CONFIG_FILE;

/// The files of a commit, in the JSON form in which `huggingface_hub` caches them.
#[derive(Serialize, Deserialize)]
pub(super) struct RemoteFiles {
    format_version: u32,
    pub files: BTreeMap<String, Blob>,
}

/// The expected size and hashes of a file.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Blob {
    pub size: u64,
    pub blob_id: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub lfs_sha256: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub lfs_size: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub xet_hash: Option<String>,
}

impl RemoteFiles {
    /// Checks that no file name or hash leads out of the cache, and that the model is not gated.
    pub fn new(files: BTreeMap<String, Blob>) -> Result<Self> {
        for (path, blob) in &files {
            ensure!(stays_inside(path), InvalidFile, "its file `{path}` is outside its folder");
            // The Hub masks the hashes of a gated model.
            ensure!(is_hash(blob.name()), NotFound, "{}", super::client::DENIED);
        }
        Ok(Self { format_version: 1, files })
    }

    /// The files under a folder, by their paths within it. `folder` is empty, or ends in a slash.
    pub fn within(&self, folder: &str) -> Self {
        let inner = |(path, blob): (&String, &Blob)| {
            Some((path.strip_prefix(folder)?.into(), blob.clone()))
        };
        Self { files: self.files.iter().filter_map(inner).collect(), ..*self }
    }

    /// The files to download for `file`: all parts of a split GGUF, or else the file and the
    /// `config.json` that says how it is quantized.
    pub fn files_for_path(&self, file: &str) -> Vec<(&str, &Blob)> {
        let config = Path::new(file).with_file_name(CONFIG_FILE);
        self.filter(|path| match file.ends_with(".gguf") {
            true => whole_gguf(path) == whole_gguf(file) && path.ends_with(".gguf"),
            false => path == file || Path::new(path) == config,
        })
    }

    /// The files to download: all but second copies of the weights. `shards` are those in the
    /// index.
    pub fn files_for_model(&self, shards: &[String]) -> Result<Vec<(&str, &Blob)>> {
        if self.files.contains_key(PIPELINE_FILE) {
            return Ok(self.filter(|path| self.is_needed_by_pipeline(path)));
        }
        let weights = self.weights(shards);
        ensure!(
            !weights.is_empty(),
            Unsupported,
            "has no safetensors or PyTorch weights, nor a single GGUF; name the file or folder that you mean, as in org/name/path"
        );
        let best = self.best_variant("");
        let is_copy = |path: &str| {
            is_second_copy(path.as_ref())
                || WeightVariant::of(path).is_some_and(|variant| Some(variant) != best)
        };
        Ok(self.filter(|path| weights.contains(&path) || !is_copy(path)))
    }

    fn filter(&self, is_wanted: impl Fn(&str) -> bool) -> Vec<(&str, &Blob)> {
        let files = self.files.iter().map(|(path, blob)| (path.as_str(), blob));
        files.filter(|(path, _)| is_wanted(path)).collect()
    }

    /// The preferred weight variant in `folder`, which is empty or ends in a slash.
    fn best_variant(&self, folder: &str) -> Option<WeightVariant> {
        WeightVariant::best(self.files.keys().filter_map(|path| path.strip_prefix(folder)))
    }

    fn is_needed_by_pipeline(&self, path: &str) -> bool {
        let Some((component, name)) = path.split_once('/') else {
            // A file under half the size of the largest component may be a LoRA, so keep it.
            let in_folders = self.files.iter().filter(|(path, _)| path.contains('/'));
            let is_large =
                || in_folders.map(|(_, blob)| blob.size / 2).max() <= Some(self.files[path].size);
            return !(is_second_copy(path.as_ref())
                || may_be_single_file_copy(path.as_ref()) && is_large());
        };
        match WeightVariant::of(name) {
            Some(variant) => Some(variant) == self.best_variant(&format!("{component}/")),
            None => !is_second_copy(path.as_ref()),
        }
    }

    fn weights<'a>(&'a self, shards: &'a [String]) -> Vec<&'a str> {
        if shards.iter().any(|shard| self.files.contains_key(shard)) {
            return shards.iter().map(String::as_str).collect();
        }
        if let Some((whole, _)) = self.files.get_key_value(&Stem::TRANSFORMERS.file()) {
            return vec![whole];
        }
        let at_top = || self.files.keys().map(String::as_str).filter(|path| !path.contains('/'));
        let best = self.best_variant("");
        let is_other_variant =
            |name: &str| WeightVariant::of(name).is_some_and(|variant| Some(variant) != best);
        let ending_in = |extension| -> Vec<_> {
            at_top().filter(|name| name.ends_with(extension) && !is_other_variant(name)).collect()
        };
        let safetensors = ending_in(".safetensors");
        if !safetensors.is_empty() {
            return safetensors;
        }
        let ggufs = ending_in(".gguf");
        if ggufs
            .first()
            .is_some_and(|first| ggufs.iter().all(|name| whole_gguf(name) == whole_gguf(first)))
        {
            return ggufs;
        }
        at_top().filter(|name| best.is_some() && WeightVariant::of(name) == best).collect()
    }
}

/// The name that all parts of a split GGUF share.
fn whole_gguf(path: &str) -> &str {
    Split::stem_of(path).unwrap_or(path)
}

impl Blob {
    /// The hash that the blob is cached under.
    pub fn name(&self) -> &str {
        self.lfs_sha256.as_ref().unwrap_or(&self.blob_id)
    }

    pub fn has_size_of(&self, path: &Path) -> bool {
        path.metadata().is_ok_and(|found| found.len() == self.size)
    }

    pub fn has_hash_of(&self, path: &Path) -> io::Result<bool> {
        let is_in_git = self.lfs_sha256.is_none();
        let mut hash = Context::new(if is_in_git { &SHA1_FOR_LEGACY_USE_ONLY } else { &SHA256 });
        if is_in_git {
            hash.update(format!("blob {}\0", self.size).as_bytes());
        }
        let mut file = BufReader::with_capacity(1 << 20, File::open(path)?);
        while let bytes @ [_, ..] = file.fill_buf()? {
            hash.update(bytes);
            let len = bytes.len();
            file.consume(len);
        }
        let hex: String = hash.finish().as_ref().iter().map(|byte| format!("{byte:02x}")).collect();
        Ok(hex.eq_ignore_ascii_case(self.name()))
    }
}

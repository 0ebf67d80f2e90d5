//! What libraries call the files of a model's weights.

use std::path::PathBuf;

use crate::checkpoint::paths::file_name;

const EXTENSION: &str = ".safetensors";

/// The start of those names.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Stem(&'static str);

impl Stem {
    pub const TRANSFORMERS: Self = Self("model");
    pub const DIFFUSERS: Self = Self("diffusion_pytorch_model");
    /// In a folder that has several, the first counts.
    const ALL: [Self; 4] =
        [Self::TRANSFORMERS, Self::DIFFUSERS, Self("open_clip_model"), Self("consolidated")];

    /// That of the weights among some files, variants such as `.fp16` included.
    pub fn among(paths: &[PathBuf]) -> Option<Self> {
        let is_weights =
            |stem: Self, name: String| name.starts_with(stem.0) && name.ends_with(EXTENSION);
        let is_used = |&stem: &Self| paths.iter().any(|path| is_weights(stem, file_name(path)));
        Self::ALL.into_iter().find(is_used)
    }

    /// That under which the weights of these files are written again.
    pub fn for_output(paths: &[PathBuf]) -> Self {
        let is_of_diffusers = |path: &PathBuf| file_name(path).starts_with(Self::DIFFUSERS.0);
        let of_pickles = paths.iter().any(is_of_diffusers).then_some(Self::DIFFUSERS);
        Self::among(paths).or(of_pickles).unwrap_or_default()
    }

    /// Whether a name is that of its one file, of a shard, or of their index.
    pub fn names(self, name: &str) -> bool {
        let is_number = |text: &str| text.parse::<u32>().is_ok();
        let numbers = || name.strip_prefix(self.0)?.strip_prefix('-')?.strip_suffix(EXTENSION);
        let numbers = numbers().and_then(|numbers| numbers.split_once("-of-"));
        numbers.is_some_and(|(number, count)| is_number(number) && is_number(count))
            || name == self.file()
            || name == self.index()
    }

    pub fn file(self) -> String {
        format!("{}{EXTENSION}", self.0)
    }

    /// Shards count from 1.
    pub fn shard(self, number: usize, count: usize) -> String {
        match count {
            1 => self.file(),
            _ => format!("{}-{number:05}-of-{count:05}{EXTENSION}", self.0),
        }
    }

    pub fn index(self) -> String {
        format!("{}.index.json", self.file())
    }
}

impl Default for Stem {
    fn default() -> Self {
        Self::TRANSFORMERS
    }
}

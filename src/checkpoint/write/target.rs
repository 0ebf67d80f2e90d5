//! `Target`, the public options of an output: path, layout, shard size, overwriting and resuming.

use std::path::{Path, PathBuf};

use crate::checkpoint::discover::paths::has_extension;
use crate::checkpoint::layout::Layout;

/// What to do if the output is already there.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum IfExists {
    /// Return an error.
    #[default]
    Refuse,
    /// Replace the old output once the new one is complete. Other files in its folder stay, and a
    /// folder that is not a checkpoint is still refused.
    Replace,
}

/// A place to write a checkpoint: one file if the path ends in `.safetensors` or `.gguf`, else a
/// folder. Any path converts into one with the default options.
///
/// The output appears atomically, after it is flushed to disk. On Unix, whoever cannot read the
/// source cannot read the output.
///
/// ```
/// use microscale::{IfExists, Layout, Target};
///
/// let target = Target::new("llama-mlx").layout(Layout::MLX).if_exists(IfExists::Replace);
/// assert!(target.path().ends_with("llama-mlx"));
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Target {
    path: PathBuf,
    pub(crate) layout: Option<Layout>,
    pub(crate) max_shard_size: Option<u64>,
    pub(crate) if_exists: IfExists,
    pub(crate) is_resumable: bool,
    pub(crate) base_model: Option<String>,
}

impl Target {
    /// A target with the default options: the layout that suits the model, and no overwriting.
    pub fn new(path: impl AsRef<Path>) -> Self {
        let path = path.as_ref().to_owned();
        let if_exists = IfExists::Refuse;
        Self {
            path,
            layout: None,
            max_shard_size: None,
            if_exists,
            is_resumable: false,
            base_model: None,
        }
    }

    /// The layout to write.
    pub fn layout(mut self, layout: Layout) -> Self {
        self.layout = Some(layout);
        self
    }

    /// The most bytes of tensor data in one shard. A larger tensor gets a shard to itself. By
    /// default a folder has shards of 5 GB, and a GGUF is one file. The parts of `a.gguf` are
    /// `a-00001-of-00002.gguf` and so on.
    pub fn max_shard_size(mut self, bytes: u64) -> Self {
        self.max_shard_size = Some(bytes);
        self
    }

    /// What to do if the output is already there.
    pub fn if_exists(mut self, if_exists: IfExists) -> Self {
        self.if_exists = if_exists;
        self
    }

    /// Lets a [`Plan`](crate::Plan) that stops for any reason keep its finished parts, in a hidden
    /// folder beside the path. The same plan for a resumable target then resumes, and writes
    /// the same bytes. Any other plan for that path is refused until the folder is deleted.
    pub fn resumable(mut self) -> Self {
        self.is_resumable = true;
        self
    }

    /// The Hugging Face id of the model that the weights come from, for the card and a GGUF's
    /// metadata. Without it, a source that is a local folder can only pass on what its own card says.
    pub fn base_model(mut self, id: impl Into<String>) -> Self {
        self.base_model = Some(id.into());
        self
    }

    /// The output path.
    pub fn path(&self) -> &Path {
        &self.path
    }

    pub(crate) fn is_gguf(&self) -> bool {
        has_extension(&self.path, "gguf")
    }

    pub(crate) fn is_file(&self) -> bool {
        self.is_gguf() || has_extension(&self.path, "safetensors")
    }
}

impl<P: AsRef<Path>> From<P> for Target {
    fn from(path: P) -> Self {
        Self::new(path)
    }
}

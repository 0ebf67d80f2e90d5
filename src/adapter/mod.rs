//! Merges a PEFT LoRA adapter into a checkpoint, whose tensors then read as the fine-tuned model's.

mod config;
mod merger;
mod pieces;
mod stacks;
mod stop;

mod vocabulary;

use std::path::{Path, PathBuf};

use crate::checkpoint::Checkpoint;
use crate::checkpoint::discover::folder::WeightFiles;
use crate::checkpoint::discover::json::read_config;
use crate::checkpoint::discover::names::{ADAPTER_CONFIG_FILE, ADAPTER_STEM};
use crate::checkpoint::discover::paths::has_extension;
use crate::checkpoint::read::adapters::Adapter;
use crate::container::Opener;
use crate::error::{Error, Locate, Result, ensure, error};
use crate::tokenizer::chat_templates::templates_in;
use config::Lora;
use merger::Merger;
use pieces::Pieces;

impl Checkpoint {
    /// Merges the LoRA that PEFT has saved in a folder. Nothing is read yet: the weights that it
    /// changes are summed in `f32` whenever they are read, whether or not they are quantized.
    ///
    /// Merging supports rank and alpha patterns, rsLoRA, `modules_to_save`, embeddings and
    /// transposed layers. A tokenizer or a chat template in the folder takes the place of the
    /// model's, and so do the modules of sentence-transformers.
    ///
    /// ```
    /// use microscale::{Checkpoint, Format, Plan};
    ///
    /// # let folder = tempfile::tempdir().unwrap();
    /// # let out = folder.path().join("out");
    /// let tuned = Checkpoint::open("fixtures/models/llama")?.with_adapter("fixtures/lora/adapter")?;
    /// let name = "model.layers.0.self_attn.q_proj.weight";
    /// let by_peft = Checkpoint::open("fixtures/lora/merged.safetensors")?.array(name)?;
    /// assert!((tuned.array(name)? - by_peft).iter().all(|error| error.abs() < 1e-6));
    /// Plan::quantize(&tuned, &out, Format::MXFP4)?.run()?;
    /// # Ok::<(), microscale::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// If the adapter is of another kind, such as DoRA, does not fit this model, or is merged
    /// already.
    pub fn with_adapter(self, folder: impl AsRef<Path>) -> Result<Self> {
        let folder = folder.as_ref();
        self.merge(folder).in_file(folder)
    }

    fn merge(self, folder: &Path) -> Result<Self> {
        let base = self.base_for(folder)?;
        ensure!(
            !base.files().main.iter().any(|file| has_extension(file, "gguf")),
            Unsupported,
            "cannot be merged into a GGUF, which lacks transformers' tensor names; merge it into the original model"
        );
        let config = folder.join(ADAPTER_CONFIG_FILE);
        let settings = read_config(&config)?.ok_or_else(|| missing(ADAPTER_CONFIG_FILE))?;
        let lora = Lora::new(settings).in_file(&config)?;
        let path = &weights_in(folder)?;
        let mut weights = WeightFiles::from_file(path, &Opener::default())?;
        let pieces =
            Pieces::sort(std::mem::take(&mut weights.tensors).into_values()).in_file(path)?;
        let (tensors, config) = Merger::new(&base, &lora).apply(pieces).in_file(path)?;
        let adapter = Adapter {
            folder: folder.to_owned(),
            weights: path.clone(),
            stop: stop::stop_token(folder)?,
            has_template: !templates_in(folder)?.is_empty(),
        };
        Ok(base.adapted(adapter, weights, tensors, config))
    }
}

fn weights_in(folder: &Path) -> Result<PathBuf> {
    let mut paths =
        ["safetensors", "bin"].iter().map(|end| folder.join(ADAPTER_STEM).with_extension(end));
    let found = paths.find(|path| path.symlink_metadata().is_ok());
    found.ok_or_else(|| missing(&format!("{ADAPTER_STEM}.safetensors")))
}

fn missing(file: &str) -> Error {
    error!(
        NotFound,
        "has no {file}, so it is no adapter of PEFT's; merge another kind with its own library"
    )
}

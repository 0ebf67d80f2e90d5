//! What the fuzz targets do with their files.

use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use microscale::{Checkpoint, Format, Layout, Plan, Target};
use tempfile::TempDir;

static ROOT: LazyLock<TempDir> = LazyLock::new(|| tempfile::tempdir().unwrap());

/// The parts of an input, which bytes 0xFF separate. No text holds one.
pub fn split<const N: usize>(bytes: &[u8]) -> [&[u8]; N] {
    let mut parts = bytes.splitn(N, |&byte| byte == 0xFF);
    std::array::from_fn(|_| parts.next().unwrap_or_default())
}

/// A folder with just these files, opened as a checkpoint.
pub fn open(files: &[(&str, &[u8])]) -> Option<Checkpoint> {
    let folder = ROOT.path().join("source");
    _ = std::fs::remove_dir_all(&folder);
    std::fs::create_dir(&folder).unwrap();
    for (name, bytes) in files {
        std::fs::write(folder.join(name), bytes).unwrap();
    }
    Checkpoint::open(folder).ok()
}

/// Checks it, and reads every tensor both ways.
pub fn read(checkpoint: &Checkpoint) {
    _ = microscale::check(checkpoint);
    for info in checkpoint.tensors() {
        if let Ok(array) = checkpoint.array(info.name()) {
            assert_eq!(array.shape(), info.shape());
        }
        if let Ok(tensor) = checkpoint.tensor(info.name()) {
            assert_eq!(tensor.dequantize::<f32>().shape(), info.shape());
        }
    }
}

/// Plans conversions, which is when configs, keys and tokenizers are interpreted.
pub fn plan(checkpoint: &Checkpoint) {
    _ = Plan::dequantize_to_transformers(checkpoint, out("plain"), None);
    _ = Plan::relayout(checkpoint, Target::new(out("packed")).layout(Layout::COMPRESSED_TENSORS));
    _ = Plan::quantize(checkpoint, Target::new(out("mlx")).layout(Layout::MLX), Format::MXFP4);
    plan_gguf(checkpoint);
}

pub fn plan_gguf(checkpoint: &Checkpoint) {
    _ = Plan::quantize(checkpoint, out("model.gguf"), Format::MXFP4);
}

fn out(name: impl AsRef<Path>) -> PathBuf {
    ROOT.path().join(name)
}

//! What both fuzz targets do with their files.

use std::sync::LazyLock;

use microscale::Checkpoint;
use tempfile::TempDir;

static FOLDER: LazyLock<TempDir> = LazyLock::new(|| tempfile::tempdir().unwrap());

/// Writes the files, opens them as a checkpoint, and reads every tensor both ways.
pub fn read(files: &[(&str, &[u8])]) {
    for (name, bytes) in files {
        std::fs::write(FOLDER.path().join(name), bytes).unwrap();
    }
    let Ok(checkpoint) = Checkpoint::open(FOLDER.path()) else { return };
    for info in checkpoint.tensors() {
        if let Ok(array) = checkpoint.array(info.name()) {
            assert_eq!(array.shape(), info.shape());
        }
        if let Ok(tensor) = checkpoint.tensor(info.name()) {
            assert_eq!(tensor.dequantize::<f32>().shape(), info.shape());
        }
    }
}

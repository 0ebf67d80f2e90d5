//! Small checkpoints, made without the code under test.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::fs;
use std::path::{Path, PathBuf};

use microscale::half::bf16;
use microscale::ndarray::{ArrayD, IxDyn};
use microscale::{Checkpoint, Plan, Recipe, Report, Result, Target};
use proptest::test_runner::{Config, RngSeed};
use safetensors::SafeTensors;
use serde_json::{Map, Value, json};
use tempfile::TempDir;

#[cfg(feature = "cli")]
pub use crate::binary::*;

pub const LLAMA: &str = "fixtures/models/llama";
pub const UP: &str = "model.layers.0.mlp.up_proj.weight";

pub fn seeded(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}

/// Values between -1 and 1.
pub fn random(shape: &[usize], seed: u64) -> ArrayD<f32> {
    let mut state = seed;
    ArrayD::from_shape_simple_fn(IxDyn(shape), || {
        state =
            state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        (state >> 32) as i32 as f32 / 2_f32.powi(31)
    })
}

#[derive(Clone)]
pub struct Raw {
    pub name: String,
    pub dtype: &'static str,
    pub shape: Vec<usize>,
    pub bytes: Vec<u8>,
}

pub fn raw(name: &str, dtype: &'static str, shape: &[usize], bytes: impl Into<Vec<u8>>) -> Raw {
    Raw { name: name.into(), dtype, shape: shape.into(), bytes: bytes.into() }
}

/// Random bf16 values.
pub fn dense(name: &str, shape: &[usize]) -> Raw {
    let values = random(shape, name.bytes().map(u64::from).sum());
    in_bf16(name, &(values * name.len() as f32))
}

pub fn in_f32(name: &str, shape: &[usize], values: &[f32]) -> Raw {
    raw(name, "F32", shape, bytemuck::cast_slice(values))
}

pub fn in_bf16(name: &str, values: &ArrayD<f32>) -> Raw {
    let bytes = values.iter().flat_map(|&value| bf16::from_f32(value).to_le_bytes());
    raw(name, "BF16", values.shape(), bytes.collect::<Vec<_>>())
}

/// The tensors of a folder's one file.
pub fn raws_of(folder: &Path) -> Vec<Raw> {
    let bytes = fs::read(folder.join("model.safetensors")).unwrap();
    let tensors = SafeTensors::deserialize(&bytes).unwrap().tensors().into_iter();
    tensors
        .map(|(name, item)| raw(&name, item.dtype().to_string().leak(), item.shape(), item.data()))
        .collect()
}

pub fn names_of(checkpoint: &Checkpoint) -> Vec<String> {
    checkpoint.tensors().iter().map(|tensor| tensor.name().to_owned()).collect()
}

pub fn quantized_names(report: &Report) -> Vec<&str> {
    let quantized = report.tensors.iter().filter(|tensor| tensor.format.is_some());
    quantized.map(|tensor| &*tensor.name).collect()
}

pub fn with_header(header: &str, data: &[u8]) -> Vec<u8> {
    [&(header.len() as u64).to_le_bytes(), header.as_bytes(), data].concat()
}

/// A safetensors file whose data starts at an odd offset.
pub fn file_of(tensors: &[Raw]) -> Vec<u8> {
    file_with_header(Map::new(), tensors)
}

pub fn file_with_metadata(metadata: Value, tensors: &[Raw]) -> Vec<u8> {
    file_with_header(Map::from_iter([("__metadata__".into(), metadata)]), tensors)
}

fn file_with_header(mut header: Map<String, Value>, tensors: &[Raw]) -> Vec<u8> {
    let mut data = Vec::new();
    for Raw { name, dtype, shape, bytes } in tensors {
        let offsets = [data.len(), data.len() + bytes.len()];
        header
            .insert(name.clone(), json!({"dtype": dtype, "shape": shape, "data_offsets": offsets}));
        data.extend(bytes);
    }
    let header = Value::from(header).to_string();
    with_header(&format!("{header}{}", " ".repeat(1 - header.len() % 2)), &data)
}

/// A temporary folder with a model in `source`, and room for `out`.
pub struct Scene {
    pub root: TempDir,
    pub source: PathBuf,
    pub out: PathBuf,
}

impl Scene {
    pub fn empty() -> Self {
        let root = tempfile::tempdir().unwrap();
        let source = root.path().join("the sourcé");
        let out = root.path().join("out");
        fs::create_dir(&source).unwrap();
        Self { root, source, out }
    }

    pub fn copy_of(folder: impl AsRef<Path>) -> Self {
        let scene = Self::empty();
        contents(folder.as_ref()).into_iter().for_each(|(name, bytes)| scene.write(&name, bytes));
        scene
    }

    pub fn model(config: Value, tensors: &[Raw]) -> Self {
        let scene = Self::empty();
        scene.write("config.json", config.to_string());
        scene.write("model.safetensors", file_of(tensors));
        scene
    }

    /// Each tensor in a shard of its own.
    pub fn sharded(config: Value, tensors: &[Raw]) -> Self {
        let scene = Self::empty();
        let mut map = Map::new();
        for (tensor, number) in tensors.iter().zip(1..) {
            let shard = format!("model-{number:05}-of-{:05}.safetensors", tensors.len());
            scene.write(&shard, file_of(std::slice::from_ref(tensor)));
            map.insert(tensor.name.clone(), shard.into());
        }
        scene.write("config.json", config.to_string());
        scene.write("model.safetensors.index.json", json!({"weight_map": map}).to_string());
        scene
    }

    /// One whose source is a bare file.
    pub fn file(bytes: Vec<u8>) -> Self {
        let mut scene = Self::empty();
        scene.write("model.safetensors", bytes);
        scene.source.push("model.safetensors");
        scene.out.set_extension("safetensors");
        scene
    }

    pub fn write(&self, name: &str, bytes: impl AsRef<[u8]>) {
        let path = self.source.join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, bytes).unwrap();
    }

    pub fn edit_config(&self, key: &str, value: Value) {
        let mut config = config_of(&self.source);
        config[key] = value;
        self.write("config.json", config.to_string());
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.root.path().join(name)
    }

    pub fn open(&self) -> Result<Checkpoint> {
        Checkpoint::open(&self.source)
    }

    pub fn quantize(&self, recipe: impl Into<Recipe>) -> Result<Report> {
        self.quantize_to(&self.out, recipe)
    }

    pub fn quantize_to(
        &self,
        target: impl Into<Target>,
        recipe: impl Into<Recipe>,
    ) -> Result<Report> {
        Plan::quantize(&self.open()?, target, recipe)?.run()
    }

    pub fn output(&self) -> Checkpoint {
        Checkpoint::open(&self.out).unwrap()
    }

    /// What lies beside the source, hidden entries included.
    pub fn neighbours(&self) -> Vec<String> {
        let paths = fs::read_dir(self.root.path()).unwrap().map(|entry| entry.unwrap());
        paths
            .filter(|entry| entry.path() != self.source)
            .map(|entry| entry.file_name().into_string().unwrap())
            .collect()
    }
}

pub fn with_tokenizer(model: &str) -> Scene {
    let scene = Scene::copy_of(format!("fixtures/models/{model}"));
    scene.write("tokenizer.json", include_str!("../../fixtures/models/llama/tokenizer.json"));
    scene
}

/// llama.cpp takes gpt-oss's limit to be this, whatever a config says.
pub fn fit_for_gguf(model: &str) -> Scene {
    let scene = with_tokenizer(model);
    scene.edit_config("swiglu_limit", json!(7.0));
    scene
}

/// Every file under a folder, by its path within it.
pub fn contents(folder: &Path) -> BTreeMap<String, Vec<u8>> {
    let mut files = BTreeMap::new();
    for entry in fs::read_dir(folder).unwrap().map(|entry| entry.unwrap()) {
        let path = entry.path();
        let name = entry.file_name().into_string().unwrap();
        if path.is_dir() {
            files.extend(
                contents(&path)
                    .into_iter()
                    .map(|(inner, bytes)| (format!("{name}/{inner}"), bytes)),
            );
        } else {
            files.insert(name, fs::read(path).unwrap());
        }
    }
    files
}

/// The files of an output, but for the model card that it must have.
pub fn without_card(folder: &Path) -> BTreeMap<String, Vec<u8>> {
    let mut files = contents(folder);
    files.remove("README.md").unwrap();
    files
}

pub fn config_of(folder: &Path) -> Value {
    serde_json::from_slice(&fs::read(folder.join("config.json")).unwrap()).unwrap()
}

/// A recipe that gives the same tensors in every layout: GGUF and MLX would quantize more.
pub fn layers_in(format: microscale::Format) -> Recipe {
    Recipe::new(format).keep("*{embed_tokens,lm_head}")
}

pub fn llama_config() -> Value {
    json!({"model_type": "llama"})
}

#[track_caller]
pub fn assert_fails<T: Debug>(result: Result<T>, words: &[&str]) {
    let message = result.unwrap_err().to_string();
    assert!(words.iter().all(|word| message.contains(word)), "`{message}` lacks one of {words:?}");
}

pub fn on_threads<T: Send>(threads: usize, work: impl FnOnce() -> T + Send) -> T {
    rayon::ThreadPoolBuilder::new().num_threads(threads).build().unwrap().install(work)
}

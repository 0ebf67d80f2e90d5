//! A checkpoint as a Llama-family model: loading its parts, and running them in turn.

use super::WINDOW;
use super::attention::Attention;
use super::layer::{Half, Layer, Linear, Norm};
use super::matrix::Matrix;
use crate::checkpoint::{Checkpoint, TensorInfo, first_non_finite};
use crate::error::{Locate, Result, ensure, error};
use crate::family::decoder::{
    ATTENTION, Decoder, EMBEDDING, FINAL_NORM, HEAD, HEAD_NORMS, MLP, Module, NORMS,
};
use crate::family::modules::omitted_prefix;
use crate::family::{Architecture, CONFIG_FILE, Family};
use crate::progress::Monitor;

pub(super) struct Llama<'a> {
    pub checkpoint: &'a Checkpoint,
    pub architecture: Architecture,
    pub attention: Attention,
    /// What its names lack at their start.
    omitted: &'static str,
}

impl<'a> Llama<'a> {
    /// Checks, from headers alone, that the model can be run.
    pub fn new(checkpoint: &'a Checkpoint) -> Result<Self> {
        let check = || {
            let config = checkpoint.config.as_ref();
            let config = config.ok_or_else(|| {
                error!(Unsupported, "only a model folder with a {CONFIG_FILE} can be run; for GGUF, quantize to a folder and then convert that")
            })?;
            ensure!(
                Family::of(config).decoder.as_ref().is_some_and(Decoder::is_llama),
                Unsupported,
                "model type `{}` is not one of {}",
                config.model_type(),
                Family::listed(Decoder::is_llama)
            );
            let architecture = Architecture::new(config)?;
            let window = architecture.sliding_window.unwrap_or(WINDOW);
            ensure!(
                window >= WINDOW,
                Unsupported,
                "a `sliding_window` of {window}, below {WINDOW}, is not supported"
            );
            checkpoint.tensors().iter().try_for_each(TensorInfo::check_decodable)?;
            let omitted = omitted_prefix(|name| checkpoint.find(name).is_some());
            let find = |name: &str| checkpoint.find(name.strip_prefix(omitted).unwrap_or(name));
            architecture.check_body(|name| find(name).map(TensorInfo::shape))?;
            Ok::<_, crate::Error>(Self {
                checkpoint,
                attention: Attention::new(&architecture)?,
                architecture,
                omitted,
            })
        };
        check().in_file(checkpoint.path())
    }

    /// The residual stream that enters the first layer.
    pub fn embed(&self, tokens: &[u32]) -> Result<Matrix> {
        let (table, len) =
            (self.checkpoint.info(self.stored(EMBEDDING.name))?, self.architecture.vocabulary_len);
        let (mut stream, mut row) =
            (Matrix::zeros(self.architecture.hidden_len, tokens.len()), Vec::new());
        for (column, token) in tokens.iter().map(|&token| token as usize).enumerate() {
            ensure!(
                token < len,
                InvalidFile,
                "the tokenizer gave token {token}, but the model has {len}"
            );
            table.read(
                table.geometry(),
                &table.geometry().window_of(token..token + 1),
                &mut row,
            )?;
            stream.col_as_slice_mut(column).copy_from_slice(&row);
        }
        Ok(stream)
    }

    /// The names of the weights that the layers multiply by.
    pub fn projections(&self) -> impl Iterator<Item = String> {
        let in_layer = |layer| ATTENTION.iter().chain(MLP).map(move |own| own.in_layer(layer));
        (0..self.architecture.layers).flat_map(in_layer).map(|name| self.stored(&name).to_owned())
    }

    pub fn layer(&self, index: usize) -> Result<Layer> {
        let norm = |module: &Module| self.norm(&module.in_layer(index));
        let [q, k, v, o] = ATTENTION.map(|module| self.linear(&module.in_layer(index)));
        let [gate, up, down] = MLP.map(|module| self.linear(&module.in_layer(index)));
        let has_head_norms = self.architecture.decoder.has(HEAD_NORMS);
        Ok(Layer {
            attention: Half { norm: norm(&NORMS[0])?, inputs: [q?, k?, v?], output: o? },
            head_norms: if has_head_norms {
                Some([norm(&HEAD_NORMS[0])?, norm(&HEAD_NORMS[1])?])
            } else {
                None
            },
            mlp: Half { norm: norm(&NORMS[1])?, inputs: [gate?, up?], output: down? },
        })
    }

    pub fn final_norm(&self) -> Result<Norm> {
        self.norm(FINAL_NORM.name)
    }

    /// An embedding model may have none, and can still be calibrated on a text.
    pub fn head_name(&self) -> Result<&'static str> {
        let shape = self.checkpoint.find(HEAD.name).map(TensorInfo::shape);
        self.architecture.check_head(shape).in_file(self.checkpoint.path())?;
        Ok(if shape.is_some() { HEAD.name } else { EMBEDDING.name })
    }

    pub fn head(&self) -> Result<Linear> {
        self.linear(self.head_name()?)
    }

    /// What the output head sees, for whole windows. Each layer is one unit of progress.
    pub fn run(&self, tokens: &[u32], monitor: &Monitor<'_>) -> Result<Matrix> {
        let mut stream = self.embed(tokens)?;
        for index in 0..self.architecture.layers {
            self.layer(index)?.run(&self.attention, &mut stream);
            monitor.advance(1)?;
        }
        Ok(self.final_norm()?.apply(&stream))
    }

    fn stored<'n>(&self, name: &'n str) -> &'n str {
        name.strip_prefix(self.omitted).unwrap_or(name)
    }

    fn norm(&self, name: &str) -> Result<Norm> {
        let name = self.stored(name).to_owned();
        Ok(Norm {
            weight: self.vector(&name)?,
            name,
            epsilon: self.architecture.norm_epsilon as f32,
        })
    }

    fn vector(&self, name: &str) -> Result<Vec<f32>> {
        Ok(self.matrix(name)?.col_as_slice(0).to_vec())
    }

    fn linear(&self, weight: &str) -> Result<Linear> {
        let weight = self.stored(weight);
        let name = weight.strip_suffix(".weight").unwrap_or(weight).to_owned();
        let bias =
            self.checkpoint.find(&format!("{name}.bias")).map(|bias| self.vector(bias.name()));
        Ok(Linear { weight: self.matrix(weight)?, bias: bias.transpose()?, name })
    }

    /// A tensor with its rows as columns.
    fn matrix(&self, name: &str) -> Result<Matrix> {
        let tensor = self.checkpoint.info(name)?;
        let (axis, geometry, mut values) = (tensor.row_axis(), tensor.geometry(), Vec::new());
        let mut matrix = Matrix::zeros(geometry.row_len, geometry.rows());
        for window in tensor.windows(axis) {
            tensor.read::<f32>(geometry, &window, &mut values)?;
            if let Some(at) = first_non_finite(&values) {
                return tensor.blame(Err(error!(
                    NonFinite,
                    "has {} at {:?}",
                    values[at],
                    tensor.place(geometry, &window, at)
                )));
            }
            for (row, values) in window.rows.clone().zip(values.chunks(window.columns.len())) {
                matrix.col_as_slice_mut(row)[window.columns.clone()].copy_from_slice(values);
            }
        }
        Ok(if geometry.inner == 1 { matrix } else { matrix.transpose().to_owned() })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn logits_are_those_of_transformers() {
        let expected = Checkpoint::open("fixtures/models/logits.safetensors").unwrap();
        let tokens: Vec<_> = (0..WINDOW as u32).map(|position| position * position % 283).collect();
        for name in ["llama", "mistral", "qwen2", "qwen3"] {
            let checkpoint = Checkpoint::open(format!("fixtures/models/{name}")).unwrap();
            let model = Llama::new(&checkpoint).unwrap();
            let logits =
                model.head().unwrap().apply(&model.run(&tokens, &Monitor::silent()).unwrap());
            for (index, expected) in expected.array(name).unwrap().indexed_iter() {
                let found = logits[(index[1], 73 * index[0])];
                assert!(
                    (found - expected).abs() < 2e-4,
                    "{name} at {index:?}: {found}, not {expected}"
                );
            }
        }
    }
}

//! [`Recipe`]: the options for quantizing a checkpoint, such as formats, glob patterns, scale rule,
//! target size and calibration.

pub(super) mod assignment;
pub(super) mod dense_type;
pub(super) mod file;
pub(super) mod patterns;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::{DenseType, Gpu, ImportanceMatrix};
use crate::block::ScaleRule;
use crate::checkpoint::{Activations, KvCache};
use crate::encoding::Encoding;
use crate::encoding::method::Method;
use crate::family::Role;
#[cfg(feature = "model")]
use crate::model::Calibration;
use crate::tensor::{Format, MxTensor};
use patterns::literal;

/// Which tensors of a checkpoint are quantized, and how. A [`Format`] converts into one.
///
/// By default the weights of linear layers are quantized along their input axis. Norms, biases,
/// convolutions, routers, vision and audio towers, and whatever the layout cannot hold are kept as
/// they are. So are the embedding and the output head, but in GGUF and MLX, which give them a wide
/// format.
///
/// Patterns are globs over the name of a tensor or of its module, in which `*` also matches dots.
/// Where several match, the last one wins. [`Plan::quantize`](crate::Plan::quantize) has an
/// example.
#[derive(Clone, Debug)]
#[must_use]
pub struct Recipe {
    pub(in crate::convert) format: Encoding,
    /// The format of routed experts, if it is another.
    pub(in crate::convert) expert_format: Option<Encoding>,
    /// Whether the format is left to the output's layout.
    pub(in crate::convert) is_default: bool,
    /// Whether the embedding and the head are quantized without a pattern, where engines run that.
    pub(in crate::convert) quantizes_vocabulary: bool,
    pub(in crate::convert) scale_rule: Option<ScaleRule>,
    pub(in crate::convert) patterns: Vec<Pattern>,
    /// Prequantized tensors by name. Each also has an entry in `patterns`.
    pub(in crate::convert) tensors: BTreeMap<String, MxTensor>,
    /// The largest input of the layers of some of `tensors`.
    pub(in crate::convert) input_amaxes: BTreeMap<String, f32>,
    /// The source's tensors whose inputs calibration sees, once planning knows them.
    pub(in crate::convert) reached: Option<Arc<BTreeSet<usize>>>,
    pub(in crate::convert) activations: Activations,
    pub(in crate::convert) kv_cache: Option<KvCache>,
    pub(in crate::convert) gpu: Option<Gpu>,
    /// The flags that `gpu` stands for, once planning knows them.
    pub(in crate::convert) gpu_flags: Option<String>,
    pub(in crate::convert) dtype: Option<DenseType>,
    /// The size of each output, if formats are to be mixed for it.
    pub(in crate::convert) limits: Vec<SizeLimit>,
    pub(in crate::convert) importance_matrix: Option<ImportanceMatrix>,
    /// Whether the formats are, or were, chosen for a target size.
    pub(in crate::convert) is_mix: bool,
    #[cfg(feature = "model")]
    pub(crate) calibration: Option<Calibration>,
}

/// The size that a mix of formats may take.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(in crate::convert) enum SizeLimit {
    /// Of all files of the output.
    Bytes(u64),
    /// For each weight, of the tensors alone.
    Bits(f64),
    /// That of the tensors in the engine's usual 4-bit file.
    Usual,
}

/// A glob over tensor names, and the format of its matches.
#[derive(Clone, Debug)]
pub(crate) struct Pattern {
    pub glob: String,
    /// `None` keeps the matches dense.
    pub format: Option<Encoding>,
}

impl Recipe {
    /// Rounds linear weights to `format`.
    pub fn new(format: impl Into<Encoding>) -> Self {
        Self {
            format: format.into(),
            expert_format: None,
            is_default: false,
            quantizes_vocabulary: true,
            scale_rule: None,
            patterns: Vec::new(),
            tensors: BTreeMap::new(),
            input_amaxes: BTreeMap::new(),
            reached: None,
            activations: Activations::Dense,
            kv_cache: None,
            gpu: None,
            gpu_flags: None,
            dtype: None,
            limits: Vec::new(),
            importance_matrix: None,
            is_mix: false,
            #[cfg(feature = "model")]
            calibration: None,
        }
    }

    /// Replaces the rule that was measured best: [`ScaleRule::Even`] for MXFP4,
    /// [`ScaleRule::Mse`] for the other MX formats, and ModelOpt's formula for NVFP4. Beside MX
    /// formats, NVFP4 keeps its formula unless the rule is `Mse`. Weights that are calibrated get
    /// the scales that calibration finds, under no rule.
    pub fn scale_rule(mut self, rule: ScaleRule) -> Self {
        self.scale_rule = Some(rule);
        self
    }

    /// Leaves the matching tensors dense.
    pub fn keep(mut self, glob: impl Into<String>) -> Self {
        self.patterns.push(Pattern { glob: glob.into(), format: None });
        self
    }

    /// Quantizes the matching matrices to `format`, even those that are kept by default.
    pub fn set(mut self, glob: impl Into<String>, format: impl Into<Encoding>) -> Self {
        self.patterns.push(Pattern { glob: glob.into(), format: Some(format.into()) });
        self
    }

    /// Writes a prequantized tensor unchanged, in place of the source's tensor of this name. It
    /// counts as a pattern that [sets](Self::set) its format.
    ///
    /// ```
    /// use microscale::{Checkpoint, Format, Plan, Quantizer, Recipe};
    ///
    /// # let folder = tempfile::tempdir().unwrap();
    /// # let out = folder.path().join("out");
    /// let source = Checkpoint::open("fixtures/models/llama")?;
    /// let name = "model.layers.0.mlp.down_proj.weight";
    /// let given = Quantizer::new(Format::MXFP8_E4M3).quantize(&(source.array(name)? * 0.9))?;
    /// Plan::quantize(&source, &out, Recipe::new(Format::MXFP4).tensor(name, given.clone()))?.run()?;
    /// assert_eq!(Checkpoint::open(&out)?.tensor(name)?, given);
    /// # Ok::<(), microscale::Error>(())
    /// ```
    pub fn tensor(mut self, name: impl Into<String>, tensor: MxTensor) -> Self {
        let name = name.into();
        self = self.set(literal(&name), tensor.format());
        self.tensors.insert(name, tensor);
        self.quantizes_vocabulary = false;
        self
    }

    /// The largest magnitude among the inputs of a [prequantized tensor](Self::tensor)'s layer. NVFP4
    /// [activations](Self::activations) take their global scale from it.
    pub fn input_amax(mut self, name: impl Into<String>, amax: f32) -> Self {
        self.input_amaxes.insert(name.into(), amax);
        self
    }

    /// Mixes formats so that all files of the output take at most `bytes`, with the least loss.
    ///
    /// A format that the recipe names becomes the narrowest to choose from. Every weight that no pattern
    /// decides, the embedding and the head get a format that the layout holds and its engines run.
    /// The choice goes by each tensor's measured sensitivity if the recipe calibrates, and else by
    /// its quantization error and its role. [`Plan::recipe`](crate::Plan::recipe) has the outcome.
    ///
    /// ```
    /// use microscale::{Checkpoint, Format, Plan, Recipe};
    ///
    /// # let folder = tempfile::tempdir().unwrap();
    /// # let out = folder.path().join("out.gguf");
    /// let source = Checkpoint::open("fixtures/models/llama")?;
    /// Plan::quantize(&source, &out, Recipe::new(Format::MXFP4).target_size(60_000))?.run()?;
    /// assert!((58_800..=60_000).contains(&out.metadata()?.len()));
    /// # Ok::<(), microscale::Error>(())
    /// ```
    pub fn target_size(self, bytes: u64) -> Self {
        Self { limits: vec![SizeLimit::Bytes(bytes)], is_mix: true, ..self }
    }

    /// Like [`target_size`](Self::target_size), for a model of at most so many
    /// [bits a weight](crate::Report::bits_per_weight).
    pub fn bits(self, bits: f64) -> Self {
        Self { limits: vec![SizeLimit::Bits(bits)], is_mix: true, ..self }
    }

    /// Weighs each input channel's error by llama.cpp's importance matrix, in rounding and in
    /// choosing a mix. The output must be a GGUF.
    pub fn importance_matrix(self, matrix: ImportanceMatrix) -> Self {
        Self { importance_matrix: Some(matrix), ..self }
    }

    /// What the checkpoint tells engines to do with activations.
    pub fn activations(mut self, activations: Activations) -> Self {
        self.activations = activations;
        self
    }

    /// What the checkpoint tells engines to hold keys and values in. FP8 needs calibration.
    pub fn kv_cache(self, kv_cache: KvCache) -> Self {
        Self { kv_cache: Some(kv_cache), ..self }
    }

    /// Chooses what suits a GPU, wherever the recipe and the target leave that open.
    ///
    /// | GPU | MLPs and experts | Attention | KV cache | Layout |
    /// |---|---|---|---|---|
    /// | Hopper | FP8 | FP8 | dense | compressed-tensors |
    /// | Blackwell | NVFP4, with 4-bit inputs | FP8 | FP8 | compressed-tensors |
    /// | MI355 | MXFP4, with 4-bit inputs | FP8 | FP8 | Quark |
    ///
    /// The last two calibrate, on text that the model samples if the recipe has none. A
    /// [target size](Self::target_size) mixes only formats that run as declared on that GPU.
    ///
    /// ```
    /// use microscale::{Checkpoint, Gpu, GpuSupport, Plan, Recipe};
    ///
    /// # let folder = tempfile::tempdir().unwrap();
    /// # let out = folder.path().join("out");
    /// let source = Checkpoint::open("fixtures/models/llama")?;
    /// let report = Plan::quantize(&source, &out, Recipe::default().gpu(Gpu::Hopper))?.run()?;
    /// let vllm = report.engines.iter().find(|engine| engine.name == "vLLM").unwrap();
    /// assert_eq!(vllm.gpus[&Gpu::Hopper], GpuSupport::AsDeclared);
    /// # Ok::<(), microscale::Error>(())
    /// ```
    pub fn gpu(self, gpu: Gpu) -> Self {
        Self { gpu: Some(gpu), ..self }
    }

    /// The dtype of the floats that stay dense, except those that an engine needs in `f32`. By
    /// default each keeps its dtype.
    pub fn dtype(mut self, dtype: DenseType) -> Self {
        self.dtype = Some(dtype);
        self
    }

    /// Chooses codes and scales by their effect on a [language model](crate::model), with GPTQ and
    /// smoothing, instead of by rounding to nearest.
    #[cfg(feature = "model")]
    pub fn calibration(mut self, calibration: Calibration) -> Self {
        self.calibration = Some(calibration);
        self
    }

    pub(in crate::convert) fn calibrates(&self) -> bool {
        #[cfg(feature = "model")]
        if self.calibration.is_some() {
            return true;
        }
        false
    }

    fn rule_for(&self, format: Format) -> Option<ScaleRule> {
        let best = if format.element_type().bits() == 4 { ScaleRule::Even } else { ScaleRule::Mse };
        if format.is_mx() {
            return Some(self.scale_rule.unwrap_or(best));
        }
        // A rule for powers of two is meant for the MX formats, if there are any.
        let has_mx = self.formats().any(Encoding::is_mx);
        self.scale_rule.filter(|&rule| rule == ScaleRule::Mse || !has_mx)
    }

    pub(in crate::convert) fn method(&self, encoding: Encoding) -> Method {
        let rule = encoding.format().and_then(|format| self.rule_for(format));
        Method { encoding, rule, has_global_scale: encoding == Format::NVFP4 }
    }

    /// The format of a tensor that no pattern decides.
    pub(in crate::convert) fn format_for(&self, role: Role) -> Encoding {
        self.expert_format.filter(|_| role.is_expert()).unwrap_or(self.format)
    }

    /// Every format that the recipe names.
    pub(in crate::convert) fn formats(&self) -> impl Iterator<Item = Encoding> {
        [self.format]
            .into_iter()
            .chain(self.expert_format)
            .chain(self.patterns.iter().filter_map(|pattern| pattern.format))
    }
}

impl Default for Recipe {
    /// What the command does without `--format`. A GGUF or an MLX folder is MXFP4 with its sensitive
    /// tensors in wider formats, at the size of that engine's usual 4-bit file. Any other output takes
    /// its [usual format](crate::Target::usual_format), but experts that transformers would misread in
    /// NVFP4 take MXFP4. So does everything under a scale rule, or with uncalibrated activations. With
    /// a size, a mix may take any format that the engine runs fast.
    fn default() -> Self {
        Self { is_default: true, ..Self::new(Format::MXFP4) }
    }
}

impl<F: Into<Encoding>> From<F> for Recipe {
    fn from(format: F) -> Self {
        Self::new(format)
    }
}

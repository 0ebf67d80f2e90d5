//! The options of the commands, and the calls into the library that they stand for.
//!
//! They are declared here alone. The Python package writes its keywords as flags for [`parse`].

use std::collections::{BTreeMap, HashSet};
use std::ffi::OsString;
use std::fmt::Display;
use std::num::NonZeroUsize;
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow, bail, ensure};
use bytesize::ByteSize;
use clap::error::{ContextKind, ErrorKind};
use clap::{ArgGroup, ArgMatches, Args, Command};
use regex::{Captures, Regex};

use super::new_file::NewFile;
use super::terminal::print_stderr;
use crate::convert::Pattern;
use crate::model::{Calibration, Calibrator, Effort, Evaluation, RunnerOptions, Text};
use crate::{
    Activations, Checkpoint, Comparison, DenseType, Encoding, Filter, Gpu, IfExists,
    ImportanceMatrix, KvCache, Layout, Plan, Progress, Recipe, ScaleRule, Target,
};

/// Reads options from flags. Errors name them as Python's keywords.
pub fn parse<T: Args>(flags: Vec<OsString>) -> Result<T> {
    let matches =
        T::augment_args(Command::new("").no_binary_name(true)).try_get_matches_from(flags);
    matches.and_then(|matches| T::from_arg_matches(&matches)).map_err(|error| {
        let text = match (error.kind(), error.get(ContextKind::InvalidArg)) {
            (ErrorKind::MissingRequiredArgument, Some(needed)) => {
                format!("these keywords need {}", needed.to_string().replace('|', " or "))
            }
            _ => error.to_string().lines().next().unwrap_or_default().replacen("error: ", "", 1),
        };
        let flag = Regex::new(r"<?--([a-z-]+)( <[^>]*>)?>?").expect("it is well-formed");
        anyhow!("{}", flag.replace_all(&text, |found: &Captures<'_>| found[1].replace('-', "_")))
    })
}

#[derive(Args, Debug)]
pub struct Output {
    /// A folder, or one file if it ends in .safetensors or .gguf
    out: PathBuf,
    /// Replace the checkpoint at OUT; other files there stay
    #[arg(long)]
    force: bool,
    /// Keep finished work when interrupted, and go on from it
    #[arg(long)]
    resume: bool,
    /// Show what would be written, and write nothing
    #[arg(long)]
    pub dry_run: bool,
    /// The size of each shard, such as 500MB or 2GiB [default: 5GB in a folder; a GGUF is not split]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    max_shard_size: Option<u64>,
    /// The source's Hugging Face id, for the card, where the source is a local folder
    #[arg(long, value_name = "ID")]
    base_model: Option<String>,
}

impl Output {
    pub fn target(&self, layout: Option<Layout>) -> Target {
        self.target_at(&self.out, layout)
    }

    fn target_at(&self, out: &Path, layout: Option<Layout>) -> Target {
        let if_exists = if self.force { IfExists::Replace } else { IfExists::Refuse };
        let target = Target::new(out).if_exists(if_exists);
        let target = self.base_model.iter().fold(target, Target::base_model);
        let target = self.max_shard_size.into_iter().fold(target, Target::max_shard_size);
        let target = if self.resume { target.resumable() } else { target };
        layout.into_iter().fold(target, Target::layout)
    }
}

#[derive(Args, Debug)]
pub struct Quantize {
    #[command(flatten)]
    pub output: Output,
    /// compressed-tensors, modelopt, quark, mlx, gpt-oss, gguf, torchao, comfyui or native [default: what suits the model and format]
    #[arg(long, value_name = "L")]
    layout: Option<Layout>,
    /// Write the formats that were chosen to a JSON file, also in a dry run
    #[arg(long, value_name = "FILE")]
    save_recipe: Option<PathBuf>,
    #[command(flatten)]
    pub recipe: RecipeOptions,
    /// Mix formats to so many bits a weight; several sizes, such as 3.5,4.5, need {bits} in OUT
    #[arg(long, value_name = "B,..", value_delimiter = ',', value_parser = parse_bits, conflicts_with = "target_size")]
    bits: Vec<f64>,
}

impl Quantize {
    pub fn has_several_outputs(&self) -> bool {
        self.outputs() > 1
    }

    pub(super) fn outputs(&self) -> usize {
        self.bits.len().max(1)
    }

    /// The calibrator that planning will make, which knows its cost before that does half the work.
    /// The recipe keeps its runner, which may be slow to load.
    pub(super) fn calibrator(
        &self,
        source: &Checkpoint,
        recipe: &mut Recipe,
    ) -> Result<Option<Calibrator>> {
        let sized = self.bits.iter().copied().fold(recipe.clone(), Recipe::bits);
        let calibrator =
            sized.for_output(source, &self.output.target(self.layout))?.calibrator(source)?;
        if let Some((calibration, calibrator)) =
            recipe.calibration.as_mut().zip(calibrator.as_ref())
        {
            calibration.runner = Some(calibrator.runner.clone());
        }
        Ok(calibrator)
    }

    /// A plan for each output that is still to be written. Saves its recipe if that is asked for.
    pub fn plans<'a>(
        &self,
        source: &'a Checkpoint,
        recipe: Recipe,
        observer: impl FnMut(Progress) -> ControlFlow<()> + Send,
    ) -> Result<Vec<Plan<'a>>> {
        let Output { ref out, force, resume, .. } = self.output;
        let mut sizes: Vec<_> = self.bits.iter().copied().map(Some).collect();
        sizes.extend(self.bits.is_empty().then_some(None));
        let has_bits = |path: &Path| path.to_string_lossy().contains(BITS);
        ensure!(
            !has_bits(out) || !self.bits.is_empty(),
            "{BITS} in {} needs --bits",
            out.display()
        );
        if self.has_several_outputs() {
            for path in [out].into_iter().chain(&self.save_recipe) {
                ensure!(has_bits(path), "several sizes need {BITS} in {}", path.display());
            }
            let distinct: HashSet<_> = self.bits.iter().map(|bits| bits.to_bits()).collect();
            ensure!(distinct.len() == sizes.len(), "a size is given twice");
            // An interrupted run has finished some sizes.
            for bits in
                sizes.extract_if(.., |&mut bits| resume && !force && with_bits(out, bits).exists())
            {
                let path = with_bits(out, bits);
                print_stderr(&format!(
                    "{} exists, and is left as it is, whatever options made it",
                    path.display()
                ));
            }
        }
        let outs: Vec<_> = sizes.iter().map(|&bits| with_bits(out, bits)).collect();
        let recipe_paths: Vec<_> = self
            .save_recipe
            .iter()
            .flat_map(|path| sizes.iter().map(|&bits| with_bits(path, bits)))
            .collect();
        let files = recipe_paths
            .iter()
            .zip(&outs)
            .map(|(path, out)| NewFile::recipe(path, out, force, resume));
        let files = files.collect::<Result<Vec<_>>>()?;

        let targets = outs.iter().map(|out| self.output.target_at(out, self.layout));
        let plans = match self.bits.is_empty() {
            true => vec![Plan::quantize_with(
                source,
                self.output.target(self.layout),
                recipe,
                observer,
            )?],
            false => Plan::quantize_to_bits(
                source,
                targets.zip(sizes.iter().flatten().copied()),
                recipe,
                observer,
            )?,
        };
        for (file, recipe) in files.into_iter().zip(plans.iter().filter_map(Plan::recipe)) {
            file.write(&recipe.to_json())?;
        }
        Ok(plans)
    }
}

/// What stands for `--bits` in a path.
const BITS: &str = "{bits}";

fn with_bits(path: &Path, bits: Option<f64>) -> PathBuf {
    let named = path.to_str().zip(bits).map(|(path, bits)| path.replace(BITS, &bits.to_string()));
    named.map_or_else(|| path.into(), PathBuf::from)
}

#[derive(Args, Debug)]
#[command(group = ArgGroup::new("run").multiple(true).args(["calibrate", "self_calibrate"]))]
pub struct RecipeOptions {
    /// mxfp4, mxfp6-e2m3, mxfp6-e3m2, mxfp8-e4m3, mxfp8-e5m2, mxint8, nvfp4 or nvfp4-e5m3; for GPU servers also fp8 or fp8-block; in a GGUF also q3_k, q4_k, q5_k, q6_k, q5_0, q8_0, iq4_nl or iq4_xs [default: a mix at the usual 4-bit size for GGUF and MLX, mxfp4 for quark, gpt-oss, native and most experts, else nvfp4]
    #[arg(long, value_name = "F")]
    format: Option<Encoding>,
    /// Choose what suits hopper (H100, H200), blackwell (B200, B300) or mi355; other options add to it, and it samples a text if it needs one
    #[arg(
        long,
        value_name = "GPU",
        group = "run",
        conflicts_with = "recipe",
        ignore_case = true,
        hide_possible_values = true
    )]
    gpu: Option<Gpu>,
    /// Mix formats so that the whole output fits, such as 85MB or 4.5GiB, and loses least; --format is then the narrowest
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    target_size: Option<u64>,
    /// Take the formats from such a file; other options add to it
    #[arg(long, value_name = "FILE", conflicts_with = "format")]
    recipe: Option<PathBuf>,
    /// floor, even, ceil, rceil, mse or ocp-1.1; calibration chooses its own scales instead [default: even for mxfp4, mse for other MX formats]
    #[arg(long, value_name = "R", conflicts_with = "calibration")]
    scale_rule: Option<ScaleRule>,
    /// Leave matching tensors dense; among --keep and --set, the last match wins
    #[arg(long, value_name = "GLOB")]
    keep: Vec<String>,
    /// Give matching matrices this format, even those that are kept by default; F may be `keep`
    #[arg(long, value_name = "GLOB=F")]
    set: Vec<Pattern>,
    /// The type of the tensors that stay dense: bf16, f16 or f32 [default: each keeps its own]
    #[arg(long)]
    dtype: Option<DenseType>,
    /// Tell engines to quantize activations too, at run time (for GPU servers; nvfp4 needs calibration)
    #[arg(long)]
    dynamic_activations: bool,
    /// Tell engines to hold keys and values in fp8, under scales that calibration measures, or dense
    #[arg(long, value_name = "T", hide_possible_values = true)]
    kv_cache: Option<KvCache>,
    /// Lose less, by calibrating on this text (plain, or JSON Lines with `text` or `messages`) and on some that the model samples
    #[arg(long, value_name = "FILE", group = "calibration")]
    calibrate: Option<PathBuf>,
    /// Lose less in a GGUF of any architecture, by llama.cpp's importance matrix
    #[arg(long, value_name = "FILE", conflicts_with_all = ["calibration", "scale_rule"])]
    imatrix: Option<PathBuf>,
    /// Calibrate on the file of --calibrate alone
    #[arg(long, requires = "calibrate", conflicts_with = "self_calibrate")]
    text_only: bool,
    /// Calibrate on text that the model samples itself
    #[arg(long, group = "calibration")]
    self_calibrate: bool,
    /// low is one pass, for ranges and the importance of channels; high loses less than normal, mostly by more text, and takes five times as long
    #[arg(
        long,
        value_name = "E",
        default_value = "normal",
        requires = "run",
        hide_possible_values = true
    )]
    effort: Effort,
    /// The most windows of 512 tokens to calibrate on [default: 30, 96 at high effort, and at low effort 8, or 4 without a text]
    #[arg(long, value_name = "N", requires = "run")]
    windows: Option<NonZeroUsize>,
    /// The seed of the text that the model samples
    #[arg(long, default_value_t = 0, requires = "run")]
    seed: u64,
    #[command(flatten)]
    runner: RunnerOptions,
    /// A text in memory, in place of the file to calibrate on.
    #[arg(skip)]
    pub documents: Option<Text>,
}

impl RecipeOptions {
    /// Merges `--keep` into `--set`, in the order in which they were typed.
    pub(super) fn order_patterns(&mut self, matches: &ArgMatches) {
        let positions = |flag| matches.indices_of(flag).into_iter().flatten();
        let kept = self.keep.drain(..).map(|glob| Pattern { glob, format: None });
        let all: BTreeMap<_, _> =
            positions("keep").zip(kept).chain(positions("set").zip(self.set.drain(..))).collect();
        self.set = all.into_values().collect();
    }

    pub fn build(&self) -> Result<Recipe> {
        let named = || Ok(self.format.map(Recipe::new).unwrap_or_default());
        let mut recipe = self.recipe.as_ref().map_or_else(named, Recipe::read)?;
        let matrix = self.imatrix.as_ref().map(ImportanceMatrix::read).transpose()?;
        recipe = matrix.into_iter().fold(recipe, Recipe::importance_matrix);
        recipe = self.scale_rule.into_iter().fold(recipe, Recipe::scale_rule);
        recipe = self.target_size.into_iter().fold(recipe, Recipe::target_size);
        recipe = self.gpu.into_iter().fold(recipe, Recipe::gpu);
        recipe = self.kv_cache.into_iter().fold(recipe, Recipe::kv_cache);
        recipe = self.dtype.into_iter().fold(recipe, Recipe::dtype);
        recipe = self.set.iter().fold(recipe, |recipe, Pattern { glob, format }| match *format {
            Some(format) => recipe.set(glob, format),
            None => recipe.keep(glob),
        });
        recipe = self.keep.iter().fold(recipe, Recipe::keep);
        if self.dynamic_activations {
            recipe = recipe.activations(Activations::Dynamic);
        }
        Ok(self.calibration()?.into_iter().fold(recipe, Recipe::calibration))
    }

    fn calibration(&self) -> Result<Option<Calibration>> {
        let is_asked_for = self.effort != Effort::Normal || self.windows.is_some();
        let needs_scales = |gpu: Gpu| gpu.has_fp4() || self.kv_cache == Some(KvCache::Fp8);
        let gpu_calibrates = self.gpu.is_some_and(|gpu| is_asked_for || needs_scales(gpu));
        let calibration = match text_of(self.calibrate.as_deref(), self.documents.as_ref())? {
            Some(text) if self.text_only => Calibration::only_on(text),
            Some(text) => Calibration::on(text).seed(self.seed),
            None if self.self_calibrate || gpu_calibrates => Calibration::self_sampled(self.seed),
            None if self.gpu.is_some() || self.runner == RunnerOptions::default() => {
                return Ok(None);
            }
            None => bail!(
                "only calibration runs the model, so a device or remote code needs a text or self-calibration"
            ),
        };
        let mut calibration = calibration.effort(self.effort);
        calibration.runner_options = self.runner.clone();
        Ok(Some(
            self.windows.into_iter().map(NonZeroUsize::get).fold(calibration, Calibration::windows),
        ))
    }
}

#[derive(Args, Debug)]
pub struct Dequantize {
    #[command(flatten)]
    pub output: Output,
    /// The type of the decoded or merged tensors: bf16, f16 or f32; others stay as they are [default: the config's, else bf16]
    #[arg(long)]
    dtype: Option<DenseType>,
    /// Give a GGUF or mlx-lm checkpoint the names, config and tokenizer that transformers loads
    #[arg(long)]
    to_transformers: bool,
}

impl Dequantize {
    pub fn plan<'a>(&self, source: &'a Checkpoint) -> Result<Plan<'a>> {
        let plan =
            if self.to_transformers { Plan::dequantize_to_transformers } else { Plan::dequantize };
        Ok(plan(source, self.output.target(None), self.dtype)?)
    }
}

#[derive(Args, Debug)]
pub struct Convert {
    #[command(flatten)]
    pub output: Output,
    /// compressed-tensors, modelopt, quark, mlx, gpt-oss, gguf, torchao, comfyui or native [default for a .gguf OUT: gguf]
    #[arg(long, value_name = "L")]
    layout: Option<Layout>,
}

impl Convert {
    pub(super) fn lacks_layout(&self) -> bool {
        self.layout.is_none() && !self.output.target(None).is_gguf()
    }

    pub fn plan<'a>(&self, source: &'a Checkpoint) -> Result<Plan<'a>> {
        Ok(Plan::relayout(source, self.output.target(self.layout))?)
    }
}

#[derive(Args, Debug)]
pub struct Listing {
    /// Give every tensor a row, instead of folding layers and experts
    #[arg(long)]
    pub all: bool,
    /// Take only the tensors whose name or module matches, as in '*.layers.0.*'
    #[arg(long, value_name = "GLOB", value_parser = |glob: &str| Filter::new([glob]).map(|_| glob.to_owned()))]
    filter: Vec<String>,
}

impl Listing {
    pub fn filter(&self) -> Result<Filter> {
        Ok(Filter::new(&self.filter)?)
    }
}

/// A result as text, with a row for every tensor if `all` are asked for.
pub fn listed(result: &impl Display, all: bool) -> impl Display {
    std::fmt::from_fn(move |f| if all { write!(f, "{result:#}") } else { write!(f, "{result}") })
}

#[derive(Args, Debug)]
pub struct Compare {
    #[command(flatten)]
    pub listing: Listing,
    /// Also write a self-contained page
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    /// Replace that page if it exists
    #[arg(long, requires = "html")]
    force: bool,
}

impl Compare {
    /// `names` are those under which the user gave the two checkpoints.
    pub fn run(
        &self,
        [reference, candidate]: [&Checkpoint; 2],
        names: [&Path; 2],
        observer: impl FnMut(Progress) -> ControlFlow<()> + Send,
    ) -> Result<Comparison> {
        let page = self.html.as_ref().map(|path| NewFile::page(path, self.force)).transpose()?;
        let comparison =
            crate::compare_filtered(reference, candidate, &self.listing.filter()?, observer)?;
        page.map(|page| page.write(&comparison.to_html(names[0], names[1]))).transpose()?;
        Ok(comparison)
    }
}

#[derive(Args, Debug)]
pub struct Eval {
    /// Plain text, or JSON Lines with `text` or `messages` [default: text that the original samples]
    #[arg(long, value_name = "FILE")]
    text: Option<PathBuf>,
    /// Score the original's answers to 32 built-in prompts, and count each model's answers that do not end or that loop
    #[arg(long, conflicts_with = "text")]
    answers: bool,
    /// Like --answers, with these prompts: one a line, or JSON Lines with `text` or `messages`
    #[arg(long, value_name = "FILE", conflicts_with = "text")]
    prompts: Option<PathBuf>,
    /// How many windows to score, from the start of the text [default: 8, or at most 32 answers]
    #[arg(long, value_name = "N")]
    windows: Option<NonZeroUsize>,
    /// The tokens in each window, or the most in a prompt and its answer
    #[arg(long, value_name = "N", default_value_t = 512, value_parser = clap::value_parser!(u32).range(2..))]
    window_len: u32,
    #[command(flatten)]
    runner: RunnerOptions,
    /// A text in memory, in place of the file.
    #[arg(skip)]
    pub documents: Option<Text>,
}

impl Eval {
    pub fn evaluation(&self) -> Result<Evaluation> {
        let file = self.text.as_deref().or(self.prompts.as_deref());
        let mut evaluation = match text_of(file, self.documents.as_ref())? {
            Some(prompts) if self.prompts.is_some() => Evaluation::on_answers_to(prompts),
            Some(text) => Evaluation::new(text),
            None if self.answers => Evaluation::on_answers(),
            None => Evaluation::self_sampled(),
        };
        evaluation.runner_options = self.runner.clone();
        let evaluation = evaluation.window_len(self.window_len as usize);
        Ok(self.windows.into_iter().map(NonZeroUsize::get).fold(evaluation, Evaluation::windows))
    }
}

/// The meaning of `--dynamic-activations`.
pub fn activations(are_dynamic: bool) -> Activations {
    if are_dynamic { Activations::Dynamic } else { Activations::Dense }
}

fn text_of(file: Option<&Path>, documents: Option<&Text>) -> crate::Result<Option<Text>> {
    documents.cloned().map(Ok).or_else(|| file.map(Text::read)).transpose()
}

pub fn parse_size(text: &str) -> Result<u64, &'static str> {
    let bytes = text.parse().ok().map(|ByteSize(bytes)| bytes);
    let lacks_unit = text.contains('.') && !text.contains(char::is_alphabetic);
    bytes.filter(|&bytes| bytes > 0 && !lacks_unit).ok_or("expected a size such as 500MB or 2GiB")
}

fn parse_bits(text: &str) -> Result<f64, &'static str> {
    text.parse()
        .ok()
        .filter(|bits| (1.0..=32.0).contains(bits))
        .ok_or("expected bits a weight, such as 4.5")
}

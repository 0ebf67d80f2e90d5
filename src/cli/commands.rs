//! Each command, as calls into the library.

use std::collections::BTreeMap;
use std::io::Write;
use std::path::Path;
use std::time::Duration;

use anyhow::{Result, ensure};
use clap::error::ErrorKind;
use clap::{ArgMatches, CommandFactory};
use indicatif::HumanDuration;

use super::arguments::{Arguments, Command, Compare, Dequantize, Eval, Paths, Quantize};
use super::new_file::NewFile;
use super::scores::FormatScores;
use super::source::{open, open_model, reference_for};
use super::terminal::{Terminal, complain};
use super::{allocator, comparison, formats, health, html, inspect, scores};
use crate::convert::Pattern;
use crate::model::{Calibration, Estimate, Evaluation, Text};
use crate::{Activations, Format, Layout, Plan, Recipe};

pub fn run(arguments: &Arguments, matches: &ArgMatches) -> Result<()> {
    let terminal = Terminal { json: arguments.json, quiet: arguments.quiet };
    if let Some(threads) = arguments.threads {
        rayon::ThreadPoolBuilder::new().num_threads(threads.get()).build_global()?;
    }
    match &arguments.command {
        Command::Quantize(options) => {
            quantize(&terminal, options, matches.subcommand().map_or(matches, |(_, own)| own))
        }
        Command::Dequantize(options) => dequantize(&terminal, options),
        Command::Convert { paths, layout } => convert(&terminal, paths, *layout),
        Command::Inspect { source, nan_scales, listing } => {
            let checkpoint = open(&terminal, source)?;
            let inspection = inspect::Inspection::new(&checkpoint, *nan_scales, listing)?;
            terminal.show(&inspection, || &inspection)
        }
        Command::Check { source, all } => check(&terminal, source, *all),
        Command::Compare(options) => compare(&terminal, options),
        Command::Eval(options) => evaluate(&terminal, options),
        Command::Formats { name } => {
            let shown = formats::describe(*name);
            terminal.show(&shown, || formats::to_text(&shown))
        }
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(*shell, &mut Arguments::command(), "microscale", &mut script);
            Ok(std::io::stdout().write_all(&script)?)
        }
    }
}

fn dequantize(terminal: &Terminal, options: &Dequantize) -> Result<()> {
    let Dequantize { paths, adapter, dtype, to_transformers } = options;
    let plan = if *to_transformers { Plan::dequantize_to_transformers } else { Plan::dequantize };
    let source = open_model(terminal, &paths.source, adapter.as_deref())?;
    write(terminal, paths, plan(&source, paths.target(None), *dtype)?)
}

fn convert(terminal: &Terminal, paths: &Paths, layout: Option<Layout>) -> Result<()> {
    let target = paths.target(layout);
    if layout.is_none() && !target.is_gguf() {
        let kind = ErrorKind::MissingRequiredArgument;
        Arguments::command().error(kind, "convert needs --layout").exit();
    }
    write(terminal, paths, Plan::relayout(&open(terminal, &paths.source)?, target)?)
}

fn check(terminal: &Terminal, source: &Path, lists_all: bool) -> Result<()> {
    let health = crate::check_with(&open(terminal, source)?, terminal.progress())?;
    let shown = terminal.show(&health, || health::text(&health, lists_all));
    ensure!(health.is_sound(), "{} is damaged", source.display());
    shown
}

fn compare(terminal: &Terminal, options: &Compare) -> Result<()> {
    let listing = &options.listing;
    let page = options.html.as_ref().map(|path| NewFile::page(path, options.force)).transpose()?;
    let reference = open(terminal, &options.reference)?;
    let candidate = open(terminal, &options.candidate)?;
    let reference = terminal.waiting("fetching", || reference_for(&candidate, reference))?;
    let comparison = comparison::of_listed(&reference, &candidate, listing, terminal.progress())?;
    if let Some(page) = page {
        page.write(&html::page(&options.reference, &options.candidate, &comparison))?;
    }
    terminal.show(&comparison, || comparison::text(&comparison, listing))
}

fn quantize(terminal: &Terminal, options: &Quantize, matches: &ArgMatches) -> Result<()> {
    let paths = &options.paths;
    let target = options.paths.target(options.layout);
    let file = options
        .save_recipe
        .as_ref()
        .map(|path| NewFile::recipe(path, &paths.out, paths.force, paths.resume));
    let file = file.transpose()?;
    let source = open_model(terminal, &paths.source, options.adapter.as_deref())?;
    let format = options.format.unwrap_or_else(|| target.usual_format(&source));
    let recipe = recipe(format, options, matches)?;
    if options.calibrate.is_some() || options.self_calibrate {
        allocator::keep_freed_memory();
        // Planning for a size does half of the work, so the cost is that of a plan without one.
        tell_cost(terminal, &Plan::quantize(&source, target.clone(), recipe.without_size())?);
    }
    let plan = Plan::quantize_with(&source, target, recipe, terminal.progress())?;
    if let Some((file, recipe)) = file.zip(plan.recipe()) {
        file.write(&recipe.to_json())?;
    }
    write(terminal, paths, plan)
}

fn recipe(format: Format, options: &Quantize, matches: &ArgMatches) -> Result<Recipe> {
    let mut recipe = options.recipe.as_ref().map_or(Ok(format.into()), Recipe::read)?;
    if let Some(rule) = options.scale_rule {
        recipe = recipe.scale_rule(rule);
    }
    if let Some(bytes) = options.target_size {
        recipe = recipe.target_size(bytes);
    }
    for Pattern { glob, format } in patterns(options, matches) {
        recipe = match format {
            Some(format) => recipe.set(glob, format),
            None => recipe.keep(glob),
        };
    }
    if let Some(dtype) = options.dtype {
        recipe = recipe.dtype(dtype);
    }
    if options.dynamic_activations {
        recipe = recipe.activations(Activations::Dynamic);
    }
    if let Some(calibration) = calibration(options)? {
        recipe = recipe.calibration(calibration);
    }
    Ok(recipe)
}

/// Those of `--keep` and of `--set`, in the order in which they were typed.
fn patterns(options: &Quantize, matches: &ArgMatches) -> impl Iterator<Item = Pattern> {
    let positions = |flag| matches.indices_of(flag).into_iter().flatten();
    let kept = options.keep.iter().map(|glob| Pattern { glob: glob.clone(), format: None });
    let set = positions("set").zip(options.set.iter().cloned());
    positions("keep").zip(kept).chain(set).collect::<BTreeMap<_, _>>().into_values()
}

fn calibration(options: &Quantize) -> Result<Option<Calibration>> {
    let mut calibration = match &options.calibrate {
        Some(path) if options.text_only => Calibration::only_on(Text::read(path)?),
        Some(path) => Calibration::on(Text::read(path)?).seed(options.seed),
        None if options.self_calibrate => Calibration::self_sampled(options.seed),
        None => return Ok(None),
    };
    if let Some(windows) = options.windows {
        calibration = calibration.windows(windows.get());
    }
    Ok(Some(calibration))
}

fn tell_cost(terminal: &Terminal, plan: &Plan<'_>) {
    let Some(Estimate { memory_bytes, time, .. }) = plan.estimate() else { return };
    let time = HumanDuration(time.max(Duration::from_secs(1)));
    let gigabytes = memory_bytes as f64 / 1e9;
    if !terminal.quiet {
        complain(&format!("Calibrating takes about {time} and {gigabytes:.1} GB of memory."));
    }
}

fn write(terminal: &Terminal, paths: &Paths, plan: Plan<'_>) -> Result<()> {
    if paths.dry_run {
        return terminal.show(plan.report(), || {
            format!("{}\nThis is a dry run: nothing was written.", plan.report())
        });
    }
    let report = plan.run_with(terminal.cancellable_progress()?)?;
    if terminal.quiet && !terminal.json {
        report.warnings.iter().for_each(|warning| complain(&format!("warning: {warning}")));
        return Ok(());
    }
    terminal.show(&report, || report.to_string())
}

fn evaluate(terminal: &Terminal, options: &Eval) -> Result<()> {
    let text = options.text.as_ref().map(Text::read).transpose()?;
    let evaluation = text.map_or_else(Evaluation::self_sampled, Evaluation::new);
    let evaluation =
        evaluation.windows(options.windows.get()).window_len(options.window_len as usize);
    let reference = open_model(terminal, &options.reference, None)?;
    allocator::keep_freed_memory();
    let Some(candidate) = &options.candidate else {
        let formats =
            evaluation.run_formats_with(&reference, &options.formats, terminal.progress())?;
        let scores = FormatScores { formats };
        return terminal.show(&scores, || scores.text());
    };
    let candidate = open_model(terminal, candidate, None)?;
    let score = evaluation.run_with(&reference, &candidate, terminal.progress())?;
    let shown = terminal.show(&score, || scores::text(&score));
    let limit = options.max_kl.unwrap_or(f64::INFINITY);
    ensure!(score.kl <= limit, "the KL divergence, {:.6}, is above --max-kl {limit}", score.kl);
    shown
}

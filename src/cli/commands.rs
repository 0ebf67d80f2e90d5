//! Running each command: opening its checkpoints, calling the library, and showing the result.

use std::io::Write;
use std::path::Path;
use std::time::Duration;

use anyhow::{Result, ensure};
use clap::CommandFactory;
use clap::error::ErrorKind;
use indicatif::HumanDuration;
use serde::Serialize;
use serde_json::json;

use super::arguments::{Arguments, Command};
use super::options::{Output, Quantize, activations, listed};
use super::terminal::{Terminal, print_stderr};
use super::{allocator, formats};
use crate::model::{CandidateScore, Estimate, FormatScores};
use crate::{Checkpoint, Plan, Report, hub};

pub fn run(arguments: &Arguments) -> Result<()> {
    let terminal = &Terminal { json: arguments.json, quiet: arguments.quiet };
    if let Some(threads) = arguments.threads {
        rayon::ThreadPoolBuilder::new().num_threads(threads.get()).build_global()?;
    }
    match &arguments.command {
        Command::Quantize { source, options, adapter } => {
            quantize(terminal, &open_model(terminal, source, adapter.as_deref())?, options)
        }
        Command::Dequantize { source, options, adapter } => {
            let source = open_model(terminal, source, adapter.as_deref())?;
            write(terminal, &options.output, options.plan(&source)?)
        }
        Command::Convert { options, .. } if options.lacks_layout() => Arguments::command()
            .error(ErrorKind::MissingRequiredArgument, "convert needs --layout")
            .exit(),
        Command::Convert { source, options } => {
            write(terminal, &options.output, options.plan(&open(terminal, source)?)?)
        }
        Command::Inspect { source, listing } => {
            let checkpoint = open(terminal, source)?;
            let inspection = crate::inspect(&checkpoint, &listing.filter()?)?;
            terminal.show(&inspection, || listed(&inspection, listing.all))
        }
        Command::Check { source, all } => {
            let health = crate::check_with(&open(terminal, source)?, terminal.progress())?;
            let shown = terminal.show(&health, || listed(&health, *all));
            ensure!(health.is_sound(), "{} is damaged", source.display());
            shown
        }
        Command::Compare { reference, candidate, options } => {
            let (mut original, judged) = (open(terminal, reference)?, open(terminal, candidate)?);
            // Two adapters are compared as they are.
            if !judged.is_adapter() {
                original = terminal.waiting("fetching", || hub::with_base(original))?;
            }
            let comparison =
                options.run([&original, &judged], [reference, candidate], terminal.progress())?;
            terminal.show(&comparison, || listed(&comparison, options.listing.all))
        }
        Command::Eval { reference, candidates, options, formats, dynamic_activations, max_kl } => {
            let evaluation = options.evaluation()?.activations(activations(*dynamic_activations));
            let reference = open_model(terminal, reference, None)?;
            allocator::tune(evaluation.runner_options.need_transformers(&reference));
            if candidates.is_empty() {
                let formats =
                    evaluation.run_formats_with(&reference, formats, terminal.progress())?;
                let scores = FormatScores { formats };
                return terminal.show(&scores, || &scores);
            }
            let opened = candidates.iter().map(|candidate| open_model(terminal, candidate, None));
            let opened = opened.collect::<Result<Vec<_>>>()?;
            let mut scores = evaluation.run_candidates(
                &reference,
                &Vec::from_iter(&opened),
                terminal.progress(),
            )?;
            for (row, name) in scores.candidates.iter_mut().zip(candidates) {
                row.candidate = name.display().to_string();
            }
            let shown = match &scores.candidates[..] {
                [only] => terminal.show(&only.score, || &only.score),
                _ => terminal.show(&scores, || &scores),
            };
            let limit = max_kl.unwrap_or(f64::INFINITY);
            for CandidateScore { candidate, score, .. } in &scores.candidates {
                ensure!(
                    score.kl <= limit,
                    "the KL divergence of {candidate}, {:.6}, is above --max-kl {limit}",
                    score.kl
                );
            }
            shown
        }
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

fn open(terminal: &Terminal, source: &Path) -> Result<Checkpoint> {
    let path = terminal.waiting("fetching", || hub::resolve(source))?;
    if let Some(warning) = hub::partial_cache_warning(source, &path) {
        print_stderr(&format!("warning: {warning}"));
    }
    Ok(terminal.waiting("opening", || Checkpoint::open(path))?)
}

/// Opens a model, or an adapter merged into its base, and merges another `adapter` into that.
fn open_model(terminal: &Terminal, source: &Path, adapter: Option<&Path>) -> Result<Checkpoint> {
    let source = open(terminal, source)?;
    Ok(terminal.waiting("fetching", || {
        adapter.into_iter().try_fold(hub::with_base(source)?, |model, adapter| {
            model.with_adapter(hub::resolve(adapter)?)
        })
    })?)
}

fn quantize(terminal: &Terminal, source: &Checkpoint, options: &Quantize) -> Result<()> {
    let mut recipe = options.recipe.build()?;
    if let Some(calibrator) = options.calibrator(source, &mut recipe)? {
        allocator::tune(calibrator.device().is_some());
        tell_cost(terminal, calibrator.estimate(options.outputs())?, calibrator.device());
    }
    let mut plans = options.plans(source, recipe, terminal.progress())?;
    if !options.has_several_outputs() {
        return write(terminal, &options.output, plans.remove(0));
    }
    let reports = plans.into_iter().map(|plan| carry_out(terminal, &options.output, plan));
    let reports = reports.collect::<Result<Vec<_>>>()?;
    show(terminal, &options.output, &json!({ "reports": reports }), &reports)
}

fn tell_cost(
    terminal: &Terminal,
    Estimate { memory_bytes, time, .. }: Estimate,
    device: Option<&str>,
) {
    let runner = device.map(|device| format!(", in transformers on {device}")).unwrap_or_default();
    let time = HumanDuration(time.max(Duration::from_secs(1)));
    let gigabytes = memory_bytes as f64 / 1e9;
    if !terminal.quiet {
        print_stderr(&format!(
            "Calibrating takes about {time} and {gigabytes:.1} GB of memory{runner}."
        ));
    }
}

fn write(terminal: &Terminal, output: &Output, plan: Plan<'_>) -> Result<()> {
    let report = carry_out(terminal, output, plan)?;
    show(terminal, output, &report, std::slice::from_ref(&report))
}

fn carry_out(terminal: &Terminal, output: &Output, plan: Plan<'_>) -> Result<Report> {
    Ok(if output.dry_run {
        plan.report().clone()
    } else {
        plan.run_with(terminal.cancellable_progress()?)?
    })
}

fn show(
    terminal: &Terminal,
    output: &Output,
    json: &impl Serialize,
    reports: &[Report],
) -> Result<()> {
    if terminal.quiet && !terminal.json && !output.dry_run {
        let warnings = reports.iter().flat_map(|report| &report.warnings);
        warnings.for_each(|warning| print_stderr(&format!("warning: {warning}")));
        return Ok(());
    }
    let note = if output.dry_run { "\nThis is a dry run: nothing was written." } else { "" };
    terminal.show(json, || {
        reports.iter().map(Report::to_string).collect::<Vec<_>>().join("\n\n") + note
    })
}

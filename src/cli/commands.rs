//! Running each command: opening its checkpoints, calling the library, and showing the result.

use std::io::Write;
use std::path::Path;
use std::time::Duration;

use anyhow::{Result, ensure};
use clap::CommandFactory;
use clap::error::ErrorKind;
use indicatif::HumanDuration;

use super::arguments::{Arguments, Command};
use super::options::{Output, Quantize, listed};
use super::terminal::{Terminal, print_stderr};
use super::{allocator, formats};
use crate::model::{Estimate, FormatScores};
use crate::{Checkpoint, Plan, hub};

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
        Command::Eval { reference, candidate, options, formats, max_kl } => {
            let evaluation = options.evaluation()?;
            let reference = open_model(terminal, reference, None)?;
            allocator::keep_freed_memory();
            let Some(candidate) = candidate else {
                let formats =
                    evaluation.run_formats_with(&reference, formats, terminal.progress())?;
                let scores = FormatScores { formats };
                return terminal.show(&scores, || &scores);
            };
            let candidate = open_model(terminal, candidate, None)?;
            let score = evaluation.run_with(&reference, &candidate, terminal.progress())?;
            let shown = terminal.show(&score, || &score);
            let limit = max_kl.unwrap_or(f64::INFINITY);
            ensure!(
                score.kl <= limit,
                "the KL divergence, {:.6}, is above --max-kl {limit}",
                score.kl
            );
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
    let recipe = options.recipe(source)?;
    if options.recipe.calibrates() {
        allocator::keep_freed_memory();
        // Planning for a size does half of the work, so the cost is that of a plan without one.
        tell_cost(terminal, &Plan::quantize(source, options.target(), recipe.without_size())?);
    }
    write(terminal, &options.output, options.plan(source, recipe, terminal.progress())?)
}

fn tell_cost(terminal: &Terminal, plan: &Plan<'_>) {
    let Some(Estimate { memory_bytes, time, .. }) = plan.estimate() else { return };
    let time = HumanDuration(time.max(Duration::from_secs(1)));
    let gigabytes = memory_bytes as f64 / 1e9;
    if !terminal.quiet {
        print_stderr(&format!("Calibrating takes about {time} and {gigabytes:.1} GB of memory."));
    }
}

fn write(terminal: &Terminal, output: &Output, plan: Plan<'_>) -> Result<()> {
    if output.dry_run {
        return terminal.show(plan.report(), || {
            format!("{}\nThis is a dry run: nothing was written.", plan.report())
        });
    }
    let report = plan.run_with(terminal.cancellable_progress()?)?;
    if terminal.quiet && !terminal.json {
        report.warnings.iter().for_each(|warning| print_stderr(&format!("warning: {warning}")));
        return Ok(());
    }
    terminal.show(&report, || report.to_string())
}

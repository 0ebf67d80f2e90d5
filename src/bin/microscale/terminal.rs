//! Results on standard output; progress and complaints on standard error.

use std::io::{self, Write};
use std::ops::ControlFlow;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::Result;
use comfy_table::{Table, presets};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use microscale::Progress;
use serde::Serialize;

static INTERRUPTED: AtomicBool = AtomicBool::new(false);

pub struct Terminal {
    pub json: bool,
    pub quiet: bool,
}

impl Terminal {
    pub fn show(&self, value: &impl Serialize, text: impl FnOnce() -> String) -> Result<()> {
        let shown = if self.json { serde_json::to_string(value)? } else { text() };
        Ok(writeln!(io::stdout().lock(), "{shown}")?)
    }

    /// A bar draws only if standard error is a terminal.
    fn bar(&self, template: &str) -> ProgressBar {
        let bar = if self.quiet { ProgressBar::hidden() } else { ProgressBar::no_length() };
        let style = ProgressStyle::with_template(template).expect("the template is valid");
        bar.with_style(style).with_finish(ProgressFinish::AndClear)
    }

    /// Shows a spinner during work of unknown length.
    pub fn waiting<T>(&self, what: &'static str, work: impl FnOnce() -> T) -> T {
        let spinner = self.bar("{spinner} {msg} {elapsed}").with_message(what);
        spinner.enable_steady_tick(Duration::from_millis(200));
        work()
    }

    pub fn progress(&self) -> impl FnMut(Progress) -> ControlFlow<()> + Send + use<> {
        let (bar, mut stage) = (self.bar("{msg:12} {wide_bar} {percent:>3}%, {eta} left"), "");
        move |progress| {
            if std::mem::replace(&mut stage, progress.stage) != progress.stage {
                bar.reset();
                bar.set_length(progress.total);
                bar.set_message(stage);
            }
            bar.set_position(progress.done);
            if INTERRUPTED.load(Ordering::Relaxed) {
                ControlFlow::Break(())
            } else {
                ControlFlow::Continue(())
            }
        }
    }

    /// From now on, Ctrl-C lets the work clean up. A second one ends the process at once.
    pub fn cancellable_progress(
        &self,
    ) -> Result<impl FnMut(Progress) -> ControlFlow<()> + Send + use<>> {
        ctrlc::set_handler(|| {
            if INTERRUPTED.swap(true, Ordering::Relaxed) {
                std::process::exit(1);
            }
        })?;
        Ok(self.progress())
    }
}

pub fn complain(message: &str) {
    // There is nowhere left to report that this failed.
    _ = writeln!(io::stderr(), "{}", printable(message));
}

/// Text from a file, with its control characters escaped.
pub fn printable(text: &str) -> String {
    text.chars()
        .map(|c| if c.is_control() { c.escape_default().to_string() } else { c.into() })
        .collect()
}

pub fn table(header: &[&str], rows: impl IntoIterator<Item = Vec<String>>) -> String {
    let mut table = Table::new();
    table.load_style(presets::NOTHING).set_header(header);
    table.add_rows(rows.into_iter().map(|row| row.into_iter().map(|cell| printable(&cell))));
    table.column_iter_mut().for_each(|column| _ = column.set_padding((0, 2)));
    table.trim_fmt()
}

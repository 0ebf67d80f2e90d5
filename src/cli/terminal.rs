//! The command's output: results on standard output; progress, warnings and errors on standard
//! error.

use std::fmt::Display;
use std::io::{self, BufWriter, Write};
use std::ops::ControlFlow;
use std::sync::atomic::Ordering;
use std::time::Duration;

use anyhow::Result;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use serde::Serialize;

use super::signals;
use crate::Progress;
use crate::table::printable;

pub struct Terminal {
    pub json: bool,
    pub quiet: bool,
}

impl Terminal {
    pub fn show<T: Display>(&self, value: &impl Serialize, text: impl FnOnce() -> T) -> Result<()> {
        let mut out = BufWriter::new(io::stdout().lock());
        match self.json {
            true => serde_json::to_writer(&mut out, value).map_err(io::Error::from)?,
            false => write!(out, "{}", text())?,
        }
        Ok(writeln!(out).and_then(|()| out.flush())?)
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
        let bar = self.bar("{msg:12} {wide_bar} {percent:>3}%, {eta} left");
        let mut stage = "";
        move |progress| {
            if std::mem::replace(&mut stage, progress.stage) != progress.stage {
                bar.reset();
                bar.set_length(progress.total);
                bar.set_message(stage);
            }
            bar.set_position(progress.done);
            ControlFlow::Continue(())
        }
    }

    /// From now on, Ctrl-C lets the work clean up.
    pub fn cancellable_progress(
        &self,
    ) -> Result<impl FnMut(Progress) -> ControlFlow<()> + Send + use<>> {
        let is_interrupted = signals::interruption()?;
        let mut show = self.progress();
        Ok(move |progress| match is_interrupted.load(Ordering::Relaxed) {
            true => ControlFlow::Break(()),
            false => show(progress),
        })
    }
}

pub fn print_stderr(message: &str) {
    // There is nowhere left to report that this failed.
    _ = writeln!(io::stderr(), "{}", printable(message));
}

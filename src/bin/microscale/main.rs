//! The `microscale` command. It parses arguments and shows results; the library does the work.

mod allocator;
mod arguments;
mod commands;
mod comparison;
mod formats;
mod health;
mod html;
mod inspect;
mod listing;
mod new_file;
mod scores;
mod signals;
mod terminal;

use std::backtrace::Backtrace;
use std::process::ExitCode;
use std::sync::{Mutex, PoisonError};
use std::{io, panic};

use clap::{CommandFactory, FromArgMatches};

use arguments::Arguments;

/// What Rust's own handler exits with.
const PANICKED: u8 = 101;

/// Shows a panic only once it has come this far: the library turns some of others' into errors.
fn main() -> ExitCode {
    static LAST_PANIC: Mutex<String> = Mutex::new(String::new());
    let last_panic = || LAST_PANIC.lock().unwrap_or_else(PoisonError::into_inner);
    panic::set_hook(Box::new(move |info| {
        *last_panic() = format!("{info}\n{}", Backtrace::capture())
    }));
    panic::catch_unwind(run).unwrap_or_else(|_| {
        last_panic().lines().for_each(terminal::complain);
        ExitCode::from(PANICKED)
    })
}

fn run() -> ExitCode {
    let matches = Arguments::command().get_matches();
    let arguments = Arguments::from_arg_matches(&matches).unwrap_or_else(|error| error.exit());
    let Err(error) = commands::run(&arguments, &matches) else { return ExitCode::SUCCESS };
    // A reader such as `head` has seen all that it wants.
    if error
        .downcast_ref::<io::Error>()
        .is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe)
    {
        return ExitCode::SUCCESS;
    }
    terminal::complain(&format!("error: {error:#}"));
    ExitCode::FAILURE
}

//! The `microscale` command. It parses arguments and shows results; the library does the work.
//!
//! It is in the library so that the binary and the Python package run the same code. Nothing in it
//! is for other programs, and all of it may change.

pub mod advice;
mod allocator;
mod arguments;
mod commands;
pub mod formats;
mod new_file;
pub mod options;
mod signals;
mod terminal;

use std::backtrace::Backtrace;
use std::ffi::OsString;
use std::sync::{Mutex, PoisonError};
use std::{io, panic};

use clap::{CommandFactory, FromArgMatches};

use arguments::{Arguments, Command};

const SUCCEEDED: u8 = 0;
const FAILED: u8 = 1;
/// What Rust's own handler exits with.
const PANICKED: u8 = 101;

/// Runs a command line, whose first word is the program's name, and gives the exit status.
///
/// A panic is shown only if it gets this far: the library turns some in dependencies into errors.
pub fn main(words: Vec<OsString>) -> u8 {
    static LAST_PANIC: Mutex<String> = Mutex::new(String::new());
    let last_panic = || LAST_PANIC.lock().unwrap_or_else(PoisonError::into_inner);
    panic::set_hook(Box::new(move |info| {
        *last_panic() = format!("{info}\n{}", Backtrace::capture())
    }));
    panic::catch_unwind(|| run(words)).unwrap_or_else(|_| {
        last_panic().lines().for_each(terminal::print_stderr);
        PANICKED
    })
}

fn run(words: Vec<OsString>) -> u8 {
    let matches = Arguments::command().get_matches_from(words);
    let mut arguments = Arguments::from_arg_matches(&matches).unwrap_or_else(|error| error.exit());
    if let (Command::Quantize { options, .. }, Some((_, flags))) =
        (&mut arguments.command, matches.subcommand())
    {
        options.recipe.order_patterns(flags);
    }
    let Err(error) = commands::run(&arguments) else { return SUCCEEDED };
    // A reader such as `head` has seen all that it wants.
    if error
        .downcast_ref::<io::Error>()
        .is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe)
    {
        return SUCCEEDED;
    }
    // The library's messages have the words of their sources already.
    let message = error.downcast_ref().map_or_else(|| format!("{error:#}"), advice::with_flags);
    terminal::print_stderr(&format!("error: {message}"));
    FAILED
}

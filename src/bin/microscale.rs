//! The `microscale` command.

use std::process::ExitCode;

fn main() -> ExitCode {
    microscale::cli::main(std::env::args_os().collect()).into()
}

//! Running the command.

use std::process::Command;

pub fn microscale() -> Command {
    Command::new(env!("CARGO_BIN_EXE_microscale"))
}

/// The exit status, and all that was printed.
pub fn run(command: &mut Command) -> (i32, String) {
    let output = command.output().unwrap();
    (
        output.status.code().unwrap(),
        String::from_utf8([output.stdout, output.stderr].concat()).unwrap(),
    )
}

/// The command, after a line of the shell that limits it.
#[cfg(unix)]
pub fn in_shell(preparation: &str, arguments: &str) -> Command {
    let script = format!("{preparation}; exec \"$0\" {arguments} \"$@\"");
    let mut command = Command::new("sh");
    command.args(["-c", &script, env!("CARGO_BIN_EXE_microscale")]);
    command
}

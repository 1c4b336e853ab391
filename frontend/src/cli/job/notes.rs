//! The notes that Ravelin prints on standard error after a command has exited.

use std::ffi::OsStr;

use ravelin::{Command, Exit, UngrantedDirectory};

use crate::print::print_note;

pub fn print_notes(command: &Command, exit: &Exit, program: &OsStr) {
    exit.format_reason(program).into_iter().for_each(print_note);
    if let Some(directory) =
        exit.confinement.ungranted_directory.as_ref().filter(|_| !exit.success())
    {
        print_ungranted_directory(directory);
    }
    command.explain_failure(exit).into_iter().for_each(print_note);
}

fn print_ungranted_directory(directory: &UngrantedDirectory) {
    // A session's command may have been started from another directory than the session was.
    if std::env::current_dir().is_ok_and(|current| current == directory.path) {
        let hint = match directory.is_grantable {
            true => "--write . would allow it",
            false => "the policy forbids writing there",
        };
        print_note(format_args!(
            "the working directory {:?} is not granted: {hint}",
            directory.path
        ));
    }
}

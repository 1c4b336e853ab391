//! Ravelin's own output. Control characters in text from a command or a file are escaped.

use std::fmt::Display;
use std::io::{self, ErrorKind, Write};

use clap::error::{ContextKind, ContextValue, ErrorKind as UsageErrorKind};
pub use ravelin_proto::text::escape_control_characters;

/// Prints `text` as one line on standard error.
pub fn print_note(text: impl Display) {
    write_message(&escape_control_characters(text));
}

/// Prints clap's multi-line error, with the arguments that it quotes escaped.
pub fn print_usage_error(mut error: clap::Error) {
    let escape_value = |value: &ContextValue| match value {
        ContextValue::String(text) => ContextValue::String(escape_control_characters(text)),
        ContextValue::Strings(texts) => {
            ContextValue::Strings(texts.iter().map(escape_control_characters).collect())
        }
        ContextValue::StyledStr(text) => {
            ContextValue::StyledStr(escape_control_characters(text).into())
        }
        ContextValue::StyledStrs(texts) => ContextValue::StyledStrs(
            texts.iter().map(|text| escape_control_characters(text).into()).collect(),
        ),
        other => other.clone(),
    };
    let context = error.context().filter(|(kind, _)| *kind != ContextKind::Usage);
    for (kind, value) in Vec::from_iter(context.map(|(kind, value)| (kind, escape_value(value)))) {
        error.insert(kind, value);
    }
    let rendered = error.to_string();
    let message = match error.kind() {
        UsageErrorKind::DisplayHelpOnMissingArgumentOrSubcommand => {
            &format!("a command is missing\n\n{rendered}")
        }
        _ => rendered.trim_start_matches("error: "),
    };
    write_message(
        &Vec::from_iter(message.trim_end().lines().map(escape_control_characters)).join("\n"),
    );
}

/// Ignores a write error, because standard error may be closed.
fn write_message(escaped_message: &str) {
    let _ = io::stderr().write_all(format!("ravelin: {escaped_message}\n").as_bytes());
}

/// Prints the warnings, and each published port whose number differs on the host.
pub fn print_confinement(confinement: &ravelin::Confinement) {
    confinement.warnings.iter().for_each(|warning| print_note(format_args!("warning: {warning}")));
    for rule in confinement.ports.iter().filter(|rule| rule.host_port != rule.port) {
        print_note(format_args!("port {} is published on localhost:{}", rule.port, rule.host_port));
    }
}

/// Writes `text` to standard output. Ignores `EPIPE`, which a reader such as `head` causes.
pub fn write_stdout(text: &str) -> io::Result<()> {
    match io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
        result => result,
    }
}

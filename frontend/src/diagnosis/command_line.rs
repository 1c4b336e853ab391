//! Finds the programs and arguments that a command line names, including those in its shell script
//! or makefile. The result is approximate. It is used for hints, and to tell which submodules the
//! caller means to remove.

use std::ffi::OsString;
use std::fs::File;
use std::io::Read;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use crate::platform::is_system_path;

/// How much of a script is examined.
const MAX_SCRIPT_BYTES: u64 = 64 << 10;
/// The limit on the programs, and on the arguments, that are collected.
pub const MAX_ITEMS: usize = 256;

const SHELLS: [&str; 5] = ["bash", "dash", "ksh", "sh", "zsh"];
/// Programs that modify their last argument.
const WRITING_PROGRAMS: [&str; 8] = ["chmod", "cp", "install", "mkdir", "mv", "rm", "tee", "touch"];
/// Programs and shell keywords that are followed by another command.
#[rustfmt::skip]
const PREFIXES: [&str; 17] = [
    "!", "{", "command", "do", "elif", "else", "env", "exec", "if", "nice", "nohup", "then", "time",
    "timeout", "until", "while", "xargs",
];

#[derive(Debug, Default)]
pub struct CommandLine {
    pub programs: Vec<String>,
    pub arguments: Vec<String>,
    /// The targets of `>` and `>>`, and the last arguments of `WRITING_PROGRAMS`.
    pub output_paths: Vec<String>,
    /// The paths that git is told to remove or move, by the command line itself and not by a file.
    pub removed_paths: Vec<String>,
    /// The directory against which relative paths resolve.
    pub cwd: PathBuf,
}

impl CommandLine {
    pub fn parse(argv: &[OsString], cwd: &Path) -> Self {
        let mut command_line = Self { cwd: cwd.into(), ..Self::default() };
        let argv =
            Vec::from_iter(argv.iter().take(MAX_ITEMS).map(|argument| argument.to_string_lossy()));
        command_line.add_command(&Vec::from_iter(argv.iter().map(|argument| &**argument)), true);
        command_line
    }

    /// Returns the first program whose file name is in `names`.
    pub fn find_program(&self, names: &[&str]) -> Option<&str> {
        self.programs.iter().map(|program| get_file_name(program)).find(|name| names.contains(name))
    }

    /// Adds one simple command. With `reads_files`, also adds the script or makefile that it runs.
    fn add_command(&mut self, tokens: &[&str], reads_files: bool) {
        let is_prefix = |token: &str| {
            PREFIXES.contains(&get_file_name(token))
                || token.contains('=')
                || token.starts_with('-')
                || token.starts_with(|first: char| first.is_ascii_digit())
        };
        let Some(index) = tokens.iter().position(|token| !is_prefix(token)) else { return };
        let (program, mut arguments) = (tokens[index], &tokens[index + 1..]);
        add_unique(&mut self.programs, program);
        let operand = arguments.iter().position(|argument| !argument.starts_with('-'));
        if let Some(operand) = operand.filter(|_| SHELLS.contains(&get_file_name(program))) {
            let is_inline = arguments[..operand]
                .iter()
                .any(|flag| !flag.starts_with("--") && flag.contains('c'));
            if is_inline {
                self.add_script(arguments[operand], reads_files);
                arguments = &arguments[operand + 1..];
            } else if reads_files {
                self.add_script(&self.read_file(arguments[operand]), false);
            }
        }
        for (index, argument) in arguments.iter().enumerate() {
            let is_output = index > 0 && arguments[index - 1] == ">"
                || index + 1 == arguments.len()
                    && WRITING_PROGRAMS.contains(&get_file_name(program));
            add_unique(
                if is_output { &mut self.output_paths } else { &mut self.arguments },
                argument,
            );
        }
        if reads_files && get_file_name(program) == "git" {
            self.add_removed_paths(arguments);
        }
        if reads_files && program == "make" {
            let makefile = self.read_file("Makefile");
            for recipe in makefile.lines().filter_map(|line| line.strip_prefix('\t')) {
                self.add_script(recipe.trim_start_matches(['@', '-', '+']), false);
            }
        } else if reads_files && program.contains('/') && !is_system_path(program.as_ref()) {
            self.add_executable_script(&self.read_file(program));
        }
    }

    fn add_removed_paths(&mut self, git_arguments: &[&str]) {
        let has_flag =
            |flags: &[&str]| git_arguments.iter().any(|argument| flags.contains(argument));
        let operands = git_arguments.iter().copied().take_while(|argument| *argument != ">");
        let operands = Vec::from_iter(operands.filter(|argument| !argument.starts_with('-')));
        let paths = match &operands[..] {
            _ if has_flag(&["--cached", "--dry-run", "-n"]) => &[],
            ["submodule", "deinit"] if has_flag(&["--all"]) => &["."][..],
            ["rm", paths @ ..]
            | ["mv", paths @ .., _]
            | ["submodule", "deinit", paths @ ..]
            | ["worktree", "remove" | "move", paths @ ..] => paths,
            _ => &[],
        };
        paths.iter().for_each(|path| add_unique(&mut self.removed_paths, path));
    }

    /// Whether an argument, or the start of a file that one names, contains `text`.
    pub fn mentions_text(&self, text: &str) -> bool {
        let mut tokens = self.programs.iter().chain(&self.arguments).chain(&self.output_paths);
        tokens.any(|token| {
            token.contains(text)
                || !is_system_path(token.as_ref()) && self.read_file(token).contains(text)
        })
    }

    /// Adds the interpreter of `contents` and, if that is a shell, the commands.
    fn add_executable_script(&mut self, contents: &str) {
        let Some((shebang, body)) =
            contents.strip_prefix("#!").and_then(|rest| rest.split_once('\n'))
        else {
            return;
        };
        let tokens = Vec::from_iter(shebang.split_whitespace());
        self.add_command(&tokens, false);
        if tokens.iter().any(|token| SHELLS.contains(&get_file_name(token))) {
            self.add_script(body, false);
        }
    }

    fn add_script(&mut self, script: &str, reads_files: bool) {
        for line in script.lines().filter(|line| !line.trim_start().starts_with('#')) {
            for command in line.replace('>', " > ").split([';', '&', '|', '(', ')', '`']) {
                let tokens =
                    command.split([' ', '\t', '<']).map(|token| token.trim_matches(['"', '\'']));
                // A nested `sh -c` then has a single token, which bounds the recursion.
                self.add_command(
                    &Vec::from_iter(tokens.filter(|token| !token.is_empty())),
                    reads_files,
                );
            }
        }
    }

    /// Returns the start of the regular file `path`, or an empty string.
    fn read_file(&self, path: &str) -> String {
        let path = self.cwd.join(path);
        let mut bytes = Vec::new();
        // A command may replace the file with a FIFO after the check.
        if path.is_file()
            && let Ok(file) = File::options()
                .read(true)
                .custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY)
                .open(path)
        {
            let _ = file.take(MAX_SCRIPT_BYTES).read_to_end(&mut bytes);
        }
        String::from_utf8_lossy(&bytes).into_owned()
    }
}

fn get_file_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

fn add_unique(items: &mut Vec<String>, item: &str) {
    if items.len() < MAX_ITEMS && !items.iter().any(|existing| existing == item) {
        items.push(item.into());
    }
}

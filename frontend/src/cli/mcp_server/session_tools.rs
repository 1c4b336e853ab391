//! The tools that run commands and access files. Their parameters have no field for a rule.

use std::fmt::Write;
use std::time::Duration;

use ravelin::{DirectoryEntry, Event, FileType, Process, Report, Stdio, WriteOptions};
use rmcp::handler::server::wrapper::Parameters;
use rmcp::service::RequestContext;
use rmcp::{RoleServer, schemars, tool, tool_router};
use serde::Deserialize;

use crate::bounded_text::BoundedText;
use crate::print::escape_control_characters;
use crate::server::{Server, ToolResult, format_error};

#[derive(Deserialize, schemars::JsonSchema)]
#[serde(deny_unknown_fields)]
struct RunCommand {
    /// A shell command line.
    command: String,
    /// The working directory, as an absolute path.
    cwd: Option<String>,
    /// Text for standard input.
    stdin: Option<String>,
    /// Terminates the command after this many seconds, if that is before the server's own limit.
    timeout_seconds: Option<u64>,
}

#[derive(Deserialize, schemars::JsonSchema)]
#[serde(deny_unknown_fields)]
struct ReadFile {
    /// Absolute, or relative to the directory in which commands start.
    path: String,
    /// The byte at which to start.
    #[serde(default)]
    offset: u64,
}

#[derive(Deserialize, schemars::JsonSchema)]
#[serde(deny_unknown_fields)]
struct WriteFile {
    /// Absolute, or relative to the directory in which commands start.
    path: String,
    /// The text to write.
    content: String,
    /// Adds to the end of the file, instead of replacing its contents.
    #[serde(default)]
    append: bool,
}

#[derive(Deserialize, schemars::JsonSchema)]
#[serde(deny_unknown_fields)]
struct ListDirectory {
    /// The default is the directory in which commands start.
    path: Option<String>,
    /// The number of entries to skip.
    #[serde(default)]
    offset: usize,
}

#[tool_router(router = create_session_router, vis = "pub")]
impl Server {
    /// Runs a command with bash in the sandbox, and returns its output and its exit code. Long
    /// output keeps its start and its end. Files persist between calls, but variables and the
    /// working directory do not. Start a server with `COMMAND >/tmp/log 2>&1 &`.
    #[tool]
    async fn run_command(
        &self,
        Parameters(parameters): Parameters<RunCommand>,
        context: RequestContext<RoleServer>,
    ) -> ToolResult {
        // Dropping the future kills the command.
        let result = context.ct.run_until_cancelled(self.run_with_any_shell(&parameters)).await;
        let (process, report, output) = result.ok_or("cancelled")?.map_err(format_error)?;
        let mut text = format!("{output}[exit code {}]", report.code);
        let notes = tokio::task::spawn_blocking(move || process.explain_failure()).await;
        for note in report.reason.into_iter().chain(notes.unwrap_or_default()) {
            let _ = write!(text, "\n{}", format_error(note));
        }
        if report.code == 0 { Ok(text) } else { Err(text) }
    }

    /// Reads a text file in the sandbox. A long file is returned in parts, and the last line then
    /// gives the next offset.
    #[tool(annotations(read_only_hint = true))]
    async fn read_file(&self, Parameters(parameters): Parameters<ReadFile>) -> ToolResult {
        let ReadFile { path, offset } = parameters;
        let files = self.session.files();
        let mut reader = files.open_async(&path, offset).await.map_err(format_error)?;
        let mut buffer = vec![0; self.max_output_bytes];
        let mut length = 0;
        while let count @ 1.. =
            reader.read_chunk_async(&mut buffer[length..]).await.map_err(format_error)?
        {
            length += count;
        }
        let size = reader.metadata().size;
        if buffer[..length].contains(&0) {
            return Err(format!("{path:?} is a binary file of {size} bytes: use run_command"));
        }
        if length < buffer.len() || offset + length as u64 >= size {
            return Ok(String::from_utf8_lossy(&buffer[..length]).into());
        }
        // The next part starts with the character that this one would split.
        length -= buffer.utf8_chunks().last().map_or(0, |chunk| chunk.invalid().len());
        let text = String::from_utf8_lossy(&buffer[..length]);
        Ok(format!(
            "{text}\n[{size} bytes in total: continue at offset {}]",
            offset + length as u64
        ))
    }

    /// Creates or replaces a text file in the sandbox, and creates its missing parent directories.
    #[tool]
    async fn write_file(&self, Parameters(parameters): Parameters<WriteFile>) -> ToolResult {
        let WriteFile { path, content, append } = parameters;
        let options = WriteOptions { create_parents: true, append, ..WriteOptions::default() };
        let files = self.session.files();
        files.write_async(&path, content.as_bytes(), options).await.map_err(format_error)?;
        Ok(format!("wrote {} bytes to {path:?}", content.len()))
    }

    /// Lists a directory in the sandbox, one entry on each line. The names of directories end in a
    /// slash.
    #[tool(annotations(read_only_hint = true))]
    async fn list_directory(
        &self,
        Parameters(parameters): Parameters<ListDirectory>,
    ) -> ToolResult {
        let path = parameters.path.as_deref().unwrap_or(".");
        let entries = self.session.files().list_async(path).await.map_err(format_error)?;
        let mut text = String::new();
        for (index, entry) in entries.iter().enumerate().skip(parameters.offset) {
            let line = format_entry(entry);
            if !text.is_empty() && text.len() + line.len() >= self.max_output_bytes {
                let entry_count = entries.len();
                return Ok(format!(
                    "{text}[{entry_count} entries in total: continue at offset {index}]"
                ));
            }
            text += &(line + "\n");
        }
        Ok(if text.is_empty() { "[no entries]".into() } else { text })
    }
}

impl Server {
    /// Runs the command with bash or, in an image that lacks it, with sh.
    async fn run_with_any_shell(
        &self,
        parameters: &RunCommand,
    ) -> ravelin::Result<(Process, Report, BoundedText)> {
        let mut shell = "bash";
        loop {
            let (process, output) = self.run_with_shell(shell, parameters).await?;
            let lost = || ravelin::Error::Lost("the command has no exit report".into());
            let report = process.get_report().ok_or_else(lost)?;
            if shell == "sh" || !(report.outcome == "exec-failed" && report.code == 127) {
                return Ok((process, report, output));
            }
            shell = "sh";
        }
    }

    async fn run_with_shell(
        &self,
        shell: &str,
        parameters: &RunCommand,
    ) -> ravelin::Result<(Process, BoundedText)> {
        let RunCommand { command: script, cwd, stdin, timeout_seconds } = parameters;
        let timeout = timeout_seconds.map_or(self.timeout, Duration::from_secs).min(self.timeout);
        let mut command = self.session.command(shell);
        command.args(["-c", script]).timeout(timeout).max_output(0).merge_stderr(true);
        command.stdin(if stdin.is_some() { Stdio::piped() } else { Stdio::null() });
        if let Some(cwd) = cwd {
            command.current_dir(cwd);
        }
        let process = command.start_process_async().await?;
        if let Some(input) = stdin {
            process.write_input(input.as_bytes())?;
            process.close_input();
        }
        let mut output = BoundedText::new(self.max_output_bytes);
        loop {
            match process.next_event_async().await? {
                Event::Stdout(bytes) | Event::Stderr(bytes) => output.append(&bytes),
                Event::Exited => return Ok((process, output)),
                _ => {}
            }
            // A command that always has output must not keep other calls, or its cancellation, waiting.
            tokio::task::yield_now().await;
        }
    }
}

fn format_entry(DirectoryEntry { name, metadata }: &DirectoryEntry) -> String {
    let name = name.display();
    escape_control_characters(match (metadata.file_type, &metadata.symlink_target) {
        (_, Some(target)) => format!("{name} -> {}", target.display()),
        (FileType::Directory, _) => format!("{name}/"),
        (FileType::File, _) => format!("{name} ({} bytes)", metadata.size),
        _ => format!("{name} (special file)"),
    })
}

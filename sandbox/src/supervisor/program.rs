//! Finds a command's program, and builds its environment.

use std::collections::BTreeMap;
use std::ffi::{CStr, CString, OsStr};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use ravelin_policy::plan::Filesystem;
use ravelin_proto::request::{Command, Request};
use rustix::fs::{Access, FileType};
use rustix::io::{Errno, Result};

use crate::sandbox::Sandbox;

const DEFAULT_PATH: &[u8] = b"/usr/local/bin:/usr/bin:/bin";

fn get_variable_name(variable: &CStr) -> &[u8] {
    variable.to_bytes().split(|byte| *byte == b'=').next().unwrap_or_default()
}

/// Lists the variables that the sandbox itself defines, as `NAME=VALUE`.
pub fn list_sandbox_variables(sandbox: &Sandbox) -> Vec<CString> {
    let filesystem = sandbox.plan().filesystem();
    let directories = [("HOME", &filesystem.home), ("TMPDIR", &filesystem.temporary_home)];
    let directories = directories.into_iter().filter_map(|(name, directory)| {
        Some([name.as_bytes(), b"=", directory.as_ref()?.as_os_str().as_bytes()].concat())
    });
    let network = sandbox.egress().into_iter().flat_map(|egress| egress.list_variables());
    let network = network.map(|(name, value)| format!("{name}={value}").into_bytes());
    directories
        .chain(build_java_options(filesystem))
        .chain(network)
        .flat_map(CString::new)
        .collect()
}

/// Returns the variable that points Java at the temporary home, if there is one. Java ignores
/// `TMPDIR` and `HOME`, and would use `/tmp` and the home in `/etc/passwd`.
fn build_java_options(filesystem: &Filesystem) -> Option<Vec<u8>> {
    let format_property = |name: &str, path: &Path| {
        // The JVM splits the variable at white space, and has no escape inside quotes.
        let value = path.to_str()?.replace('"', r#""'"'""#);
        Some(format!("-D{name}=\"{value}\""))
    };
    let temporary_directory =
        format_property("java.io.tmpdir", filesystem.temporary_home.as_ref()?)?;
    let home = format_property("user.home", filesystem.home.as_ref()?)?;
    Some(format!("JAVA_TOOL_OPTIONS={temporary_directory} {home}").into_bytes())
}

/// Returns each `NAME=VALUE` by its name. The caller's values override `sandbox_variables`, except
/// for a secret's placeholder.
pub fn build_environment<'a>(
    request: &'a Request,
    command: &'a Command,
    sandbox_variables: &'a [CString],
) -> BTreeMap<&'a [u8], &'a CStr> {
    let defaults = sandbox_variables.iter().map(CString::as_c_str);
    let is_secret = |variable: &&CStr| {
        request.secrets.iter().any(|secret| secret.as_bytes() == get_variable_name(variable))
    };
    let variables = defaults
        .clone()
        .chain(request.env.iter())
        .chain(command.env.iter())
        .chain(defaults.filter(is_secret));
    variables.map(|variable| (get_variable_name(variable), variable)).collect()
}

/// Searches for `program` as a shell would. `path_variable` includes its `PATH=` prefix. A candidate
/// that fails `check_access` is treated like one that is not executable.
pub fn find_program(
    program: &CStr,
    path_variable: Option<&CStr>,
    check_access: impl Fn(&Path) -> Result<()>,
) -> Result<PathBuf> {
    let check_candidate = |candidate: &Path| {
        let file_type = FileType::from_raw_mode(rustix::fs::stat(candidate)?.st_mode);
        rustix::fs::access(candidate, Access::EXEC_OK)?;
        check_access(candidate)?;
        if file_type.is_file() { Ok(candidate.to_owned()) } else { Err(Errno::ACCESS) }
    };
    let program_path = Path::new(OsStr::from_bytes(program.to_bytes()));
    match program.to_bytes() {
        [] => return Err(Errno::NOENT),
        bytes if bytes.contains(&b'/') => return check_candidate(program_path),
        _ => {}
    }
    let mut errno = Errno::NOENT;
    let search_path = path_variable
        .and_then(|variable| variable.to_bytes().strip_prefix(b"PATH="))
        .unwrap_or(DEFAULT_PATH);
    for directory in search_path.split(|byte| *byte == b':') {
        let candidate = Path::new(OsStr::from_bytes(directory)).join(program_path);
        match check_candidate(&candidate) {
            Err(Errno::ACCESS) if candidate.is_file() => errno = Errno::ACCESS,
            Err(_) => {}
            found => return found,
        }
    }
    Err(errno)
}

//! Copies of the host's configuration files, which are mounted over originals that would not work in
//! the sandbox.

use std::fs::{self, File};
use std::io::Read;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use ravelin_policy::base_paths::RESOLV_CONF;
use ravelin_policy::plan::{Backend, EnforcementPlan, Permission};
use ravelin_proto::net::normalize_hostname;

/// A file to mount over the host's: its path and contents.
pub type ReplacementFile = (PathBuf, Vec<u8>);

pub const HOSTS_FILE: &str = "/etc/hosts";
const SSH_DIRECTORY: &str = "/etc/ssh";
const SSH_CONFIG: &str = "/etc/ssh/ssh_config";
/// Included files beyond this count are left as they are.
const MAX_SSH_INCLUDES: usize = 64;
/// A larger file is left as it is.
const MAX_FILE_BYTES: u64 = 16 << 20;

/// Returns a hosts file with only the names of loopback.
pub fn format_hosts_file() -> String {
    let hostname = rustix::system::uname().nodename().to_str().ok().and_then(normalize_hostname);
    format!("127.0.0.1 localhost {}\n::1 localhost\n", hostname.unwrap_or_default())
}

/// Lists the replacements that `plan` needs. It must run in the host's mount namespace.
pub fn list_replacements(plan: &EnforcementPlan) -> Vec<ReplacementFile> {
    let mut files = Vec::new();
    if plan.request().image.is_some() {
        // An image has none of the host's `/etc`, and needs these two on the host's network.
        let is_visible =
            |path: &&str| plan.path_rules().evaluate_path(path.as_ref()).restriction.is_none();
        let paths = [RESOLV_CONF, HOSTS_FILE]
            .into_iter()
            .filter(|_| plan.request().shares_network())
            .filter(is_visible);
        return paths
            .filter_map(|path| Some((path.into(), read_regular_file(path.as_ref())?)))
            .collect();
    }
    // It is often a symlink into `/run`, which is private.
    if plan.request().shares_network() && Path::new(RESOLV_CONF).is_symlink() {
        files.extend(fs::read(RESOLV_CONF).map(|contents| (RESOLV_CONF.into(), contents)));
    }
    if let Some(account) = &plan.request().account {
        for (path, records) in [("/etc/passwd", &account.passwd), ("/etc/group", &account.group)] {
            let Some((path, mut contents)) = copy_file(plan, Path::new(path)) else { continue };
            if contents.last().is_some_and(|byte| *byte != b'\n') {
                contents.push(b'\n');
            }
            contents.extend(records.as_bytes());
            files.push((path, contents));
        }
    }
    if plan.backend() == Backend::Userns && !rustix::process::geteuid().is_root() {
        files.extend(copy_ssh_includes(plan));
    }
    files
}

/// Returns the resolved path of the regular file `path`, and its contents. A copy has another path,
/// to which no rule applies, so `None` is returned unless `plan` shows the original read-only.
fn copy_file(plan: &EnforcementPlan, path: &Path) -> Option<ReplacementFile> {
    let resolved = path.canonicalize().ok()?;
    let entry = plan.filesystem().find_entry(&resolved)?;
    let is_restricted = |path| plan.path_rules().evaluate_path(path).restriction.is_some();
    let is_read_only = entry.source.is_host() && entry.permission == Permission::Read;
    if !is_read_only || is_restricted(path) || is_restricted(&resolved) {
        return None;
    }
    let contents = read_regular_file(&resolved)?;
    Some((resolved, contents))
}

fn read_regular_file(path: &Path) -> Option<Vec<u8>> {
    let flags = libc::O_NONBLOCK | libc::O_NOCTTY;
    let file = File::options().read(true).custom_flags(flags).open(path).ok()?;
    let metadata = file.metadata().ok()?;
    if !metadata.is_file() || metadata.len() > MAX_FILE_BYTES {
        return None;
    }
    let mut contents = Vec::with_capacity(metadata.len() as usize);
    file.take(MAX_FILE_BYTES).read_to_end(&mut contents).ok()?;
    Some(contents)
}

/// Copies the files that the system's `ssh_config` includes, recursively. `ssh` exits if one belongs
/// to neither root nor the user, and in a user namespace root's files appear to belong to `nobody`.
fn copy_ssh_includes(plan: &EnforcementPlan) -> Vec<ReplacementFile> {
    let mut files: Vec<ReplacementFile> = Vec::new();
    let mut pending =
        list_ssh_includes(&read_regular_file(Path::new(SSH_CONFIG)).unwrap_or_default());
    while let Some(path) = pending.pop().filter(|_| files.len() < MAX_SSH_INCLUDES) {
        if let Some((path, contents)) = copy_file(plan, &path)
            && !files.iter().any(|(copied, _)| *copied == path)
        {
            pending.extend(list_ssh_includes(&contents));
            files.push((path, contents));
        }
    }
    files
}

/// Returns the paths that the `Include` directives of `config` match.
fn list_ssh_includes(config: &[u8]) -> Vec<PathBuf> {
    let config = String::from_utf8_lossy(config);
    let expand_pattern =
        |pattern| glob::glob(Path::new(SSH_DIRECTORY).join(pattern).to_str()?).ok();
    let patterns = config.lines().flat_map(parse_include_patterns);
    patterns.filter_map(expand_pattern).flat_map(Iterator::flatten).collect()
}

/// Returns the arguments of `line` if it is an `Include` directive. An argument may be quoted.
fn parse_include_patterns(line: &str) -> Vec<&str> {
    let is_separator = |character: char| character == '=' || character.is_ascii_whitespace();
    match line.trim_start().split_once(is_separator) {
        Some((keyword, arguments)) if keyword.eq_ignore_ascii_case("include") => {
            let segments =
                arguments.trim_start_matches(is_separator).split(['"', '\'']).enumerate();
            let split_segment = |(index, segment)| match index % 2 {
                0 => Vec::from_iter(str::split_ascii_whitespace(segment)),
                _ => vec![segment],
            };
            segments
                .flat_map(split_segment)
                .take_while(|pattern| !pattern.starts_with('#'))
                .collect()
        }
        _ => Vec::new(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn include_directive_is_parsed_in_each_of_its_forms() {
        assert_eq!(parse_include_patterns("Include /a/*.conf b\r"), ["/a/*.conf", "b"]);
        assert_eq!(parse_include_patterns("\tINCLUDE = \"a b\" c # d"), ["a b", "c"]);
        assert_eq!(parse_include_patterns("# Include a"), [""; 0]);
        assert_eq!(parse_include_patterns("Host include"), [""; 0]);
    }
}

//! Copies into the private home the part of the user's git configuration that decides what git's
//! commands do. Credentials, URLs and the host's programs stay out.

use std::path::Path;

use ravelin_policy::git::config::{Entry, MAX_CONFIG_BYTES};
use ravelin_policy::git::config_keys::is_plain_entry;
use ravelin_proto::request::HomeFile;

use super::config_files::{ConfigItem, GitConfig, get_user_directory, is_include};
use super::{Result, WritableTrees, files};

fn is_copied(entry: &Entry) -> bool {
    match (entry.section(), entry.subsection(), entry.name.as_str()) {
        // The sandbox has no signing key.
        (_, None, "gpgsign" | "signingkey") => false,
        ("alias" | "protocol", ..) | ("filter", Some("lfs"), _) => true,
        ("safe", None, "directory")
        | ("remote", None, "pushdefault")
        | ("checkout", None, "defaultremote") => true,
        _ => is_plain_entry(entry),
    }
}

struct ConfigExporter<'a> {
    config: &'a GitConfig<'a>,
    writable: &'a WritableTrees,
    /// What each ignore file gains.
    ignore_lines: &'a str,
    home_files: Vec<HomeFile>,
}

/// Returns the files of the private home. With `needs_ignore_file`, one is an ignore file even if
/// the user has none.
pub fn build_home_files(
    config: &GitConfig,
    writable: &WritableTrees,
    ignore_lines: &str,
    needs_ignore_file: bool,
) -> Result<Vec<HomeFile>> {
    let mut exporter = ConfigExporter { config, writable, ignore_lines, home_files: Vec::new() };
    let mut contents = String::new();
    for (key, name, is_ignore_file) in
        [("excludesFile", "ignore", true), ("attributesFile", "attributes", false)]
    {
        let path = get_user_directory(config.home).join(name);
        if is_ignore_file && (needs_ignore_file || !ignore_lines.is_empty()) || path.exists() {
            contents +=
                &format!("[core]\n\t{key} = {}\n", exporter.copy_file(&path, is_ignore_file)?);
        }
    }
    exporter.export_items(&config.items, &mut contents)?;
    let main_file = HomeFile { name: ".gitconfig".into(), contents, is_ignore_file: false };
    exporter.home_files.extend((!main_file.contents.is_empty()).then_some(main_file));
    Ok(exporter.home_files)
}

impl ConfigExporter<'_> {
    /// Adds a file to the home, and returns the path by which a configuration names it.
    fn add_home_file(&mut self, contents: String, is_ignore_file: bool) -> String {
        let name = format!(".gitconfig.{}", self.home_files.len() + 1);
        let path = format!("~/{name}");
        self.home_files.push(HomeFile { name, contents, is_ignore_file });
        path
    }

    fn copy_file(&mut self, path: &Path, is_ignore_file: bool) -> Result<String> {
        let mut symlinks = Vec::new();
        let resolved = files::resolve_path(Path::new("/"), path, &mut symlinks)?;
        // A command could have pointed such a symlink at any of the user's files.
        let is_trusted = !symlinks.iter().any(|symlink| self.writable.contains(symlink));
        let contents =
            if is_trusted { files::read_file(&resolved, MAX_CONFIG_BYTES)? } else { None };
        let contents = contents.unwrap_or_default();
        let contents = String::from_utf8_lossy(&contents);
        // The user's lines come last, so that an exception to a deny does not override them.
        let prefix = if is_ignore_file { self.ignore_lines } else { "" };
        Ok(self.add_home_file(
            format!("{prefix}{}", contents.trim_start_matches('\u{feff}')),
            is_ignore_file,
        ))
    }

    fn export_items(&mut self, items: &[ConfigItem], output: &mut String) -> Result<()> {
        for ConfigItem { entry, file, included } in items {
            let is_ignore_file = entry.has_key("core", "excludesfile");
            let exported = match entry.subsection().filter(|_| is_include(entry)) {
                // The sandbox's git evaluates the condition.
                Some(condition) => {
                    let mut contents = String::new();
                    self.export_items(included, &mut contents)?;
                    let entry = entry.with_subsection(&self.expand_condition(condition, file));
                    entry.with_value(self.add_home_file(contents, false))
                }
                None if is_include(entry) => {
                    self.export_items(included, output)?;
                    continue;
                }
                None if is_ignore_file
                    || entry.has_key("core", "attributesfile")
                    || entry.has_key("commit", "template") =>
                {
                    match self.config.get_path_value(entry).filter(|path| path.is_absolute()) {
                        Some(path) => entry.with_value(self.copy_file(&path, is_ignore_file)?),
                        None => entry.clone(),
                    }
                }
                None if is_copied(entry) => entry.clone(),
                None => continue,
            };
            *output += &exported.format_section();
        }
        Ok(())
    }

    /// Replaces what a `gitdir` condition in `file` takes from the home or from that file's path.
    fn expand_condition(&self, condition: &str, file: &Path) -> String {
        let Some((keyword @ ("gitdir" | "gitdir/i"), pattern)) = condition.split_once(':') else {
            return condition.into();
        };
        let resolve = |path: &Path| path.canonicalize().unwrap_or_else(|_| path.into());
        match pattern.split_once('/') {
            Some(("~", rest)) => {
                format!("{keyword}:{}/{rest}", resolve(self.config.home).display())
            }
            Some((".", rest)) => {
                format!("{keyword}:{}{rest}", resolve(file).with_file_name("").display())
            }
            _ => condition.into(),
        }
    }
}

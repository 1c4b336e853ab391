//! Turns sandbox-runtime's four path lists into grants, denies and exceptions. The result depends
//! on the file system, so it is computed for each command.

use std::path::{Path, PathBuf};

use ravelin_policy::base_paths::{TEMPORARY_DIRECTORIES, is_system_path, list_system_directories};
use ravelin_policy::matcher::{PathMatcher, escape_glob, split_glob, split_literal_path};
use ravelin_proto::pattern::Pattern;
use ravelin_proto::request::{Access, PathRule};
use serde::Deserialize;

use super::SettingsError;
use super::globs::{has_wildcard, list_matches, translate_glob};
use crate::Result;
use crate::caller::CallerContext;

/// What sandbox-runtime makes read-only in and below the working directory.
#[rustfmt::skip]
const MANDATORY_PATHS: [&str; 13] = [
    ".bash_profile", ".bashrc", ".claude/agents", ".claude/commands", ".gitconfig", ".gitmodules",
    ".idea", ".mcp.json", ".profile", ".ripgreprc", ".vscode", ".zprofile", ".zshrc",
];

const DENY_READ_KEY: &str = "filesystem.denyRead";
const ALLOW_READ_KEY: &str = "filesystem.allowRead";

#[derive(Clone, Debug, Deserialize)]
#[serde(untagged, deny_unknown_fields)]
#[serde(expecting = "expected a path, or {\"path\": PATH, \"literal\": true}")]
pub enum PathEntry {
    Pattern(String),
    Marked { path: String, literal: bool },
}

#[derive(Clone, Debug)]
pub struct FilesystemRules {
    pub deny_read: Vec<PathEntry>,
    pub allow_read: Vec<PathEntry>,
    pub allow_write: Vec<PathEntry>,
    pub deny_write: Vec<PathEntry>,
    pub allows_git_config: bool,
    /// How many levels of the working directory are searched for `MANDATORY_PATHS`.
    pub search_depth: u8,
}

/// The rules to add to a request.
#[derive(Default)]
struct ResolvedRules {
    paths: Vec<PathRule>,
    deny: Vec<Pattern>,
    deny_exceptions: Vec<Pattern>,
}

/// An entry of a list, made absolute.
struct AbsoluteEntry {
    /// The entry as a literal path.
    path: PathBuf,
    /// If it has wildcards: the directory above the first one, and the rest.
    glob: Option<(PathBuf, String)>,
}

impl PathEntry {
    fn resolve(&self, caller: &CallerContext) -> Result<AbsoluteEntry> {
        let text = match self {
            Self::Marked { path, literal: true } => {
                return Ok(AbsoluteEntry { path: caller.resolve_path(path.as_ref())?, glob: None });
            }
            Self::Pattern(text) | Self::Marked { path: text, .. } => text,
        };
        let text = text.strip_suffix("**").filter(|prefix| prefix.ends_with('/')).unwrap_or(text);
        let path = caller.resolve_path(text.as_ref())?;
        let components = || Path::new(text).iter().map(|name| name.to_string_lossy());
        let glob = Vec::from_iter(components().skip_while(|name| !has_wildcard(name)));
        let base = path.ancestors().nth(glob.len()).filter(|_| !glob.is_empty());
        Ok(AbsoluteEntry { glob: base.map(|base| (base.into(), glob.join("/"))), path })
    }
}

impl FilesystemRules {
    /// Extends a request's own `paths`, `deny` and `deny_exceptions`.
    pub fn add_to(
        &self,
        caller: &CallerContext,
        paths: Vec<PathRule>,
        deny: Vec<Pattern>,
        deny_exceptions: Vec<Pattern>,
    ) -> Result<(Vec<PathRule>, Vec<Pattern>, Vec<Pattern>)> {
        let rules = self.resolve(caller, &paths, &deny)?;
        Ok((
            [paths, rules.paths].concat(),
            [deny, rules.deny].concat(),
            [deny_exceptions, rules.deny_exceptions].concat(),
        ))
    }

    fn resolve(
        &self,
        caller: &CallerContext,
        explicit_grants: &[PathRule],
        explicit_denies: &[Pattern],
    ) -> Result<ResolvedRules> {
        // A path below `~` then contains a symlink only where the entry itself names one.
        let home = caller.home.canonicalize().unwrap_or_else(|_| caller.home.clone());
        let caller = &CallerContext { home, cwd: caller.cwd.clone() };
        let list_explicit = |is_selected: fn(Access) -> bool| {
            let rules = explicit_grants.iter().filter(|rule| is_selected(rule.access));
            Vec::from_iter(rules.flat_map(|rule| rule.path.canonicalize()))
        };
        let explicit_writable = list_explicit(|access| access == Access::Write);
        let mut protected_paths = self.list_protected_paths(caller)?;
        protected_paths.retain(|path| !explicit_writable.contains(path));
        let protected_targets =
            Vec::from_iter(protected_paths.iter().flat_map(|path| path.canonicalize()));
        let mut writable = self.list_writable_paths(caller)?;
        writable.retain(|path| !is_inside_any(path, &protected_targets));
        let all_writable = [&writable[..], &explicit_writable].concat();
        let mut read_only = protected_targets;
        read_only.retain(|path| is_inside_any(path, &all_writable));

        // A directory that contains an allowed path is left out of the grants instead of being denied,
        // because an exception would also lift the denies below that path.
        let readable = self.list_readable_paths(caller)?;
        let allowed_paths = [&readable[..], &writable].concat();
        let fixed_grants = [list_explicit(|_| true), writable.clone()].concat();
        let can_omit = |directory: &PathBuf| {
            directory.is_dir()
                && allowed_paths.iter().any(|path| path.starts_with(directory))
                && !is_inside_any(directory, &fixed_grants)
                && !is_system_path(directory)
                && !list_system_directories().any(|path| path.starts_with(directory))
        };
        let mut omitted_directories = Vec::new();
        let mut rules = ResolvedRules::default();
        let mut glob_denies = Vec::new();
        for entry in &self.deny_read {
            let entry = entry.resolve(caller)?;
            if let Some((base, glob)) = &entry.glob {
                let translated = translate_entry(DENY_READ_KEY, &entry.path, glob)?;
                glob_denies.push(build_deny(&base.join(&translated))?);
                // A deny applies to resolved paths, so it would miss what a symlink leads to.
                for path in find_glob_matches(base, &translated) {
                    let target = path.canonicalize().ok().filter(|target| *target != path);
                    glob_denies.extend(target.as_deref().map(build_deny).transpose()?);
                }
            }
            match entry.path.canonicalize() {
                Ok(target) if can_omit(&target) => omitted_directories.push(target),
                Err(_) if entry.glob.is_some() => {}
                _ => rules.deny.push(build_deny(&entry.path)?),
            }
        }
        // A read grant cannot keep a path from being created, or a symlink from being replaced.
        for path in protected_paths.iter().filter(|path| can_redirect(path, &all_writable)) {
            rules.deny.push(build_deny(path)?);
        }
        let glob_matcher = build_matcher(&glob_denies);
        let explicit_matcher = build_matcher(explicit_denies);
        rules.deny.append(&mut glob_denies);

        let matcher = build_matcher(&rules.deny);
        for path in allowed_paths.iter().filter(|path| is_matched(&matcher, path)) {
            // Below a glob's match sandbox-runtime reopens nothing, and a write grant lifts no deny
            // of its own path.
            let parent = path.parent().unwrap_or(path);
            let is_write_grant = is_inside_any(path, &writable) && !readable.contains(path);
            if is_matched(&explicit_matcher, path)
                || is_matched(&glob_matcher, parent)
                || is_write_grant && !is_matched(&matcher, parent)
            {
                continue;
            }
            let has_inner_deny = path.is_dir()
                && [&matcher, &explicit_matcher]
                    .iter()
                    .any(|matcher| matcher.match_path(path, true, |()| {}).can_match_descendants());
            if has_inner_deny || protected_paths.contains(path) && can_redirect(path, &all_writable)
            {
                return Err(SettingsError::UnenforceableEntry {
                    key: if is_write_grant { "filesystem.allowWrite" } else { ALLOW_READ_KEY },
                    entry: path.to_string_lossy().into(),
                    reason: "it is inside a denied path, and other denies apply inside it",
                }
                .into());
            }
            rules.deny_exceptions.push(parse_pattern(&escape_glob(&path.to_string_lossy()))?);
            if is_matched(&matcher, parent)
                && !writable.contains(path)
                && is_inside_any(path, &all_writable)
            {
                read_only.push(path.clone());
            }
        }

        let mut read_grants = Vec::new();
        let roots = readable.iter().map(PathBuf::as_path).filter(|root| !is_system_path(root));
        for root in roots.chain([Path::new("/")]) {
            collect_read_grants(root, &omitted_directories, &mut read_grants);
        }
        read_only
            .extend(read_grants.into_iter().filter(|path| !is_inside_any(path, &all_writable)));
        read_only.sort();
        read_only.dedup();
        let exceptions = build_matcher(&rules.deny_exceptions);
        for (paths, access) in [(read_only, Access::Read), (writable, Access::Write)] {
            let is_visible =
                |path: &PathBuf| !is_matched(&matcher, path) || is_matched(&exceptions, path);
            rules
                .paths
                .extend(paths.into_iter().filter(is_visible).map(|path| PathRule { path, access }));
        }
        Ok(rules)
    }

    /// Lists the paths of `allowWrite`. As in sandbox-runtime, globs and missing paths are skipped.
    fn list_writable_paths(&self, caller: &CallerContext) -> Result<Vec<PathBuf>> {
        let mut paths = Vec::new();
        for entry in &self.allow_write {
            let path = entry.resolve(caller)?.path;
            match path.canonicalize() {
                _ if path.starts_with("/dev") => {}
                // An earlier command may have created the symlink.
                Ok(target) if target != path => {
                    return Err(SettingsError::IndirectGrant { path, target }.into());
                }
                Ok(_) => paths.push(path),
                Err(_) => {}
            }
        }
        Ok(paths)
    }

    /// Lists the existing paths of `allowRead` that contain no symlink.
    fn list_readable_paths(&self, caller: &CallerContext) -> Result<Vec<PathBuf>> {
        let mut paths = Vec::new();
        for entry in &self.allow_read {
            let AbsoluteEntry { path, glob } = entry.resolve(caller)?;
            if let Some((base, glob)) = glob {
                paths.extend(find_glob_matches(
                    &base,
                    &translate_entry(ALLOW_READ_KEY, &path, &glob)?,
                ));
            }
            paths.push(path);
        }
        paths.retain(|path| path.canonicalize().is_ok_and(|target| target == *path));
        Ok(paths)
    }

    /// Lists the paths of `denyWrite`, and those that sandbox-runtime always adds to it.
    fn list_protected_paths(&self, caller: &CallerContext) -> Result<Vec<PathBuf>> {
        let directory = caller.resolve_path(Path::new("."))?;
        let mut paths = Vec::from(MANDATORY_PATHS.map(|name| directory.join(name)));
        let git_paths = [".git/hooks"].into_iter();
        let git_paths = git_paths.chain((!self.allows_git_config).then_some(".git/config"));
        let mut matcher = PathMatcher::default();
        for name in git_paths.chain(MANDATORY_PATHS) {
            for depth in 0..self.search_depth {
                let glob = "*/".repeat(depth.into()) + name;
                matcher.insert(true, split_literal_path(&directory).chain(split_glob(&glob)), ());
            }
        }
        let is_in_package = |path: &PathBuf| {
            path.iter().skip(directory.iter().count()).any(|name| name == "node_modules")
        };
        paths.extend(
            list_matches(&directory, &matcher).into_iter().filter(|path| !is_in_package(path)),
        );
        for entry in &self.deny_write {
            let AbsoluteEntry { path, glob } = entry.resolve(caller)?;
            if glob.is_some() && path.symlink_metadata().is_err() {
                return Err(SettingsError::UnenforceableEntry {
                    key: "filesystem.denyWrite",
                    entry: path.to_string_lossy().into(),
                    reason: "a glob cannot be read-only: list the paths, or move it to denyRead",
                }
                .into());
            }
            paths.push(path);
        }
        paths.sort();
        paths.dedup();
        Ok(paths)
    }
}

fn is_inside_any(path: &Path, trees: &[PathBuf]) -> bool {
    trees.iter().any(|tree| path.starts_with(tree))
}

/// Whether a component of `path` is missing or is a symlink, in a directory that `writable` covers.
fn can_redirect(path: &Path, writable: &[PathBuf]) -> bool {
    path.ancestors().zip(path.ancestors().skip(1)).any(|(entry, parent)| {
        !entry.symlink_metadata().is_ok_and(|metadata| !metadata.is_symlink())
            && parent.canonicalize().is_ok_and(|parent| is_inside_any(&parent, writable))
    })
}

/// Adds the paths that cover all of `tree` except `omitted_directories` to `grants`.
fn collect_read_grants(tree: &Path, omitted_directories: &[PathBuf], grants: &mut Vec<PathBuf>) {
    if !omitted_directories.iter().any(|omitted| omitted.starts_with(tree) && omitted != tree) {
        return grants.push(tree.into());
    }
    for path in tree.read_dir().into_iter().flatten().flatten().map(|entry| entry.path()) {
        // A symlink gets no grant, because it may lead into an omitted directory.
        let is_skipped = omitted_directories.contains(&path)
            || is_system_path(&path)
            || TEMPORARY_DIRECTORIES.iter().any(|directory| path.starts_with(directory))
            || !path
                .symlink_metadata()
                .is_ok_and(|metadata| metadata.is_dir() || metadata.is_file());
        if !is_skipped {
            collect_read_grants(&path, omitted_directories, grants);
        }
    }
}

fn translate_entry(key: &'static str, entry: &Path, glob: &str) -> Result<String> {
    let reason = "write ** as a whole component, and only letters, digits and ranges in brackets";
    let entry = entry.to_string_lossy().into();
    Ok(translate_glob(glob).ok_or(SettingsError::UnenforceableEntry { key, entry, reason })?)
}

/// Lists the existing matches of `glob` in `base`. Like sandbox-runtime, it never searches `/`.
fn find_glob_matches(base: &Path, glob: &str) -> Vec<PathBuf> {
    let mut matcher = PathMatcher::default();
    matcher.insert(true, split_literal_path(base).chain(split_glob(glob)), ());
    if base.parent().is_some() { list_matches(base, &matcher) } else { Vec::new() }
}

fn build_deny(path: &Path) -> Result<Pattern> {
    let text = path.to_str().ok_or_else(|| SettingsError::InvalidEntry {
        key: DENY_READ_KEY,
        entry: path.to_string_lossy().into(),
        expected: "UTF-8",
    })?;
    parse_pattern(text)
}

fn parse_pattern(text: &str) -> Result<Pattern> {
    Ok(text.parse().map_err(SettingsError::Pattern)?)
}

fn build_matcher(patterns: &[Pattern]) -> PathMatcher<()> {
    let mut matcher = PathMatcher::default();
    patterns.iter().for_each(|pattern| {
        matcher.insert(pattern.is_absolute(), split_glob(pattern.as_str()), ())
    });
    matcher
}

/// Whether a pattern matches `path` or an ancestor.
fn is_matched(matcher: &PathMatcher<()>, path: &Path) -> bool {
    let mut is_matched = false;
    matcher.match_path(path, true, |()| is_matched = true);
    is_matched
}

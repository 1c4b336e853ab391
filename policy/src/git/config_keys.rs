//! The allow-list of git configuration that starts no program.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use super::config::{Entry, parse_config};
use super::formats::has_conflict_marker;

/// What the value of an allowed key is checked as.
#[derive(Clone, Copy, PartialEq)]
enum ValueType {
    Any,
    Url,
    /// The name of a remote, or a URL.
    Remote,
    /// A submodule's update mode, which is a shell command if it starts with `!`.
    UpdateMode,
    Alias,
    Worktree,
    /// It starts lines of a rebase's todo list, so it must not be a command there.
    CommentPrefix,
    /// A URI would name a directory in which git writes references.
    ReferenceFormat,
}

/// Each row has a section, whether it has a subsection, and its keys. `*` is any key.
#[rustfmt::skip]
const PLAIN_KEYS: &[(&str, bool, &[&str])] = &[
    ("add", false, &["ignoreerrors"]),
    ("advice", false, &["*"]),
    ("am", false, &["keepcr", "messageid", "threeway"]),
    ("apply", false, &["ignorewhitespace", "whitespace"]),
    ("author", false, &["email", "name"]),
    ("blame", false, &[
        "blankboundary", "coloring", "date", "markignoredlines", "markunblamablelines", "showemail",
        "showroot",
    ]),
    ("branch", false, &["autosetupmerge", "autosetuprebase", "sort"]),
    ("branch", true, &["description", "gh-merge-base", "merge", "rebase", "vscode-merge-base"]),
    ("checkout", false, &["guess", "thresholdforparallelism", "workers"]),
    ("clean", false, &["requireforce"]),
    ("color", false, &["*"]),
    ("color", true, &["*"]),
    ("column", false, &["*"]),
    ("commit", false, &["cleanup", "gpgsign", "status", "verbose"]),
    ("commitgraph", false, &["changedpaths", "generationversion", "readchangedpaths"]),
    ("committer", false, &["email", "name"]),
    ("core", false, &[
        "abbrev", "autocrlf", "bare", "bigfilethreshold", "checkstat", "commentchar", "commitgraph",
        "compression", "deltabasecachelimit", "eol", "filemode", "fsync", "fsyncmethod",
        "ignorecase", "logallrefupdates", "longpaths", "loosecompression", "multipackindex",
        "packedgitlimit", "packedgitwindowsize", "precomposeunicode", "preloadindex", "quotepath",
        "repositoryformatversion", "safecrlf", "sparsecheckout", "sparsecheckoutcone",
        "splitindex", "symlinks", "trustctime", "untrackedcache", "warnambiguousrefs", "whitespace",
    ]),
    ("diff", false, &[
        "algorithm", "autorefreshindex", "colormoved", "colormovedws", "context", "dirstat",
        "dstprefix", "ignoresubmodules", "indentheuristic", "interhunkcontext", "mnemonicprefix",
        "noprefix", "relative", "renamelimit", "renames", "srcprefix", "statgraphwidth",
        "statnamewidth", "submodule", "suppressblankempty", "wordregex", "wserrorhighlight",
    ]),
    ("diff", true, &["binary", "wordregex", "xfuncname"]),
    ("extensions", false, &["objectformat", "refstorage", "relativeworktrees", "worktreeconfig"]),
    ("feature", false, &["experimental", "manyfiles"]),
    ("fetch", false, &[
        "all", "negotiationalgorithm", "output", "parallel", "prune", "prunetags",
        "recursesubmodules", "showforcedupdates", "unpacklimit", "writecommitgraph",
    ]),
    ("format", false, &[
        "coverletter", "numbered", "pretty", "signature", "signoff", "subjectprefix", "thread",
        "useautobase",
    ]),
    ("gc", false, &[
        "aggressivedepth", "aggressivewindow", "auto", "autodetach", "autopacklimit", "cruftpacks",
        "packrefs", "pruneexpire", "reflogexpire", "reflogexpireunreachable",
        "worktreepruneexpire", "writecommitgraph",
    ]),
    ("grep", false, &["column", "extendedregexp", "fullname", "linenumber", "patterntype", "threads"]),
    ("http", false, &["lowspeedlimit", "lowspeedtime", "postbuffer", "version"]),
    ("i18n", false, &["commitencoding", "logoutputencoding"]),
    ("index", false, &[
        "recordendofindexentries", "recordoffsettable", "skiphash", "sparse", "threads", "version",
    ]),
    ("init", false, &["defaultbranch"]),
    ("lfs", false, &["repositoryformatversion"]),
    ("lfs", true, &["access", "locksverify"]),
    ("log", false, &[
        "abbrevcommit", "date", "decorate", "diffmerges", "excludedecoration", "follow",
        "graphcolors", "mailmap", "showroot",
    ]),
    ("maintenance", false, &["auto", "autodetach", "strategy"]),
    ("merge", false, &[
        "autostash", "branchdesc", "conflictstyle", "defaulttoupstream", "directoryrenames", "ff",
        "log", "renamelimit", "renames", "renormalize", "stat", "suppressdest", "verbosity",
    ]),
    ("notes", false, &["displayref", "mergestrategy", "rewritemode", "rewriteref"]),
    ("pack", false, &[
        "compression", "deltacachesize", "depth", "packsizelimit", "threads", "usebitmaps",
        "usesparse", "window", "windowmemory",
    ]),
    ("pretty", false, &["*"]),
    ("protocol", false, &["version"]),
    ("pull", false, &["autostash", "ff", "rebase"]),
    ("push", false, &[
        "autosetupremote", "default", "followtags", "negotiate", "recursesubmodules",
        "useforceifincludes",
    ]),
    ("rebase", false, &[
        "abbreviatecommands", "autosquash", "autostash", "backend", "forkpoint",
        "missingcommitscheck", "rebasemerges", "reschedulefailedexec", "stat", "updaterefs",
    ]),
    ("remote", true, &[
        "fetch", "followremotehead", "gh-resolved", "mirror", "partialclonefilter", "promisor",
        "prune", "prunetags", "push", "skipdefaultupdate", "skipfetchall", "tagopt",
    ]),
    ("repack", false, &["usedeltabaseoffset", "writebitmaps"]),
    ("rerere", false, &["autoupdate", "enabled"]),
    ("revert", false, &["reference"]),
    ("sparse", false, &["expectfilesoutsideofpatterns"]),
    ("stash", false, &["index", "showincludeuntracked", "showpatch", "showstat"]),
    ("status", false, &[
        "aheadbehind", "branch", "displaycommentprefix", "relativepaths", "renamelimit", "renames",
        "short", "showstash", "showuntrackedfiles", "submodulesummary",
    ]),
    ("submodule", false, &["active", "fetchjobs", "propagatebranches", "recurse"]),
    ("submodule", true, &["active", "branch", "fetchrecursesubmodules", "ignore", "shallow"]),
    ("tag", false, &["forcesignannotated", "gpgsign", "sort"]),
    ("user", false, &["email", "name", "signingkey", "useconfigonly"]),
    ("versionsort", false, &["suffix"]),
    ("worktree", false, &["guessremote", "userelativepaths"]),
];

/// The subcommands that an alias may run, and the options that it may pass to them.
#[rustfmt::skip]
const ALIAS_COMMANDS: &[&str] = &[
    "add", "blame", "branch", "checkout", "cherry-pick", "commit", "diff", "fetch", "log", "merge",
    "pull", "push", "rebase", "reset", "restore", "show", "stash", "status", "switch", "tag",
];
#[rustfmt::skip]
const ALIAS_OPTIONS: &[&str] = &[
    "--", "--abbrev-commit", "--all", "--amend", "--branch", "--cached", "--decorate", "--graph",
    "--no-edit", "--oneline", "--short", "--staged", "--stat", "-1", "-a", "-b", "-m", "-p", "-v",
    "HEAD",
];

/// What a check of a configuration file needs to know of its repository.
pub trait RepositoryContext {
    /// Whether git runs no code of the command's if it fetches from or pushes to the local `path`.
    fn is_safe_remote_path(&self, path: &Path) -> bool;

    /// Whether `core.worktree` may be set to `path`.
    fn is_safe_worktree(&self, path: &Path) -> bool;
}

/// Why a new configuration file is rejected.
#[derive(Debug, PartialEq)]
pub enum ConfigViolation {
    Malformed,
    /// This key could start a program, and is added, changed or removed.
    Key(String),
}

/// Whether `entry` starts no program, whatever its value.
pub fn is_plain_entry(entry: &Entry) -> bool {
    let has_subsection = entry.subsection().is_some();
    PLAIN_KEYS.iter().any(|(section, is_for_subsections, names)| {
        (*section, *is_for_subsections) == (entry.section(), has_subsection)
            && names.iter().any(|name| *name == "*" || *name == entry.name)
    })
}

/// Returns `None` if the key of `entry` is not on the allow-list.
fn get_value_type(entry: &Entry) -> Option<ValueType> {
    Some(match (entry.section(), entry.subsection().is_some(), entry.name.as_str()) {
        ("remote", true, "url" | "pushurl") | ("submodule", true, "url") => ValueType::Url,
        ("branch", true, "remote" | "pushremote")
        | ("remote", false, "pushdefault")
        | ("checkout", false, "defaultremote")
        | ("extensions", false, "partialclone") => ValueType::Remote,
        ("submodule", true, "update") => ValueType::UpdateMode,
        ("alias", false, _) => ValueType::Alias,
        ("core", false, "worktree") => ValueType::Worktree,
        ("core", false, "commentchar") => ValueType::CommentPrefix,
        ("extensions", false, "refstorage") => ValueType::ReferenceFormat,
        ("core", false, "excludesfile" | "attributesfile") | ("blame", false, "ignorerevsfile") => {
            ValueType::Any
        }
        _ => return is_plain_entry(entry).then_some(ValueType::Any),
    })
}

/// Whether `url` uses one of git's own transports, and not a remote helper or a repository whose
/// hooks the command could write.
fn is_safe_url(url: &[u8], context: &dyn RepositoryContext) -> bool {
    let is_safe_path = |path| context.is_safe_remote_path(Path::new(OsStr::from_bytes(path)));
    let starts_with_host = |rest: &[u8]| {
        rest.first().is_some_and(|first| first.is_ascii_alphanumeric() || *first == b'[')
    };
    let separator = url.iter().position(|byte| matches!(byte, b':' | b'/'));
    match url.split_at(separator.unwrap_or(url.len())) {
        (b"file", [b':', b'/', b'/', path @ ..]) => {
            path.starts_with(b"/") && !path.contains(&b'%') && is_safe_path(path)
        }
        (b"https" | b"http" | b"git" | b"ssh", [b':', b'/', b'/', rest @ ..]) => {
            starts_with_host(rest)
        }
        (_, [b':', b':', ..] | [b':', b'/', b'/', ..]) => false,
        (host, [b':', ..]) => starts_with_host(host),
        _ => is_safe_path(url),
    }
}

fn is_safe_alias(value: &[u8]) -> bool {
    let value = String::from_utf8_lossy(value);
    let mut arguments = value.split(' ');
    let command = arguments.next().unwrap_or_default();
    // `-s` names a strategy, and so a program, to some other subcommands.
    let is_safe_option = |option| {
        ALIAS_OPTIONS.contains(&option) || command == "status" && matches!(option, "-s" | "-sb")
    };
    ALIAS_COMMANDS.contains(&command) && arguments.all(is_safe_option)
}

/// Git passes a remote's name to `git fetch`, which could take it for an option or a URL.
fn has_unsafe_remote_name(entry: &Entry) -> bool {
    entry.section() == "remote"
        && entry.subsection().is_some_and(|name| name.starts_with('-') || name.contains(':'))
}

/// Whether `entry` may be added to a file that then has `entries`.
pub fn is_safe_entry(entry: &Entry, entries: &[Entry], context: &dyn RepositoryContext) -> bool {
    let value = entry.value.as_deref().unwrap_or_default();
    let defines_remote = |other: &Entry| {
        (other.section(), other.name.as_str()) == ("remote", "url")
            && other.subsection().map(str::as_bytes) == Some(value)
    };
    match get_value_type(entry) {
        None => false,
        _ if has_unsafe_remote_name(entry) => false,
        Some(ValueType::CommentPrefix) => {
            value == b"auto" || matches!(value, [byte] if byte.is_ascii_punctuation())
        }
        Some(ValueType::ReferenceFormat) => matches!(value, b"files" | b"reftable"),
        Some(ValueType::Any) => true,
        Some(ValueType::Url) => is_safe_url(value, context),
        Some(ValueType::Remote) => {
            // Once its URL is removed, a name is a path, which must be one that a check finds.
            let is_name = !value.contains(&b'/') && entries.iter().any(defines_remote);
            value == b"." || is_name || is_safe_url(value, context)
        }
        Some(ValueType::UpdateMode) => !value.starts_with(b"!"),
        Some(ValueType::Alias) => is_safe_alias(value),
        Some(ValueType::Worktree) => context.is_safe_worktree(Path::new(OsStr::from_bytes(value))),
    }
}

/// Checks that replacing the file `old` with `new` lets git start no other program than before.
pub fn check_config_change(
    old: &[u8],
    new: &[u8],
    context: &dyn RepositoryContext,
) -> Result<(), ConfigViolation> {
    let has_conflict = has_conflict_marker(new);
    let (old, new) = (parse_config(old), parse_config(new));
    if !new.is_well_formed || has_conflict {
        return Err(ConfigViolation::Malformed);
    }
    let reject = |entry: &Entry| Err(ConfigViolation::Key(entry.format_key()));
    // The order of such entries matters, and one may override another file's, so none may change.
    let is_unlisted = |entry: &&Entry| get_value_type(entry).is_none();
    let mut old_unlisted = old.entries.iter().filter(is_unlisted);
    for entry in new.entries.iter().filter(is_unlisted) {
        match old_unlisted.next() {
            Some(old_entry) if old_entry == entry => {}
            Some(old_entry) if old.entries.contains(entry) => return reject(old_entry),
            _ => return reject(entry),
        }
    }
    // A bare repository is recognized by its format version.
    let is_version = |entry: &&Entry| entry.has_key("core", "repositoryformatversion");
    let lost_version = old
        .entries
        .iter()
        .find(is_version)
        .filter(|_| !new.entries.iter().any(|entry| is_version(&entry)));
    if let Some(entry) = old_unlisted.next().or(lost_version) {
        return reject(entry);
    }
    // A renamed remote keeps its URL, so the subsection is not compared.
    let is_unchanged = |entry: &Entry| {
        old.entries.iter().any(|old_entry| {
            old_entry.value == entry.value
                && get_value_type(old_entry) == get_value_type(entry)
                && (old_entry == entry
                    || get_value_type(entry) == Some(ValueType::Url)
                        && !has_unsafe_remote_name(entry))
        })
    };
    let is_unsafe = |entry: &&Entry| {
        !is_unlisted(entry) && !is_safe_entry(entry, &new.entries, context) && !is_unchanged(entry)
    };
    new.entries.iter().find(is_unsafe).map_or(Ok(()), reject)
}

#[cfg(test)]
mod tests {
    use super::*;

    struct TestContext;

    impl RepositoryContext for TestContext {
        fn is_safe_remote_path(&self, path: &Path) -> bool {
            path.starts_with("/outside")
        }

        fn is_safe_worktree(&self, _: &Path) -> bool {
            false
        }
    }

    const OLD: &str = "[core]\nrepositoryformatversion=0\npager=less\n[remote \"o\"]\nurl=./x\n";

    fn check_addition(addition: &str) -> Result<(), ConfigViolation> {
        check_config_change(OLD.as_bytes(), format!("{OLD}{addition}").as_bytes(), &TestContext)
    }

    #[test]
    fn entries_that_start_no_program_can_be_added() {
        for addition in [
            "[branch \"a/b\"]\nremote=o\nmerge=refs/heads/a",
            "[User]\nName=A",
            "[remote \"a\"]\nurl=https://example.com/a\npushurl=git@example.com:a.git",
            "[remote \"a\"]\nurl=file:///outside/a\nurl=/outside/b",
            "[alias]\nst=status -sb",
            "[submodule \"a\"]\nupdate=rebase",
        ] {
            assert_eq!(check_addition(addition), Ok(()), "{addition}");
        }
    }

    #[test]
    fn entries_that_could_start_a_program_are_rejected_by_key() {
        for (addition, key) in [
            ("[core] fsmonitor=x", "core.fsmonitor"),
            ("[core]\npager=x", "core.pager"),
            ("[core]\nworktree=/", "core.worktree"),
            ("[include]\npath=x", "include.path"),
            ("[filter.a]\nclean=x", "filter.a.clean"),
            ("[remote \"a\"]\nurl=ext::x", "remote.a.url"),
            ("[remote \"a\"]\nurl=helper://x", "remote.a.url"),
            ("[remote \"a\"]\nurl=ssh://-oProxyCommand=x", "remote.a.url"),
            ("[remote \"a\"]\nurl=./y", "remote.a.url"),
            ("[remote \"o\"]\nuploadpack=x", "remote.o.uploadpack"),
            ("[branch \"a\"]\nremote=undefined", "branch.a.remote"),
            ("[remote \"a/b\"]\nurl=/outside\n[branch \"a\"]\nremote=a/b", "branch.a.remote"),
            ("[branch \"a\"]\nmergeoptions=-s x", "branch.a.mergeoptions"),
            ("[submodule \"a\"]\nupdate=!x", "submodule.a.update"),
            ("[remote \"--upload-pack=x\"]\npromisor=true", "remote.--upload-pack=x.promisor"),
            ("[remote \"-a\"]\nurl=./x", "remote.-a.url"),
            ("[remote \"helper::x\"]\nprune=true", "remote.helper::x.prune"),
            ("[extensions]\nrefStorage=files:///a", "extensions.refstorage"),
            ("[core]\ncommentChar=\" exec x\"", "core.commentchar"),
            ("[alias]\na=!x", "alias.a"),
            ("[alias]\na=rebase -x x", "alias.a"),
        ] {
            assert_eq!(check_addition(addition), Err(ConfigViolation::Key(key.into())));
        }
        assert_eq!(check_addition("[core"), Err(ConfigViolation::Malformed));
    }

    #[test]
    fn unlisted_entry_and_format_version_cannot_be_removed() {
        for (line, key) in [
            ("pager=less", "core.pager"),
            ("repositoryformatversion=0", "core.repositoryformatversion"),
        ] {
            let result =
                check_config_change(OLD.as_bytes(), OLD.replace(line, "").as_bytes(), &TestContext);
            assert_eq!(result, Err(ConfigViolation::Key(key.into())));
        }
    }
}

//! Detects rules that parse, but do not do what their author intends.
//!
//! These checks apply where a rule is written. No deserializer calls them, because a stored policy
//! that contains such a rule must still load.

use ravelin_proto::net::{NetRule, Target};

/// Headers that frame or route a request, and so cannot carry a secret.
const RESERVED_HEADERS: [&str; 6] =
    ["connection", "content-length", "host", "te", "transfer-encoding", "upgrade"];
/// Variables that programs depend on. A secret's placeholder would replace the value.
const RESERVED_VARIABLES: [&str; 12] = [
    "HOME",
    "IFS",
    "LANG",
    "LOGNAME",
    "PATH",
    "PWD",
    "PYTHONPATH",
    "SHELL",
    "TERM",
    "TMPDIR",
    "TZ",
    "USER",
];
/// The same for the dynamic linker, the locale and CA bundles.
const RESERVED_VARIABLE_PREFIXES: [&str; 5] =
    ["LC_", "LD_AUDIT", "LD_LIBRARY_PATH", "LD_PRELOAD", "SSL_CERT_"];
const RESERVED_VARIABLE_SUFFIXES: [&str; 3] = ["_CAINFO", "_CA_BUNDLE", "_CA_CERTS"];

/// Why a path or glob probably matches nothing.
#[derive(Debug, PartialEq, thiserror::Error)]
pub enum PathMistake {
    #[error("contains {0:?}, which is not expanded: write the path in full")]
    Unexpanded(String),
    #[error("is one path, although {0:?} suggests a list: give each path as its own entry")]
    List(char),
    #[error("includes its quotation marks: remove them")]
    Quoted,
    #[error(
        "starts at the root of the file system, unlike a gitignore pattern: write {0:?} to match \
         at any depth, or the full path"
    )]
    RootAnchored(String),
}

/// A deny that probably protects nothing.
#[derive(Debug, thiserror::Error)]
#[error("the deny {deny:?} {mistake}. If the name is intended, write it as {}", escape_deny(deny))]
pub struct DenyError {
    pub deny: String,
    pub mistake: PathMistake,
}

/// A keyword of another tool, which a network rule would treat as a hostname.
#[derive(Debug, thiserror::Error)]
pub enum NetKeywordError {
    #[error("{0:?} would be treated as a hostname: for no network, give no rule")]
    NoNetwork(String),
    #[error(
        "{0:?} would be treated as a hostname: write \"any\" for every public address, or \"host\" \
         for the host's own network"
    )]
    WholeNetwork(String),
}

/// Whether a secret's placeholder must not replace the variable `name`.
pub fn is_reserved_variable(name: &str) -> bool {
    RESERVED_VARIABLES.contains(&name)
        || RESERVED_VARIABLE_PREFIXES.iter().any(|prefix| name.starts_with(prefix))
        || RESERVED_VARIABLE_SUFFIXES.iter().any(|suffix| name.ends_with(suffix))
}

/// Whether `header` is the name of a header that can carry a secret.
pub fn is_secret_header(header: &str) -> bool {
    let is_token_byte =
        |byte: u8| byte.is_ascii_alphanumeric() || b"!#$%&'*+-.^_`|~".contains(&byte);
    !header.is_empty()
        && header.bytes().all(is_token_byte)
        && !RESERVED_HEADERS.iter().any(|reserved| reserved.eq_ignore_ascii_case(header))
}

/// Rejects a rule such as `none` or `all`.
pub fn check_net_rule(rule: &NetRule) -> Result<(), NetKeywordError> {
    let Target::Name(hostname) = &rule.target else { return Ok(()) };
    match hostname.as_str() {
        "none" | "no" | "off" | "false" | "deny" | "disabled" => {
            Err(NetKeywordError::NoNetwork(hostname.clone()))
        }
        "all" | "yes" | "on" | "true" | "allow" | "enabled" | "internet" => {
            Err(NetKeywordError::WholeNetwork(hostname.clone()))
        }
        _ => Ok(()),
    }
}

/// Rejects a deny that contains a variable or a list, or is anchored as in gitignore.
pub fn check_deny(deny: &str) -> Result<(), DenyError> {
    let mistake = find_path_mistake(deny).or_else(|| find_root_anchor(deny));
    mistake.map_or(Ok(()), |mistake| Err(DenyError { deny: deny.to_owned(), mistake }))
}

/// Finds a variable, a list separator or quotation marks in `path`, unless a backslash escapes it.
pub fn find_path_mistake(path: &str) -> Option<PathMistake> {
    let is_quoted_with = |quote| path.len() > 1 && path.starts_with(quote) && path.ends_with(quote);
    if is_quoted_with('"') || is_quoted_with('\'') {
        return Some(PathMistake::Quoted);
    }
    if let Some((tilde_prefix, _)) = path.split_once('/')
        && tilde_prefix.len() > 1
        && tilde_prefix.starts_with('~')
    {
        return Some(PathMistake::Unexpanded(tilde_prefix.to_owned()));
    }
    let mut group_depth = 0_usize;
    let mut characters = path.char_indices();
    while let Some((index, character)) = characters.next() {
        let before = path[..index].rsplit('/').next().unwrap_or_default();
        let after = &path[index + character.len_utf8()..];
        if is_variable(before, character, get_first_component(after)) {
            return Some(PathMistake::Unexpanded(get_first_component(&path[index..]).to_owned()));
        }
        let is_separator = match character {
            '\n' | '\r' | '\t' => true,
            ',' => group_depth == 0 || after.starts_with(' '),
            ' ' | ';' | ':' | '|' => {
                let next_word = after.split([' ', '/']).next().unwrap_or_default();
                after.starts_with(['.', '/', '~', '*']) && !after.starts_with("*.")
                    || before.contains('.') && next_word.contains('.')
                    || character != ' ' && after.starts_with("*.")
            }
            _ => false,
        };
        match character {
            _ if is_separator => return Some(PathMistake::List(character)),
            '\\' => _ = characters.next(),
            '{' | '[' => group_depth += 1,
            '}' | ']' => group_depth = group_depth.saturating_sub(1),
            _ => {}
        }
    }
    None
}

fn get_first_component(path: &str) -> &str {
    path.split('/').next().unwrap_or_default()
}

/// Whether `sigil` starts a variable. `before` and `after` are the rest of its path component.
fn is_variable(before: &str, sigil: char, after: &str) -> bool {
    let is_identifier = |character: char| character.is_ascii_alphanumeric() || character == '_';
    let (name, suffix) = after.split_at(after.find(|c| !is_identifier(c)).unwrap_or(after.len()));
    let is_uppercase_name = name.len() > 1
        && name.starts_with(|first: char| first.is_ascii_uppercase())
        && !name.contains(|letter: char| letter.is_ascii_lowercase());
    match sigil {
        // `Outer$Inner.class` is a file name.
        '$' => after.starts_with(['{', '(']) || before.is_empty() || is_uppercase_name,
        // systemd's `%h` and Windows's `%USERPROFILE%`, but not the percent-encoding `%C3%A9`.
        '%' => match name.len() {
            1 => before.is_empty() && name.starts_with(char::is_alphabetic),
            _ => {
                is_uppercase_name && name.len() > 2 && suffix.starts_with('%') && before.is_empty()
            }
        },
        // A template's `{{ home }}`, but not the nested alternatives `{{a,b},c}`.
        '{' => after.starts_with('{') && !after.contains(','),
        _ => false,
    }
}

/// Finds `/.env` or `/*.pem`. The root directory rarely contains a name with a dot.
fn find_root_anchor(deny: &str) -> Option<PathMistake> {
    let relative = deny.strip_prefix('/')?.trim_start_matches('/');
    let mut components = relative.split('/').filter(|component| !["", "."].contains(component));
    let first = components.next()?;
    let is_file_name = components.next().is_none() && first.replace("\\.", "").contains('.');
    (first.starts_with('.') || is_file_name).then(|| PathMistake::RootAnchored(relative.to_owned()))
}

/// Returns a deny that passes [`check_deny`], and matches the names that `deny` literally contains.
pub fn escape_deny(deny: &str) -> String {
    let mut escaped = deny.to_owned();
    if find_root_anchor(deny).is_some() {
        escaped = deny.replace('.', "\\.");
    }
    if find_path_mistake(deny).is_some() {
        for character in "$%,;:| ~\"'\n\r\t".chars() {
            escaped = escaped.replace(character, &format!("\\{character}"));
        }
        escaped = escaped.replace("{{", "\\{\\{").replace("}}", "\\}\\}");
    }
    escaped
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_mistake_is_detected_and_its_escaped_form_is_accepted() {
        for deny in [
            "$HOME/.ssh",
            "/home/${USER}/.ssh",
            "/home/$user",
            "/home/$(whoami)",
            ".env.$STAGE",
            "%h/.ssh",
            "/run/user/%U",
            "%USERPROFILE%/.ssh",
            "{{ home }}/.ssh",
            "~agent/.ssh",
            "secrets,keys",
            "{.env, .ssh}",
            "secrets .env",
            "a.key b.key",
            "*.pem *.key",
            "/srv/a /srv/b",
            "/srv/a:/srv/b",
            "keys;*.pem",
            "a\nb",
            "'.env'",
            "/.env",
            "/.ssh/id_rsa",
            "/*.pem",
            "/secrets.json/",
        ] {
            assert!(check_deny(deny).is_err(), "{deny:?}");
            assert!(check_deny(&escape_deny(deny)).is_ok(), "{deny:?}");
        }
    }

    #[test]
    fn ordinary_names_are_accepted() {
        for deny in [
            ".env",
            "*.{pem,key}",
            "{{a,b},c}",
            "[,;]x",
            "~/.ssh",
            "~$draft.docx",
            "/srv/My Project/.env",
            "Login Data",
            "Backup *.zip",
            "Outer$Inner.class",
            "%C3%A9.txt",
            "a%20b",
            "/**/.env",
            "/data.1/keys",
            "/srv",
        ] {
            assert!(check_deny(deny).is_ok(), "{deny:?}");
        }
    }
}

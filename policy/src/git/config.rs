//! Git's configuration syntax. The parser accepts what git accepts and nothing else, since a write
//! is allowed on the strength of what it finds.

use std::iter::Peekable;
use std::rc::Rc;

/// The largest configuration file that Ravelin reads.
pub const MAX_CONFIG_BYTES: usize = 4 << 20;

/// One variable of a configuration file.
#[derive(Clone, Debug, PartialEq)]
pub struct Entry {
    /// The section in lower case and, after the first dot, the subsection.
    header: Rc<str>,
    /// In lower case.
    pub name: String,
    /// `None` for a name with no `=`, which means true.
    pub value: Option<Vec<u8>>,
}

impl Entry {
    pub fn section(&self) -> &str {
        self.header.split_once('.').map_or(&self.header, |(section, _)| section)
    }

    pub fn subsection(&self) -> Option<&str> {
        self.header.split_once('.').map(|(_, subsection)| subsection)
    }

    /// Returns the key as `git config` prints it.
    pub fn format_key(&self) -> String {
        format!("{}.{}", self.header, self.name)
    }

    /// Whether this is the variable `name` of `section`, with no subsection.
    pub fn has_key(&self, section: &str, name: &str) -> bool {
        *self.header == *section && self.name == name
    }

    /// Returns a section of a configuration file that has only this entry.
    pub fn format_section(&self) -> String {
        let header = match self.subsection() {
            Some(subsection) => format!("{} {}", self.section(), quote(subsection.as_bytes())),
            None => self.section().into(),
        };
        let value = self.value.as_deref().map(|value| format!(" = {}", quote(value)));
        format!("[{header}]\n\t{}{}\n", self.name, value.unwrap_or_default())
    }

    pub fn with_value(&self, value: impl Into<Vec<u8>>) -> Self {
        Self { value: Some(value.into()), ..self.clone() }
    }

    pub fn with_subsection(&self, subsection: &str) -> Self {
        Self { header: format!("{}.{subsection}", self.section()).into(), ..self.clone() }
    }
}

pub struct Config {
    /// The entries before the first syntax error.
    pub entries: Vec<Entry>,
    pub is_well_formed: bool,
}

pub fn parse_config(contents: &[u8]) -> Config {
    let contents = contents.strip_prefix(b"\xef\xbb\xbf").unwrap_or(contents);
    let is_line_ending = |index: &usize| contents[*index..].starts_with(b"\r\n");
    let indexes = (0..contents.len()).filter(|index| !is_line_ending(index));
    // To git, the end of the file also ends a line.
    let mut input = indexes.map(|index| contents[index]).chain([b'\n']).peekable();
    let mut entries = Vec::new();
    let is_well_formed =
        parse_entries(&mut input, &mut entries).is_some() && !contents.contains(&0);
    Config { entries, is_well_formed }
}

fn is_space(byte: u8) -> bool {
    matches!(byte, b' ' | b'\t' | b'\r' | b'\n')
}

fn is_key_byte(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || byte == b'-'
}

fn skip_line(input: &mut impl Iterator<Item = u8>) {
    input.find(|byte| *byte == b'\n');
}

/// Returns `None` at a syntax error.
fn parse_entries(
    input: &mut Peekable<impl Iterator<Item = u8>>,
    entries: &mut Vec<Entry>,
) -> Option<()> {
    let mut header = Rc::from("");
    while let Some(first) = input.next() {
        match first {
            b'#' | b';' => skip_line(input),
            b'[' => header = parse_header(input)?.into(),
            _ if is_space(first) => {}
            _ if first.is_ascii_alphabetic() => {
                let rest = std::iter::from_fn(|| input.next_if(|byte| is_key_byte(*byte)));
                let name = [first].into_iter().chain(rest);
                let name = name.map(|byte| char::from(byte.to_ascii_lowercase())).collect();
                let value = match input.find(|byte| !matches!(byte, b' ' | b'\t'))? {
                    b'\n' => None,
                    b'=' => Some(parse_value(input)?),
                    _ => return None,
                };
                entries.push(Entry { header: Rc::clone(&header), name, value });
            }
            _ => return None,
        }
    }
    Some(())
}

/// Parses what follows a `[`.
fn parse_header(input: &mut impl Iterator<Item = u8>) -> Option<String> {
    let mut header = Vec::new();
    loop {
        match input.next()? {
            b']' => break,
            b' ' | b'\t' | b'\r' => {
                header.push(b'.');
                parse_subsection(input, &mut header)?;
                break;
            }
            byte if is_key_byte(byte) || byte == b'.' => header.push(byte.to_ascii_lowercase()),
            _ => return None,
        }
    }
    (!header.is_empty()).then(|| String::from_utf8_lossy(&header).into_owned())
}

/// Parses a quoted subsection and the `]` after it.
fn parse_subsection(input: &mut impl Iterator<Item = u8>, header: &mut Vec<u8>) -> Option<()> {
    input.find(|byte| !matches!(byte, b' ' | b'\t' | b'\r')).filter(|byte| *byte == b'"')?;
    loop {
        let byte = match input.next()? {
            b'"' => return (input.next()? == b']').then_some(()),
            b'\\' => input.next()?,
            byte => byte,
        };
        header.push(Some(byte).filter(|byte| *byte != b'\n')?);
    }
}

/// Parses what follows a `=`.
fn parse_value(input: &mut impl Iterator<Item = u8>) -> Option<Vec<u8>> {
    let mut value = Vec::new();
    let mut is_quoted = false;
    let mut trimmed_length = 0;
    while let Some(byte) = input.next() {
        match byte {
            b'\n' => break,
            b'#' | b';' if !is_quoted => {
                skip_line(input);
                break;
            }
            _ if is_space(byte) && !is_quoted => {
                value.extend((!value.is_empty()).then_some(byte));
                continue;
            }
            b'"' => is_quoted = !is_quoted,
            b'\\' => match input.next()? {
                b'\n' => {}
                b'n' => value.push(b'\n'),
                b't' => value.push(b'\t'),
                b'b' => value.push(8),
                escaped @ (b'\\' | b'"') => value.push(escaped),
                _ => return None,
            },
            _ => value.push(byte),
        }
        trimmed_length = value.len();
    }
    value.truncate(trimmed_length);
    (!is_quoted).then_some(value)
}

/// Returns `value` as a configuration file must contain it.
fn quote(value: &[u8]) -> String {
    let value = String::from_utf8_lossy(value);
    format!("\"{}\"", value.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n"))
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::process::{Command, Stdio};

    use super::*;

    /// Returns the entries in the format of `git config --list -z`, or `None` for a syntax error.
    fn list_entries(contents: &str) -> Option<Vec<u8>> {
        let config = parse_config(contents.as_bytes());
        let format_entry = |entry: &Entry| {
            let value = entry.value.iter().flat_map(|value| [b"\n", &value[..]].concat());
            entry.format_key().bytes().chain(value).chain([0]).collect::<Vec<_>>()
        };
        config.is_well_formed.then(|| config.entries.iter().flat_map(format_entry).collect())
    }

    fn list_entries_with_git(contents: &str) -> Option<Vec<u8>> {
        let mut git = Command::new("git");
        git.args(["config", "--file", "-", "--list", "-z"]).current_dir("/");
        let mut git =
            git.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
        git.stdin.take().unwrap().write_all(contents.as_bytes()).unwrap();
        let output = git.wait_with_output().unwrap();
        output.status.success().then_some(output.stdout)
    }

    #[test]
    fn parser_agrees_with_git_on_random_files() {
        #[rustfmt::skip]
        const TOKENS: &[&str] = &[
            "[core]", "[Remote \"A.b\"]", "[a.B]", "[a \"\\\"]\"]", "[", "]", "\n", "\n", "\r\n", "\r", " ",
            "\nKey=", "\nkey = x", "key", "=", "\"", "\"x;y\"", "\\\n", "\\n", "\\", "#", ";", ".", "1",
        ];
        let mut random = fastrand::Rng::with_seed(1);
        let mut well_formed_count = 0;
        for _ in 0..400 {
            let tokens = (0..random.usize(1..7)).map(|_| *random.choice(TOKENS).unwrap());
            let contents = String::from_iter(["[s]"].into_iter().chain(tokens));
            let expected = list_entries_with_git(&contents);
            assert_eq!(list_entries(&contents), expected, "{contents:?}");
            well_formed_count += usize::from(expected.is_some());
        }
        assert!(well_formed_count > 40, "{well_formed_count}");
    }

    #[test]
    fn formatted_entry_parses_to_itself() {
        let config = parse_config(b"\xef\xbb\xbf[includeIf \"gitdir:~/[W]\\\"k/\"]\r\npath\r\n");
        let entry = config.entries[0].with_value("A \"B\" \\ #1\n[core]\nhooksPath = x");
        assert_eq!(entry.subsection(), Some("gitdir:~/[W]\"k/"));
        assert_eq!(parse_config(entry.format_section().as_bytes()).entries, [entry]);
    }
}

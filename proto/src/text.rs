//! Keeps an error message on one line, whatever input it quotes.

use std::fmt::Display;
use std::ops::Range;

/// Returns `text` with control characters, line separators and bidirectional overrides escaped.
pub fn escape_control_characters(text: impl Display) -> String {
    let mut escaped = String::new();
    for character in text.to_string().chars() {
        let changes_layout = matches!(character, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
        if character.is_control() || changes_layout {
            escaped.extend(character.escape_debug());
        } else {
            escaped.push(character);
        }
    }
    escaped
}

/// Prefixes a parser's `message` with the line and column at which the byte range `span` starts in
/// `source`.
pub fn format_parse_error(source: &str, span: Option<Range<usize>>, message: &str) -> String {
    let Some(prefix) = span.and_then(|span| source.get(..span.start)) else {
        return message.to_owned();
    };
    let mut lines = prefix.trim_start_matches('\u{feff}').split('\n');
    let line_number = lines.clone().count();
    let column_number = lines.next_back().unwrap_or_default().chars().count() + 1;
    format!("line {line_number}, column {column_number}: {message}")
}

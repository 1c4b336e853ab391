//! Translates Moltis's globs, whose `*` also matches `/`, into denies, whose `*` does not.

/// Beyond this many denies for one glob, further wildcards match more than the glob does.
const MAX_PATTERNS: usize = 16;

/// Returns denies that together match every path that `glob` matches.
pub fn translate_glob(glob: &str) -> Vec<String> {
    let mut patterns = vec![String::new()];
    let components = Vec::from_iter(glob.trim_end_matches('/').split('/'));
    for (index, component) in components.iter().enumerate() {
        let is_last = index + 1 == components.len();
        let mut alternatives = translate_component(component, is_last);
        if patterns.len() * alternatives.len() > MAX_PATTERNS {
            alternatives = vec![if is_last { "*" } else { "*/**" }.into()];
        }
        let separator = if index == 0 { "" } else { "/" };
        let append = |prefix: &String| {
            Vec::from_iter(alternatives.iter().map(|suffix| format!("{prefix}{separator}{suffix}")))
        };
        patterns = patterns.iter().flat_map(append).collect();
    }
    patterns
}

fn translate_component(component: &str, is_last: bool) -> Vec<String> {
    if component == "**" || !component.contains('*') {
        return vec![component.into()];
    }
    let segments = split_at_wildcards(component);
    let has_leading_wildcard = segments[0].is_empty();
    let has_trailing_wildcard = segments[segments.len() - 1].is_empty();
    let mut segments = segments.into_iter().filter(|segment| !segment.is_empty());
    let Some(first) = segments.next() else {
        return vec![if is_last { "*" } else { "*/**" }.into()];
    };
    let prefix = if has_leading_wildcard {
        "**/*"
    } else if first.contains("{*") || first.contains(",*") {
        "**/"
    } else {
        ""
    };
    let mut patterns = vec![format!("{prefix}{first}")];
    // One segment more than fits is enough for the caller to see that the limit is exceeded.
    for segment in segments.take(MAX_PATTERNS.ilog2() as usize + 1) {
        let append =
            |start: &String| [format!("{start}*{segment}"), format!("{start}*/**/*{segment}")];
        patterns = patterns.iter().flat_map(append).collect();
    }
    // A denied directory hides its contents, so a final `*` needs no `**`.
    let suffix = match (has_trailing_wildcard, is_last) {
        (false, _) => "",
        (true, true) => "*",
        (true, false) => "*/**",
    };
    patterns.into_iter().map(|pattern| pattern + suffix).collect()
}

/// Splits `component` at each `*` that is not escaped, in braces or in brackets.
fn split_at_wildcards(component: &str) -> Vec<&str> {
    let mut nesting_depth = 0_usize;
    let mut is_escaped = false;
    let is_wildcard = |character| {
        if std::mem::take(&mut is_escaped) {
            return false;
        }
        match character {
            '\\' => is_escaped = true,
            '{' | '[' => nesting_depth += 1,
            '}' | ']' => nesting_depth = nesting_depth.saturating_sub(1),
            _ => {}
        }
        character == '*' && nesting_depth == 0
    };
    component.split(is_wildcard).collect()
}

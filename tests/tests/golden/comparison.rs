//! Normalizes volatile values, and compares an output with its golden file.

use std::{env, fs};

use ravelin_tests::get_source_root;
use ravelin_tests::process::CommandOutput;
use serde_json::{Value, json};

/// Keys whose values are free text.
const MESSAGE_KEYS: [&str; 9] =
    ["cause", "expected", "found", "message", "note", "reason", "remedy", "rule", "warnings"];

/// Keys whose values depend on the clock or the load.
const MEASUREMENT_KEYS: [&str; 2] = ["age_seconds", "usage"];

/// Asserts that `actual` equals `expected/NAME`, after writing it there if
/// `RAVELIN_UPDATE_GOLDEN` is set.
#[track_caller]
pub fn assert_golden_text(name: &str, actual: &str) {
    let path = get_source_root().join("tests/tests/golden/expected").join(name);
    if env::var_os("RAVELIN_UPDATE_GOLDEN").is_some() {
        fs::write(&path, actual).unwrap();
    }
    let expected = fs::read_to_string(&path).unwrap_or_else(|error| panic!("{name}: {error}"));
    assert!(
        actual == expected,
        "{name} differs; RAVELIN_UPDATE_GOLDEN=1 rewrites it\n\
         --- expected\n{expected}--- actual\n{actual}"
    );
}

/// Normalizes `actual` and compares it with `expected/NAME.json`.
#[track_caller]
pub fn assert_golden_json(name: &str, mut actual: Value) {
    normalize_json(&mut actual);
    assert_golden_text(&format!("{name}.json"), &format!("{actual:#}\n"));
}

/// Parses the standard output of a command that must have exited with `exit_code`.
#[track_caller]
pub fn parse_output(output: &CommandOutput, exit_code: i32) -> Value {
    serde_json::from_str(&output.assert_exit_code(exit_code).stdout).unwrap()
}

fn normalize_json(value: &mut Value) {
    match value {
        Value::Array(items) => items.iter_mut().for_each(normalize_json),
        Value::Object(fields) => {
            for (key, field) in fields {
                if MESSAGE_KEYS.contains(&&**key) || MEASUREMENT_KEYS.contains(&&**key) {
                    replace_with_types(field);
                } else {
                    normalize_json(field);
                }
            }
        }
        _ => {}
    }
}

/// Replaces each scalar in `value` with its type's name, and deduplicates arrays.
pub fn replace_with_types(value: &mut Value) {
    match value {
        Value::Null => {}
        Value::Bool(_) => *value = json!("<boolean>"),
        Value::Number(number) if number.is_f64() => *value = json!("<float>"),
        Value::Number(_) => *value = json!("<integer>"),
        Value::String(_) => *value = json!("<string>"),
        Value::Array(items) => {
            items.iter_mut().for_each(replace_with_types);
            items.dedup();
        }
        Value::Object(fields) => fields.values_mut().for_each(replace_with_types),
    }
}

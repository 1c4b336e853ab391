//! Builds JSON objects, and prints them as JSON or as an indented outline.

use std::io;

use serde_json::Value;

use crate::print::{self, escape_control_characters};

pub fn print_value(object: &Value, json: bool) -> io::Result<()> {
    print::write_stdout(&if json { format!("{object:#}\n") } else { format_outline(object, 0) })
}

fn format_outline(value: &Value, indent: usize) -> String {
    let mut entries: Vec<_> = match value {
        Value::Object(map) => map
            .iter()
            .map(|(key, value)| (format!("{}:", escape_control_characters(key)), value))
            .collect(),
        Value::Array(items) => items.iter().map(|item| ("-".to_owned(), item)).collect(),
        _ => Vec::new(),
    };
    // The short lines first, and PCRs by number.
    entries.sort_by_key(|(label, value)| {
        (value.is_object() || value.is_array(), label.trim_end_matches(':').parse::<u8>().ok())
    });
    let entry = |(label, value): (String, &Value)| {
        let rest = match value {
            Value::Null => " none\n".into(),
            Value::String(text) => format!(" {}\n", escape_control_characters(text)),
            Value::Bool(_) | Value::Number(_) => format!(" {value}\n"),
            Value::Object(map) if map.is_empty() => " nothing\n".into(),
            Value::Object(_) | Value::Array(_) => {
                format!("\n{}", format_outline(value, indent + 2))
            }
        };
        format!("{:indent$}{label}{rest}", "")
    };
    entries.into_iter().map(entry).collect()
}

/// Returns `first` with the fields of `second` added.
pub fn merge_objects(mut first: Value, second: Value) -> Value {
    if let (Some(first), Value::Object(second)) = (first.as_object_mut(), second) {
        first.extend(second);
    }
    first
}

/// Returns `object` without its null fields.
pub fn remove_nulls(mut object: Value) -> Value {
    if let Some(fields) = object.as_object_mut() {
        fields.retain(|_, value| !value.is_null());
    }
    object
}

//! Rejects a restriction that is misspelled or in the wrong table, which would otherwise be skipped
//! along with the rest of Moltis's keys.

use toml::{Table, Value};

use super::EXEC_TABLE;
use crate::config::error::ConfigError;
use crate::config::table::find_nearest_key;

const ALLOW_KEY: &str = "fs_allow_paths";
const DENY_KEY: &str = "fs_deny_paths";
const PATH_KEYS: [&str; 2] = [ALLOW_KEY, DENY_KEY];
const LIMITS_TABLE: &str = "resource_limits";
const LIMIT_KEYS: [&str; 3] = ["memory_limit", "cpu_quota", "pids_max"];
const ISOLATION_KEYS: [&str; 3] = ["no_network", "network", "workspace_mount"];
/// Its `allow` and `deny` list tools, not paths.
const TOOLS_POLICY_TABLE: &str = "tools_policy";

/// Checks every key of `file`, whose sandbox settings are in the table named `sandbox_table`.
pub fn check_keys(file: &Table, sandbox_table: &str) -> Result<(), ConfigError> {
    check_table(file, "", sandbox_table)
}

fn check_table(table: &Table, table_name: &str, sandbox_table: &str) -> Result<(), ConfigError> {
    for (key, value) in table {
        if table_name == sandbox_table && key == TOOLS_POLICY_TABLE {
            continue;
        }
        let dotted_key =
            if table_name.is_empty() { key.clone() } else { format!("{table_name}.{key}") };
        if let Some((subject, known_keys)) = find_intended_keys(key, table_name, sandbox_table) {
            return Err(ConfigError::MisplacedKey { key: dotted_key, subject, known_keys });
        }
        if let Value::Table(subtable) = value {
            check_table(subtable, &dotted_key, sandbox_table)?;
        }
    }
    Ok(())
}

/// If `key` in `table_name` looks like a restriction but is not read, returns what it restricts and
/// the keys for that.
fn find_intended_keys(
    key: &str,
    table_name: &str,
    sandbox_table: &str,
) -> Option<(&'static str, String)> {
    let subtable = table_name.strip_prefix(sandbox_table);
    let subtable = subtable.filter(|suffix| suffix.is_empty() || suffix.starts_with('.'));
    let is_read = match subtable {
        Some("") => {
            key == LIMITS_TABLE || PATH_KEYS.contains(&key) || ISOLATION_KEYS.contains(&key)
        }
        Some(suffix) => suffix[1..] == *LIMITS_TABLE && LIMIT_KEYS.contains(&key),
        None => table_name == EXEC_TABLE && key == DENY_KEY,
    };
    if is_read {
        return None;
    }
    let is_exec_setting = subtable.is_some() || table_name == EXEC_TABLE;
    let resembles = |known_keys: &[&str]| find_nearest_key(key, known_keys).is_some();
    let lowercase_key = key.to_ascii_lowercase();
    let contains_any = |terms: &[&str]| terms.iter().any(|term| lowercase_key.contains(term));
    let is_path_key = if is_exec_setting {
        lowercase_key.starts_with("fs")
            || (contains_any(&["allow", "den", "block", "read", "writ"]) && contains_any(&["path"]))
            || ["read", "write", "allow", "deny"].contains(&&*lowercase_key)
            || resembles(&PATH_KEYS)
    } else {
        // `[tools.fs]` has `allow_paths` and `deny_paths` of its own.
        lowercase_key.starts_with("fs") && resembles(&PATH_KEYS)
    };
    if is_path_key {
        Some((
            "paths",
            format!("{ALLOW_KEY} in [{sandbox_table}] and {DENY_KEY} in [{EXEC_TABLE}]"),
        ))
    } else if is_exec_setting && (resembles(&[LIMITS_TABLE]) || resembles(&LIMIT_KEYS)) {
        Some(("limits", format!("{}, in [{sandbox_table}.{LIMITS_TABLE}]", LIMIT_KEYS.join(", "))))
    } else if is_exec_setting && resembles(&ISOLATION_KEYS) {
        Some(("isolation", format!("{}, in [{sandbox_table}]", ISOLATION_KEYS.join(", "))))
    } else if table_name == EXEC_TABLE && key != "sandbox" && resembles(&["sandbox"]) {
        Some(("the sandbox", format!("in [{sandbox_table}]")))
    } else {
        None
    }
}

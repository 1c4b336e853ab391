//! Resolves an image's user by its own `/etc/passwd` and `/etc/group`.

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct Account {
    pub uid: u32,
    pub gid: u32,
    pub home: String,
}

/// Returns the fields of the first record in `table` that has `key` as its name or its id.
fn find_record<'a>(table: &'a str, key: &str) -> Option<Vec<&'a str>> {
    let key_index = if key.parse::<u32>().is_ok() { 2 } else { 0 };
    let mut records = table.lines().map(|line| Vec::from_iter(line.split(':')));
    records.find(|fields| fields.get(key_index) == Some(&key))
}

/// Resolves `USER[:GROUP]` in `specification`, where each is a name or a number. Returns `None` if
/// a name is unknown.
pub(super) fn resolve_account(specification: &str, passwd: &str, group: &str) -> Option<Account> {
    let (user, group_name) = specification.split_once(':').unwrap_or((specification, ""));
    let user = if matches!(user, "" | "root") { "0" } else { user };
    let user_record = find_record(passwd, user).unwrap_or_default();
    let uid = user_record.get(2).unwrap_or(&user).parse().ok()?;
    let gid = match group_name {
        "" => user_record.get(3).unwrap_or(&"0").parse().ok()?,
        "root" => 0,
        name => name.parse().ok().or_else(|| find_record(group, name)?.get(2)?.parse().ok())?,
    };
    let default_home = if uid == 0 { "/root" } else { "/" };
    let home = user_record.get(5).filter(|home| home.starts_with('/')).unwrap_or(&default_home);
    Some(Account { uid, gid, home: (*home).into() })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn user_is_resolved_in_each_form_of_the_specification() {
        let resolve = |specification| {
            let account =
                resolve_account(specification, "app:x:7:8::/app:/bin/sh\n", "staff:x:50:\n")?;
            Some(format!("{} {} {}", account.uid, account.gid, account.home))
        };
        for (specification, expected) in [
            ("", Some("0 0 /root")),
            ("app", Some("7 8 /app")),
            ("7", Some("7 8 /app")),
            ("9", Some("9 0 /")),
            ("app:staff", Some("7 50 /app")),
            ("9:10", Some("9 10 /")),
            ("absent", None),
            ("app:absent", None),
        ] {
            assert_eq!(resolve(specification).as_deref(), expected, "{specification:?}");
        }
    }
}

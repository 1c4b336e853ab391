//! The account of a caller that only a directory service, such as sssd or LDAP, has records of.

use std::ffi::OsStr;
use std::fs;
use std::process::Command;
use std::sync::Mutex;

use ravelin_proto::request::AccountRecords;
use rustix::process::{getegid, geteuid, getgroups};

/// The caller's `PATH` is not searched, because a sandbox may have written to its directories.
const GETENT_PATHS: [&str; 3] =
    ["/usr/bin/getent", "/bin/getent", "/run/current-system/sw/bin/getent"];

/// Returns the records of this process's user and groups, unless `/etc/passwd` has the user. The
/// result is cached for the latest uid.
pub fn get_directory_account() -> Option<AccountRecords> {
    static CACHE: Mutex<Option<(u32, Option<AccountRecords>)>> = Mutex::new(None);
    let uid = geteuid().as_raw();
    // Waiting could deadlock in a process that was forked while another thread had the lock.
    let Ok(mut cache) = CACHE.try_lock() else { return look_up_account(uid) };
    cache.take_if(|(cached_uid, _)| *cached_uid != uid);
    cache.get_or_insert_with(|| (uid, look_up_account(uid))).1.clone()
}

fn look_up_account(uid: u32) -> Option<AccountRecords> {
    if super::read_own_home().is_some() || !has_directory_service() {
        return None;
    }
    let passwd = run_getent("passwd", [uid])?.lines().find_map(|line| {
        let (name, fields) = line.split_once(':')?;
        // NIS may have a password hash in the second field.
        Some(format!("{name}:x:{}\n", fields.split_once(':')?.1))
    })?;
    let gids = getgroups().unwrap_or_default().into_iter().chain([getegid()]);
    let groups = run_getent("group", gids.map(|gid| gid.as_raw())).unwrap_or_default();
    let local_groups = fs::read_to_string("/etc/group").unwrap_or_default();
    let mut names: Vec<_> =
        local_groups.lines().filter_map(|line| line.split(':').next()).collect();
    let mut group = String::new();
    for line in groups.lines() {
        // The list of members would disclose other users.
        if let [name, _, gid, ..] = Vec::from_iter(line.split(':'))[..]
            && !names.contains(&name)
        {
            names.push(name);
            group += &format!("{name}:x:{gid}:\n");
        }
    }
    Some(AccountRecords { passwd, group })
}

/// Whether `nsswitch.conf` has a source of users that could know more than `/etc/passwd`.
fn has_directory_service() -> bool {
    const USERDB_DIRECTORIES: [&str; 4] =
        ["/run/systemd/userdb", "/run/userdb", "/etc/userdb", "/usr/lib/userdb"];
    let Ok(config) = fs::read_to_string("/etc/nsswitch.conf")
        .or_else(|_| fs::read_to_string("/usr/etc/nsswitch.conf"))
    else {
        return false;
    };
    let lines = config.lines().filter_map(|line| line.trim_start().strip_prefix("passwd:"));
    lines.flat_map(str::split_whitespace).any(|source| match source {
        "files" => false,
        // Most distributions list it, even in containers that have no systemd.
        "systemd" => USERDB_DIRECTORIES.iter().any(|path| fs::metadata(path).is_ok()),
        _ => true,
    })
}

/// Returns the records for `ids` in `database`. A child process does the lookup, because a
/// statically linked program cannot load the host's NSS modules.
fn run_getent(database: &str, ids: impl IntoIterator<Item = u32>) -> Option<String> {
    let ids: Vec<_> = ids.into_iter().map(|id| id.to_string()).collect();
    let output = GETENT_PATHS.iter().map(OsStr::new).find_map(|program| {
        Command::new(program).arg(database).args(&ids).env_clear().current_dir("/").output().ok()
    })?;
    Some(String::from_utf8_lossy(&output.stdout).into_owned())
}

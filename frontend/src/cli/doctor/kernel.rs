//! Checks the kernel's features, and the restrictions on a user's access to them.

use std::fs;
use std::path::Path;

use ravelin::Host;

use super::{Finding, Level};

pub fn check(host: &Host, has_helper: bool) -> Vec<Finding> {
    let has_no_backend = !has_helper && host.landlock.is_none() && host.userns.is_err();
    let level = Level::fail_if(has_no_backend);
    let userns = match &host.userns {
        Ok(()) if has_helper => {
            let text = "open to this user, so it can run commands without the helper: the policy \
                        binds only what the helper grants";
            Finding::problem(Level::Warn, "User namespaces", text, super::CONFINEMENT_HINT)
        }
        Err(_) if has_helper => {
            Finding::ok("User namespaces", "closed to this user, and the helper needs none")
        }
        Ok(()) => Finding::ok("User namespaces", "open to this user"),
        Err(error) => {
            let text = format!("`--via userns` cannot run: {error}");
            Finding::problem(level, "User namespaces", text, get_userns_hint(Path::new("/")))
        }
    };
    vec![
        check_seccomp(has_helper),
        check_landlock(host.landlock, level),
        userns,
        check_cgroups(host, has_helper),
    ]
}

fn read_trimmed(path: impl AsRef<Path>) -> String {
    fs::read_to_string(path).unwrap_or_default().trim().to_owned()
}

#[cfg_attr(not(target_os = "linux"), expect(unused_variables))]
fn check_seccomp(has_helper: bool) -> Finding {
    #[cfg(target_os = "linux")]
    if ravelin_sys::seccomp::has_inherited_listener() {
        return Finding::problem(
            Level::fail_if(!has_helper),
            "Seccomp",
            "this process has inherited a seccomp listener, so a direct backend cannot run its broker",
            "on WSL2, set networkingMode=nat in .wslconfig. Otherwise run outside the other sandbox",
        );
    }
    if read_trimmed("/proc/sys/kernel/seccomp/actions_avail").contains("user_notif") {
        return Finding::ok("Seccomp", "filters and notifications are there");
    }
    let hint = "boot a kernel built with CONFIG_SECCOMP_FILTER, as every distribution's is";
    Finding::problem(Level::Fail, "Seccomp", "this kernel has no seccomp notifications", hint)
}

fn check_landlock(abi: Option<u8>, level: Level) -> Finding {
    match abi {
        Some(abi) => Finding::ok("Landlock", format!("ABI {abi}")),
        None => Finding::problem(
            level,
            "Landlock",
            "missing, so mounts alone enforce path rules and `--via landlock` cannot",
            "add landlock to lsm= on the kernel command line, or let the container make its calls",
        ),
    }
}

/// Returns the hint for the user namespace restriction of the machine whose file system is at
/// `root`.
fn get_userns_hint(root: &Path) -> &'static str {
    let is = |sysctl: &str, value: &str| read_trimmed(root.join("proc/sys").join(sysctl)) == value;
    let markers = [".dockerenv", "run/.containerenv", "run/systemd/container"];
    if is("user/max_user_namespaces", "0") {
        "use the helper, which needs none, or set the sysctl user.max_user_namespaces above 0"
    } else if is("kernel/unprivileged_userns_clone", "0") {
        "use the helper, which needs none, or set the sysctl kernel.unprivileged_userns_clone to 1"
    } else if markers.iter().any(|marker| root.join(marker).exists()) {
        "this container forbids them: use `--via landlock`, or relax its seccomp profile"
    } else if is("kernel/apparmor_restrict_unprivileged_userns", "1") {
        "AppArmor restricts them, as on Ubuntu: use the helper, which needs none, or give ravelin \
         an AppArmor profile with the rule `userns,`"
    } else {
        "use the helper or `--via landlock`, or look for RestrictNamespaces= in this service's unit"
    }
}

fn check_cgroups(host: &Host, has_helper: bool) -> Finding {
    let controllers = read_trimmed("/sys/fs/cgroup/cgroup.controllers");
    let missing: Vec<_> = ["memory", "pids", "cpu"]
        .into_iter()
        .filter(|name| !controllers.split(' ').any(|found| found == *name))
        .collect();
    if !missing.is_empty() {
        return Finding::problem(
            Level::Warn,
            "Cgroups",
            format!("limits are refused, because cgroup v2 lacks: {}", missing.join(", ")),
            "boot with systemd.unified_cgroup_hierarchy=1, or delegate them to this container",
        );
    }
    match &host.cgroup {
        Ok(path) => Finding::ok("Cgroups", format!("limits work, under {}", path.display())),
        Err(_) if has_helper => Finding::ok("Cgroups", "limits work through the helper"),
        Err(error) => Finding::problem(
            Level::Warn,
            "Cgroups",
            format!("limits are refused: {error}"),
            "run under `systemd-run --user --scope`, or in a unit with Delegate=yes",
        ),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_userns_restriction_has_its_own_hint() {
        for (file, content, token) in [
            ("proc/sys/user/max_user_namespaces", "0\n", "max_user_namespaces"),
            ("proc/sys/kernel/unprivileged_userns_clone", "0\n", "unprivileged_userns_clone"),
            ("proc/sys/kernel/apparmor_restrict_unprivileged_userns", "1\n", "AppArmor"),
            ("proc/sys/kernel/apparmor_restrict_unprivileged_userns", "0\n", "RestrictNamespaces"),
            (".dockerenv", "", "container"),
        ] {
            let root = tempfile::tempdir().unwrap();
            let file = root.path().join(file);
            fs::create_dir_all(file.parent().unwrap()).unwrap();
            fs::write(file, content).unwrap();
            assert!(get_userns_hint(root.path()).contains(token), "{token}");
        }
    }
}

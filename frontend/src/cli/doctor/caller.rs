//! Checks whether the calling user can become root outside a sandbox, and so bypass the helper.

use std::process::{Command, Stdio};

use super::{Finding, Level, sudo};

/// Groups whose members can become root, and how.
const PRIVILEGED_GROUPS: [(&str, &[&str]); 4] = [
    ("can become root with its password", &["sudo", "wheel", "admin"]),
    ("can start a privileged container", &["docker", "lxd", "incus-admin"]),
    ("can attach the host's disks to a VM", &["libvirt"]),
    ("can write the disks", &["disk"]),
];

const UNPRIVILEGED_USER_HINT: &str = "run the agent as a user of its own, without this right";

pub fn check() -> Vec<Finding> {
    if rustix::process::geteuid().is_root() {
        let text = "this is root, which can bypass the helper and may not spawn through it";
        let hint = "run the agent, and this check, as an unprivileged user";
        return vec![Finding::problem(Level::Warn, "User", text, hint)];
    }
    let mut findings = check_groups(&capture_stdout("id", &["-Gn"]));
    // sudo lists a user's rules without a password only if one of them needs none.
    let rules = sudo::list_escalations(&capture_stdout("sudo", &["-n", "-l"]));
    if rules.is_empty() {
        findings
            .push(Finding::ok("Sudo", "no rule that leads to root is listed without a password"));
    }
    findings.extend(rules.into_iter().map(|escalation| {
        let hint = format!(
            "{UNPRIVILEGED_USER_HINT}. The package's examples/sudoers is enough to ship policies"
        );
        Finding::problem(
            Level::Warn,
            "Sudo",
            format!("this user amounts to root: {escalation}"),
            hint,
        )
    }));
    findings
}

/// Returns the standard output of `program`, or an empty string if it cannot be run.
fn capture_stdout(program: &str, arguments: &[&str]) -> String {
    let output =
        Command::new(program).args(arguments).env("LC_ALL", "C").stdin(Stdio::null()).output();
    String::from_utf8_lossy(&output.map(|output| output.stdout).unwrap_or_default()).into_owned()
}

fn check_groups(names: &str) -> Vec<Finding> {
    let findings: Vec<_> = (names.split_whitespace())
        .filter_map(|name| {
            let (privilege, _) =
                PRIVILEGED_GROUPS.iter().find(|(_, names)| names.contains(&name))?;
            let text = format!("this user amounts to root: a member of {name} {privilege}");
            Some(Finding::problem(Level::Warn, "Groups", text, UNPRIVILEGED_USER_HINT))
        })
        .collect();
    if findings.is_empty() { vec![Finding::ok("Groups", "none leads to root")] } else { findings }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_privileged_groups_cause_warnings() {
        let levels =
            |names| check_groups(names).iter().map(|finding| finding.level).collect::<Vec<_>>();
        assert_eq!(levels("agent users dockers\n"), [Level::Ok]);
        assert_eq!(levels("agent docker disk\n"), [Level::Warn, Level::Warn]);
    }
}

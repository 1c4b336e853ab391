//! The format of the files in `scenarios/`.
//!
//! | Line | Meaning |
//! |---|---|
//! | `[NAME]` | Starts a scenario |
//! | `host: COMMAND` | Runs unsandboxed, before the script |
//! | `flags: FLAGS` | Flags for `ravelin run` |
//! | `denied: TEXT` | Ravelin denies a part of the script by design, in a note that contains `TEXT` |
//! | `mount points: NAMES` | The script removes these autorun directories. On `helper` and `userns` they stay until it ends, and git may warn. In an overlay they stay, with a note |
//! | `# ...` | A comment |
//! | Any other | A line of the script, which must succeed unsandboxed |

use ravelin_tests::workspace::Backend;

#[derive(Default)]
pub struct Scenario {
    pub name: &'static str,
    pub host_script: String,
    pub flags: &'static str,
    pub script: String,
    mount_points: &'static str,
    /// The text of the note that is expected instead of the host's result.
    pub denial: Option<&'static str>,
}

impl Scenario {
    /// Lists the directories that the script cannot remove on `backend`.
    pub fn list_mount_points(&self, backend: Backend) -> impl Iterator<Item = &'static str> {
        self.mount_points.split_whitespace().filter(move |_| backend != Backend::Landlock)
    }
}

pub fn parse_scenarios(contents: &'static str) -> Vec<Scenario> {
    let mut scenarios = Vec::new();
    for line in contents.lines().filter(|line| !line.is_empty() && !line.starts_with('#')) {
        if let Some(name) = line.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')) {
            scenarios.push(Scenario { name, ..Scenario::default() });
            continue;
        }
        let scenario = scenarios.last_mut().expect("a [NAME] line before the first command");
        match line.split_once(": ") {
            Some(("host", command)) => scenario.host_script += &format!("{command}\n"),
            Some(("flags", flags)) => scenario.flags = flags,
            Some(("mount points", names)) => scenario.mount_points = names,
            Some(("denied", note)) => scenario.denial = Some(note),
            _ => scenario.script += &format!("{line}\n"),
        }
    }
    scenarios
}

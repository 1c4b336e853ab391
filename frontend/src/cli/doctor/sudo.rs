//! Reads the rules that `sudo -l` lists.

/// Programs that offer a shell whatever their arguments are.
const SHELL_ESCAPE_PROGRAMS: [&str; 9] =
    ["ed", "emacs", "less", "man", "more", "nano", "nvim", "vi", "vim"];

/// Describes each rule in `listing` that allows more than one fixed command as root.
pub fn list_escalations(listing: &str) -> Vec<String> {
    let rules = listing.lines().filter_map(|line| line.trim().strip_prefix('(')?.split_once(") "));
    let as_root = |users: &str| {
        users.split([' ', ',', ':']).any(|user| ["ALL", "root", "#0"].contains(&user))
    };
    let commands = rules.filter(|(users, _)| as_root(users)).flat_map(|(_, list)| list.split(", "));
    commands.filter_map(describe_escalation).collect()
}

fn describe_escalation(command: &str) -> Option<String> {
    let is_tag =
        |token: &&str| !token.starts_with('/') && (token.ends_with(':') || token.contains('='));
    let tokens: Vec<_> = command.split_whitespace().skip_while(is_tag).collect();
    let (program, arguments) = tokens.split_first()?;
    let name = program.rsplit('/').next()?;
    let reason = match *program {
        "ALL" => return Some("sudo runs any command".into()),
        _ if program.starts_with('!') => return None,
        // Its wildcards match no slash, and its editor runs as the user.
        "sudoedit" if !arguments.is_empty() => return None,
        _ if arguments.is_empty() => "takes any arguments",
        _ if tokens.iter().any(|token| token.contains('*')) => {
            "has a *, which also matches \"..\" and further arguments"
        }
        _ if SHELL_ESCAPE_PROGRAMS.contains(&name) => "can start a shell",
        _ => return None,
    };
    Some(format!("the sudo rule `{}` {reason}", tokens.join(" ")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_unrestricted_rules_are_escalations() {
        for (rule, reason) in [
            ("(ALL : ALL) ALL", Some("any command")),
            ("(root) SETENV: NOPASSWD: /bin/true \"\", ALL", Some("any command")),
            ("(root) NOPASSWD: /usr/bin/tee", Some("any arguments")),
            ("(root) NOPASSWD: /usr/bin/tee /etc/ravelin/*", Some("has a *")),
            ("(root) NOPASSWD: /usr/bin/vim /etc/ravelin/policy", Some("shell")),
            ("(root) NOPASSWD: /usr/bin/tee /etc/ravelin/policy, !/bin/sh", None),
            ("(root) sudoedit /etc/ravelin/*", None),
            ("(postgres) NOPASSWD: ALL", None),
        ] {
            let found = list_escalations(&format!("User a may run these on b:\n    {rule}\n"));
            assert_eq!(found.len(), usize::from(reason.is_some()), "{rule}");
            assert!(
                found.iter().zip(reason).all(|(escalation, reason)| escalation.contains(reason)),
                "{found:?}"
            );
        }
    }
}

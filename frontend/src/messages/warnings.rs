//! The text of a warning.

use ravelin_proto::enforcement::Warning;

pub fn format_warning(warning: &Warning) -> String {
    match warning {
        Warning::Unenforced(rule) => rule.to_string(),
        Warning::MountsOnly => "this kernel has no usable Landlock, so mounts alone enforce the rules on paths".into(),
        Warning::NoCrossDirectoryMoves => "this kernel's Landlock lets no file move between directories".into(),
        Warning::StreamModesUnprotected => {
            "the broker cannot run here, so the command can change the mode of a file that is its stream".into()
        }
        Warning::AttributesUnprotected => "without a supervisor, the modes and times of all the user's files can be changed".into(),
        Warning::SignalsUnscoped => "this kernel's Landlock cannot keep signals inside".into(),
        Warning::SplitDirectory(path) => format!(
            "a path is denied by granting its siblings, so no file can be created directly in {path:?} or a directory above it"
        ),
        Warning::ResourceLimitClamped(name) => {
            format!("RLIMIT_{name} is lower than the caller's: raise Limit{name}= in ravelin.service")
        }
        Warning::NoGitFilter => {
            "the git filter cannot be mounted, so the broker checks every write, which is slower: give this user access to /dev/fuse".into()
        }
        Warning::EgressDown => "ravelin-egress is not running, so the sandbox has no network until it is started again".into(),
    }
}

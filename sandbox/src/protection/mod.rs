//! Applies the plan's protection rules to single operations, for the git filter and the broker.

mod events;
mod files;
mod guard;
mod index_view;
mod pending_script;

pub use self::events::{Event, EventLog};
pub use self::files::{
    BackingTree, DirectoryEntry, format_staged_name, is_temporary_path, list_directory,
    parse_staged_name, to_errno,
};
pub use self::guard::{Disposition, MAX_CHECKED_BYTES, NewFile, WriteGuard};
pub use self::index_view::{open_index_view, restore_index_flags};

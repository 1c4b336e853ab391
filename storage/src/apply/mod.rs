//! Writes an overlay's changes to the host's trees, and reverses that.
//!
//! Both are one kind of transaction. Each new entry is staged beside its destination under a
//! temporary name, and then swapped with the old entry. A journal lists the steps beforehand, and
//! its last write is the commit: [`recover`] rolls back a transaction that lacks it, and finishes
//! one that has it.

mod entry_writer;
mod forward;
mod journal;
mod overlay_state;
mod recovery;
mod remainder;
mod transaction;
mod undo;

pub use self::forward::apply_changes;
pub use self::recovery::recover;
pub use self::undo::undo_changes;

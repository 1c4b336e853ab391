//! Compares an overlay with the host's trees, and detects what the host has changed meanwhile.

pub(crate) mod baseline;
mod comparison;
mod error;
pub(crate) mod file_tree;
mod layer_cursor;
mod patch;
pub(crate) mod record_file;
mod renames;
pub(crate) mod restorations;
mod rules;
pub(crate) mod status;

pub use self::baseline::{record_baseline, record_mount};
pub use self::comparison::{Comparison, Difference};
pub(crate) use self::error::Context;
pub use self::error::{ChangeError, Result};
pub use self::patch::{PatchOptions, write_patch};
pub use self::record_file::copy_records;
pub use self::renames::find_renames;
pub use self::rules::{TreeRules, load_rules, save_rules};
pub use self::status::{EntryType, Status};

//! The caller's cache of container images.
//!
//! A sandbox's start needs only [`Source`] and [`Cache::find_record`]. [`install_image`] has the
//! HTTP client and the decompressors, and is linked only into `ravelin-image`.

mod account;
mod archive;
mod cache;
mod credentials;
mod digest;
mod error;
mod install;
mod manifest;
mod reference;
mod registry;
mod source;
mod tree;
mod unpack;

pub use self::account::Account;
pub use self::cache::{Cache, Record};
pub use self::error::{ImageError, Result};
pub use self::install::{InstallOptions, Progress, install_image};
pub use self::reference::Reference;
pub use self::source::Source;
pub use self::unpack::Limits;

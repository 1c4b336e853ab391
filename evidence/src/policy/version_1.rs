//! The layout of a policy in version 1 of the format. It must never change.
//!
//! A field that is added to the current types needs one line here: the value that it has in a
//! version 1 policy, which must allow nothing new.

use std::collections::BTreeMap;

use ravelin_proto::net::{self, NetRule};
use ravelin_proto::pattern::Pattern;
use ravelin_proto::policy::{self as current, Callers, Platform};
use ravelin_proto::request::Limits;
use serde::{Deserialize, Serialize};

/// Defines the version 1 form of the type `$current`, and the conversions between the two. The
/// fields after `later` are those that version 1 lacks.
macro_rules! define_version_1 {
    ($name:ident = $current:path { $($field:ident: $type:ty,)* } later { $($later:ident: $value:expr,)* }) => {
        #[derive(Clone, Deserialize, Serialize)]
        pub struct $name { $($field: $type,)* }

        impl Convert<$current> for $name {
            fn upgrade(self) -> $current {
                $current { $($field: self.$field.upgrade(),)* $($later: $value,)* }
            }

            fn downgrade(current: $current) -> Self {
                Self { $($field: Convert::downgrade(current.$field),)* }
            }
        }
    };
}

define_version_1!(Policy = current::Policy {
    name: String,
    serial: u64,
    kinds: BTreeMap<String, Kind>,
} later {});

define_version_1!(Kind = current::Kind {
    callers: Callers,
    requires: Requires,
    allows: Allows,
} later {});

define_version_1!(Requires = current::Requires {
    platform: Platform,
    project: Vec<String>,
    region: Vec<String>,
    zone: Vec<String>,
    instance: Vec<String>,
    cas: Vec<[u8; 32]>,
    secure_boot: bool,
    confidential: bool,
    pcrs: BTreeMap<u8, Vec<Vec<u8>>>,
    cmdline: Vec<String>,
    cmdline_has: Vec<String>,
} later {});

define_version_1!(Allows = current::Allows {
    read: Vec<String>,
    write: Vec<String>,
    deny: Vec<Pattern>,
    net: Vec<NetRule>,
    sockets: Vec<String>,
    publish: Vec<u16>,
    secrets: Vec<SecretRule>,
    limits: Limits,
} later {
    images: Vec::new(),
    root: false,
});

define_version_1!(SecretRule = net::SecretRule {
    name: String,
    host: NetRule,
    header: String,
    roots: Vec<Vec<u8>>,
} later {});

/// Converts between a version 1 type and the `Current` one.
pub trait Convert<Current> {
    fn upgrade(self) -> Current;
    /// Drops the fields that version 1 lacks.
    fn downgrade(current: Current) -> Self;
}

impl<T> Convert<T> for T {
    fn upgrade(self) -> T {
        self
    }

    fn downgrade(current: T) -> T {
        current
    }
}

impl Convert<Vec<net::SecretRule>> for Vec<SecretRule> {
    fn upgrade(self) -> Vec<net::SecretRule> {
        self.into_iter().map(Convert::upgrade).collect()
    }

    fn downgrade(current: Vec<net::SecretRule>) -> Self {
        current.into_iter().map(Convert::downgrade).collect()
    }
}

impl Convert<BTreeMap<String, current::Kind>> for BTreeMap<String, Kind> {
    fn upgrade(self) -> BTreeMap<String, current::Kind> {
        self.into_iter().map(|(name, kind)| (name, kind.upgrade())).collect()
    }

    fn downgrade(current: BTreeMap<String, current::Kind>) -> Self {
        current.into_iter().map(|(name, kind)| (name, Kind::downgrade(kind))).collect()
    }
}

/// Returns `policy` in version 1, if that loses nothing.
pub fn try_downgrade(policy: &current::Policy) -> Option<Policy> {
    let downgraded = Policy::downgrade(policy.clone());
    let upgraded: current::Policy = downgraded.clone().upgrade();
    (upgraded == *policy).then_some(downgraded)
}

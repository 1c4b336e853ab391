//! What a request's grants and denies say of any one path.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use ravelin_proto::error::RequestError;
use ravelin_proto::pattern::Pattern;
use ravelin_proto::request::{Access, PathRule};

use crate::authorize::AuthorizedRequest;
use crate::deny::{ResolvedDeny, list_sidecar_suffixes};
use crate::exceptions::DenyExceptions;
use crate::host::HostFilesystem;
use crate::matcher::{Component, MatchState, PathMatcher, split_literal_path};
use crate::mounts::MountTable;
use crate::plan::ProtectionPlan;

/// A rule that removes access inside a grant.
#[derive(Clone, Debug, PartialEq)]
pub enum Restriction {
    Deny(Pattern),
    /// A deny under which an existing file reads as empty.
    Mask(Pattern),
    PolicyDeny(Pattern),
    /// Git's hooks and configuration are read-only.
    Git,
    /// A read grant of this path, inside a write grant.
    ReadOnlyGrant(PathBuf),
    /// Another restriction's path goes through this one, which therefore must not be redirected.
    ProtectedAncestor,
}

impl Restriction {
    pub fn denies_read(&self) -> bool {
        matches!(self, Self::Deny(_) | Self::Mask(_) | Self::PolicyDeny(_))
    }

    pub fn denies(&self, access: Access) -> bool {
        access == Access::Write || self.denies_read()
    }
}

enum RuleEntry {
    Restriction(Restriction),
    /// A write grant inside another write grant, which lifts the read-only restrictions above it.
    NestedWriteGrant,
}

/// The rules that apply to one path.
pub struct PathDecision<'a> {
    /// The innermost read or write grant that contains it.
    pub grant: Option<(&'a Path, Access)>,
    pub restriction: Option<&'a Restriction>,
    pub match_state: MatchState,
}

#[derive(Default)]
pub struct PathRules {
    /// The read and write grants. The keys are bytes, which compare much faster than paths.
    grants: BTreeMap<Vec<u8>, Access>,
    /// The lengths of those keys.
    grant_lengths: BTreeSet<usize>,
    sockets: Vec<PathBuf>,
    mounts: MountTable,
    matcher: PathMatcher<RuleEntry>,
    exceptions: Option<DenyExceptions>,
    has_visible_deny: bool,
    visible_policy_deny: Option<Pattern>,
    has_read_only_path: bool,
}

impl PathRules {
    pub(crate) fn new(
        authorized: &AuthorizedRequest,
        protection: &ProtectionPlan,
        host: &dyn HostFilesystem,
    ) -> Result<Self, RequestError> {
        let request = authorized.request();
        let mut rules = Self { mounts: MountTable::new(authorized)?, ..Self::default() };
        request.paths.iter().for_each(|rule| rules.add_grant(rule));
        for path in &protection.brokered_read_only_paths {
            rules.matcher.insert(
                true,
                split_literal_path(path),
                RuleEntry::Restriction(Restriction::Git),
            );
            rules.has_read_only_path = true;
        }
        for path in &protection.guarded_paths {
            rules.add_protected_ancestor(path);
            rules.has_read_only_path = true;
        }
        for pattern in authorized.trust().iter().flat_map(|trust| &trust.allows.deny) {
            rules.add_deny(pattern, &Restriction::PolicyDeny(pattern.clone()), host)?;
            if rules.has_visible_deny {
                rules.visible_policy_deny.get_or_insert_with(|| pattern.clone());
            }
        }
        for pattern in &request.deny {
            let restriction = match request.masks.contains(pattern) {
                true => Restriction::Mask(pattern.clone()),
                false => Restriction::Deny(pattern.clone()),
            };
            rules.add_deny(pattern, &restriction, host)?;
        }
        // An image may have a file at any path.
        rules.has_visible_deny |=
            request.image.is_some() && request.deny.iter().any(Pattern::is_absolute);
        let mut exceptions = None::<DenyExceptions>;
        for pattern in &request.deny_exceptions {
            let is_writable = |path: &Path| rules.is_granted(path, Access::Write);
            exceptions.get_or_insert_default().insert(pattern, host, is_writable)?;
        }
        rules.exceptions = exceptions;
        Ok(rules)
    }

    /// Adds a grant. Those of its ancestors must have been added before.
    fn add_grant(&mut self, PathRule { path, access }: &PathRule) {
        if *access == Access::Socket {
            return self.sockets.push(path.clone());
        }
        if self.list_enclosing_grants(path).any(|(_, access)| access == Access::Write) {
            let entry = match access {
                Access::Write => RuleEntry::NestedWriteGrant,
                _ => RuleEntry::Restriction(Restriction::ReadOnlyGrant(path.clone())),
            };
            self.matcher.insert(true, split_literal_path(path), entry);
            self.has_read_only_path |= *access == Access::Read;
        }
        self.grant_lengths.insert(path.as_os_str().len());
        self.grants.insert(path.as_os_str().as_bytes().to_vec(), *access);
    }

    /// Keeps `path` and its ancestors from being renamed or replaced with symlinks.
    fn add_protected_ancestor(&mut self, path: &Path) {
        // No path has a `.` component, so this only makes `path` a pattern prefix.
        let components = split_literal_path(path).chain([Component::Literal(b".")]);
        self.matcher.insert(
            true,
            components,
            RuleEntry::Restriction(Restriction::ProtectedAncestor),
        );
    }

    fn add_deny(
        &mut self,
        pattern: &Pattern,
        restriction: &Restriction,
        host: &dyn HostFilesystem,
    ) -> Result<(), RequestError> {
        let deny = ResolvedDeny::resolve(pattern, host)?;
        let grants = self.grants.keys().map(|path| Path::new(OsStr::from_bytes(path)));
        let sockets = self.sockets.iter().filter(|_| deny.is_absolute).map(PathBuf::as_path);
        self.has_visible_deny = self.has_visible_deny || deny.could_match(grants.chain(sockets));
        deny.symlinks.iter().for_each(|symlink| self.add_protected_ancestor(symlink));
        let suffixes = list_sidecar_suffixes(Path::new(pattern.as_str()), host);
        deny.insert_into(&mut self.matcher, suffixes, || {
            RuleEntry::Restriction(restriction.clone())
        });
        Ok(())
    }

    pub fn mounts(&self) -> &MountTable {
        &self.mounts
    }

    /// Whether a deny could match a path that a command can see.
    pub fn has_visible_deny(&self) -> bool {
        self.has_visible_deny
    }

    /// Returns a deny of the policy that could match a path that a command can see.
    pub fn find_visible_policy_deny(&self) -> Option<&Pattern> {
        self.visible_policy_deny.as_ref()
    }

    /// Whether any restriction could apply.
    pub fn has_restriction(&self) -> bool {
        self.has_visible_deny || self.has_read_only_path
    }

    /// Lists the read and write grants that contain `path`, innermost first.
    fn list_enclosing_grants<'a>(
        &'a self,
        path: &Path,
    ) -> impl Iterator<Item = (&'a Path, Access)> {
        let bytes = path.as_os_str().as_bytes();
        let ends_component =
            |length: &usize| *length == 1 || bytes.get(*length).is_none_or(|next| *next == b'/');
        let lengths = self.grant_lengths.iter().copied().rev().filter(ends_component);
        let grants = lengths.filter_map(|length| self.grants.get_key_value(bytes.get(..length)?));
        grants.map(|(path, access)| (Path::new(OsStr::from_bytes(path)), *access))
    }

    /// Evaluates `path`, which is absolute and has no symlink, `..` or repeated slash.
    pub fn evaluate_path(&self, path: &Path) -> PathDecision<'_> {
        let path = &*self.mounts.to_source_path(path);
        let grant = self.list_enclosing_grants(path).next();
        let exception_states = self.exceptions.as_ref().map_or_else(Vec::new, |exceptions| {
            exceptions
                .match_path(path, self.list_enclosing_grants(path).last().map(|(path, _)| path))
        });
        let is_excepted = exception_states.iter().any(Option::is_none);
        let mut deny = None;
        let mut mask = None;
        let mut git = None;
        let mut read_only = None;
        let mut match_state = self.matcher.match_path(path, grant.is_some(), |entry| match entry {
            RuleEntry::Restriction(restriction) => match restriction {
                Restriction::PolicyDeny(_) => deny = Some(restriction),
                Restriction::Deny(_) | Restriction::Mask(_) if is_excepted => {}
                Restriction::Mask(_) => mask = mask.or(Some(restriction)),
                Restriction::Deny(_) => deny = deny.or(Some(restriction)),
                Restriction::Git => git = Some(restriction),
                Restriction::ReadOnlyGrant(_) => read_only = Some(restriction),
                Restriction::ProtectedAncestor => {}
            },
            RuleEntry::NestedWriteGrant
                if grant.is_some_and(|(_, access)| access == Access::Write) =>
            {
                git = None;
                read_only = None;
            }
            RuleEntry::NestedWriteGrant => {}
        });
        match_state.exception_states = exception_states;
        PathDecision { grant, restriction: deny.or(mask).or(git).or(read_only), match_state }
    }

    /// Whether a granted path, or the target of a mount, is a descendant of `path`.
    pub fn is_ancestor_of_grant(&self, path: &Path) -> bool {
        if self.mounts.contains_target(path) {
            return true;
        }
        let prefix = [self.mounts.to_source_path(path).as_os_str().as_bytes(), b"/"].concat();
        self.grants
            .range(prefix.clone()..)
            .next()
            .is_some_and(|(granted, _)| granted.starts_with(&prefix))
    }

    /// Whether a grant gives `access` to `path`, whatever the restrictions.
    pub fn is_granted(&self, path: &Path, access: Access) -> bool {
        let path = &*self.mounts.to_source_path(path);
        match access {
            Access::Socket => self.sockets.iter().any(|socket| socket == path),
            _ => self
                .list_enclosing_grants(path)
                .next()
                .is_some_and(|(_, granted)| granted >= access),
        }
    }
}

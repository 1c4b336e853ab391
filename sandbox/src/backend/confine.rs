//! Confines another program's own child process, with no supervisor and so no broker.
//!
//! Landlock and mounts can only grant access. So a path is denied by granting each of its siblings.

use std::os::fd::{AsFd, OwnedFd};
use std::path::PathBuf;

use ravelin_policy::authorize::AuthorizedRequest;
use ravelin_policy::host::HostFilesystem;
use ravelin_policy::plan::{
    Backend, EnforcementPlan, Permission, PlanContext, StreamExposure, remove_supervised_rules,
};
use ravelin_proto::enforcement::{EnforcementReport, Warning};
use ravelin_proto::error::{ErrorPath, RequestError, SetupError};
use ravelin_proto::request::Request;
use ravelin_sys::file::{get_working_directory, open_path_no_symlinks, to_c_path};
use ravelin_sys::namespace::{CloneFlags, unshare};
use ravelin_sys::{process, seccomp};
use rustix::fs::CWD;

use crate::capabilities::{self, IdMaps};
use crate::host::{LocalFilesystem, create_plan_context, detect_kernel_features};
use crate::landlock::Ruleset;
use crate::marker::set_marker;
use crate::opened_request::open_request;
use crate::process_attributes::AttributeChanges;
use crate::rootfs::layout::{Layout, MountSource};
use crate::rootfs::mounts;
use crate::seccomp::Filter;

/// Makes `command` confine itself between `fork` and `execve`. `has_user_namespaces` is called only
/// if the kernel has no Landlock.
pub fn confine_command(
    command: &mut std::process::Command,
    mut request: Request,
    has_user_namespaces: impl FnOnce() -> bool,
) -> Result<EnforcementReport, RequestError> {
    let features = detect_kernel_features();
    let context = PlanContext {
        unsupervised_rules: remove_supervised_rules(
            &mut request,
            features.landlock_abi,
            &LocalFilesystem,
        ),
        has_mount_fallback: features.landlock_abi.is_none() && has_user_namespaces(),
        ..create_plan_context(Backend::Confine, features)
    };
    let (resolved, _) = open_request(request)?;
    let plan = EnforcementPlan::new(AuthorizedRequest::without_policy(resolved)?, context)?;
    let mut report = plan.build_report(StreamExposure::default());
    let enforcement = if plan.landlock_abi().is_some() || plan.uses_mount_fallback() {
        let allow_list = AllowList::new(&plan)?;
        report.warnings.extend(
            allow_list
                .first_split_directory
                .as_ref()
                .map(|path| Warning::SplitDirectory(ErrorPath::new(path))),
        );
        match plan.landlock_abi() {
            Some(abi) => Enforcement::Landlock(allow_list.build_ruleset(abi)?),
            None => Enforcement::Mounts(IdMaps::new(), allow_list.build_layout()),
        }
    } else {
        Enforcement::None
    };
    let filter = Filter::new_allow_list()
        .add_rules(plan.get_syscall_rules(StreamExposure::default()), 0)
        .compile();
    let attribute_changes = AttributeChanges::new(None, &plan.request().ulimits);
    let hook = move || {
        set_marker()?;
        enforcement.apply()?;
        attribute_changes.apply_limits()?;
        seccomp::install_filter(&filter, false).map(drop)
    };
    #[allow(unsafe_code)]
    // SAFETY: each step of the hook only makes system calls, on values that were built above.
    unsafe {
        process::add_pre_exec_hook(command, hook)
    };
    Ok(report)
}

/// The largest trees that contain no restricted path.
#[derive(Default)]
struct AllowList {
    allowed: Vec<(PathBuf, Permission)>,
    /// Symlinks and denied files, which a root made of mounts must still have.
    placeholders: Vec<PathBuf>,
    /// A directory that is granted only through the entries that it has now.
    first_split_directory: Option<PathBuf>,
}

impl AllowList {
    fn new(plan: &EnforcementPlan) -> Result<Self, RequestError> {
        let mut list = Self::default();
        let entry_paths = plan.filesystem().entries().iter().map(|entry| &entry.path);
        let alias_paths = plan.authorized().aliases().iter().map(|alias| &alias.path);
        list.placeholders
            .extend(entry_paths.chain(alias_paths).filter(|path| path.is_symlink()).cloned());
        for entry in plan.filesystem().entries() {
            if let Ok(path) = entry.path.canonicalize() {
                list.add_tree(plan, path, entry.permission)?;
            }
        }
        Ok(list)
    }

    fn add_tree(
        &mut self,
        plan: &EnforcementPlan,
        path: PathBuf,
        permission: Permission,
    ) -> Result<(), RequestError> {
        let decision = plan.path_rules().evaluate_path(&path);
        let permission = decision.restriction.map_or(permission, |_| Permission::Read);
        if decision.restriction.is_some_and(|restriction| restriction.denies_read())
            || path.is_symlink()
        {
            self.placeholders.push(path);
        } else if decision.match_state.is_pattern_prefix && path.is_dir() {
            for child in LocalFilesystem.list_directory(&path)? {
                self.add_tree(plan, child, permission)?;
            }
            self.first_split_directory.get_or_insert(path);
        } else {
            self.allowed.push((path, permission));
        }
        Ok(())
    }

    fn build_ruleset(&self, abi: u8) -> Result<OwnedFd, SetupError> {
        let mut ruleset = Ruleset::new(abi)?;
        for (path, permission) in &self.allowed {
            // A path that has been removed or replaced by a symlink meanwhile is left out.
            if let Ok(fd) = open_path_no_symlinks(CWD, path) {
                ruleset.allow_path(fd.as_fd(), *permission)?;
            }
        }
        ruleset.into_fd()
    }

    fn build_layout(mut self) -> Layout {
        let mut layout = Layout::default();
        self.allowed.sort_by(|(first, _), (second, _)| first.cmp(second));
        for (path, permission) in
            self.allowed.iter().filter(|(path, _)| open_path_no_symlinks(CWD, path).is_ok())
        {
            let source =
                MountSource::Host(to_c_path(path), mounts::get_attributes(path, *permission));
            layout.add_mount(path, source, path.is_dir());
        }
        for path in self.placeholders {
            match path.read_link() {
                Ok(target) => layout.add_symlink(&path, &target),
                Err(_) if path.is_dir() => layout.add_directory(&path, 0),
                Err(_) => layout.add_file(&path, Vec::new(), 0),
            }
        }
        layout
    }
}

/// What enforces the rules on paths.
enum Enforcement {
    None,
    Landlock(OwnedFd),
    Mounts(IdMaps, Layout),
}

impl Enforcement {
    /// Applies it to this process and drops every privilege. Does not allocate.
    fn apply(&self) -> rustix::io::Result<()> {
        if let Self::Mounts(id_maps, layout) = self {
            enter_mounts(id_maps, layout)?;
        }
        capabilities::set_no_new_privs()?;
        if let Self::Landlock(ruleset) = self {
            ravelin_sys::landlock::restrict_self(ruleset.as_fd())?;
        }
        capabilities::drop_capabilities()
    }
}

/// Moves this process into new user and mount namespaces, with `layout` as the root.
fn enter_mounts(id_maps: &IdMaps, layout: &Layout) -> rustix::io::Result<()> {
    let mut buffer = [0; libc::PATH_MAX as usize];
    let working_directory = get_working_directory(&mut buffer)?;
    unshare(CloneFlags::CLONE_NEWUSER | CloneFlags::CLONE_NEWNS)?;
    id_maps.write_maps()?;
    let root = mounts::create_tmpfs(&[])?;
    mounts::attach_over_root(root.as_fd())?;
    layout.apply(root.as_fd()).map_err(|(_, errno)| errno)?;
    ravelin_sys::mount::remount_read_only(root.as_fd())?;
    mounts::pivot_root(root.as_fd())?;
    rustix::process::chdir(working_directory).or_else(|_| rustix::process::chdir(c"/"))
}

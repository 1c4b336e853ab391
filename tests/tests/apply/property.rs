//! Random operations give the same tree through an overlay as on a plain copy.

use std::ffi::OsStr;
use std::path::Path;

use ravelin_tests::process::CommandOutput;
use ravelin_tests::workspace::{Backend, Workspace};
use ravelin_tests::{get_iteration_count, get_program_path};

use crate::fixture::*;

/// Returns what git can represent: files with their executable bits, and symlinks.
fn select_git_files(listing: &Listing) -> Listing {
    let files = listing.iter().filter(|(_, (mode, _))| mode & libc::S_IFMT != libc::S_IFDIR);
    let mask = libc::S_IFMT | 0o100;
    files.map(|(path, (mode, contents))| (path.clone(), (mode & mask, contents.clone()))).collect()
}

fn check_patch(workspace: &Workspace, expected: &Listing, description: &str) {
    let ravelin = get_program_path("ravelin");
    let script = format!(
        "cp -a . $TOP/patched; chmod -R u+w $TOP/patched
        {} overlay diff task --patch >$TOP/patch
        cd $TOP/patched; find . -type d -empty -not -name . -delete
        git apply --allow-empty --whitespace=nowarn $TOP/patch",
        ravelin.display()
    );
    workspace.run_unsandboxed(&script).assert_success();
    let patched = select_git_files(&list_tree(workspace, "$TOP/patched"));
    assert_trees_eq(&patched, &select_git_files(expected), &format!("{description}, patch"));
}

/// Applies what the overlay has below one random path, and checks that an undo reverses that.
fn check_partial_apply(workspace: &Workspace, seed: u64, expected: &Listing) {
    let original = list_tree(workspace, ".");
    let paths = expected.keys().chain(original.keys());
    let changed: Vec<_> = paths.filter(|path| original.get(*path) != expected.get(*path)).collect();
    let Some(path) = fastrand::Rng::with_seed(seed).choice(changed) else { return };
    let apply_path = |flag: &[&OsStr]| {
        let mut command = workspace.ravelin_command("overlay apply task");
        CommandOutput::capture(command.args(flag).arg(Path::new(".").join(path))).assert_success();
    };
    let select = |listing: &Listing| {
        let mut subtree = listing.clone();
        subtree.retain(|other, _| other.starts_with(path));
        subtree
    };
    apply_path(&["--exclude".as_ref()]);
    if list_tree(workspace, ".") != original {
        run_overlay_command(workspace, "undo task").assert_success();
    }
    assert_trees_eq(&list_tree(workspace, "."), &original, &format!("seed {seed}, partial undo"));
    apply_path(&[]);
    let description = format!("seed {seed}, apply of {path:?}");
    assert_trees_eq(&select(&list_tree(workspace, ".")), &select(expected), &description);
}

fn check_seed(seed: u64) {
    let description = format!("seed {seed}");
    let workspace = Workspace::new(if seed % 5 == 4 { Backend::Helper } else { Backend::Userns });
    let has_inaccessible_entries = seed.is_multiple_of(4);
    let _mount = (seed % 2 == 1).then(|| separate_store(&workspace));
    change_unsandboxed(&workspace, ".", &format!("{seed} 80"));
    workspace.run_unsandboxed("cp -a . $TOP/plain").assert_success();
    let original = list_tree(&workspace, ".");
    for round in 1..=3 {
        let suffix = if has_inaccessible_entries && round == 3 { " inaccessible" } else { "" };
        let arguments = format!("{} 25{suffix}", seed * 1000 + round);
        change_unsandboxed(&workspace, "$TOP/plain", &arguments);
        change_in_overlay(&workspace, &arguments);
        if round <= seed % 3 {
            run_overlay_command(&workspace, &format!("snapshot task {round}")).assert_success();
        }
    }
    let expected = list_tree(&workspace, "$TOP/plain");
    assert_ne!(expected, original);
    assert_trees_eq(&list_tree(&workspace, "."), &original, &format!("{description}, runs"));
    check_patch(&workspace, &expected, &description);

    run_overlay_command(&workspace, "apply task").assert_success();
    assert_trees_eq(&list_tree(&workspace, "."), &expected, &format!("{description}, apply"));
    run_overlay_command(&workspace, "diff task").assert_stdout_eq("");
    run_overlay_command(&workspace, "undo task").assert_success();
    assert_trees_eq(&list_tree(&workspace, "."), &original, &format!("{description}, undo"));

    if !has_inaccessible_entries {
        check_partial_apply(&workspace, seed, &expected);
    }
    run_overlay_command(&workspace, "apply task").assert_success();
    assert_trees_eq(&list_tree(&workspace, "."), &expected, &format!("{description}, last apply"));
}

/// `RAVELIN_SEED` selects the first seed.
#[test]
fn apply_gives_the_plain_copy_and_undo_the_original() {
    let first_seed = std::env::var("RAVELIN_SEED").map_or(0, |seed| seed.parse().unwrap());
    for seed in first_seed..first_seed + get_iteration_count(12, 200) as u64 {
        println!("seed {seed}");
        check_seed(seed);
    }
}

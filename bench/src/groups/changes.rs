//! The diff, apply and undo of an overlay, in a small tree and in a large one.

use std::fs::File;
use std::path::Path;

use super::files::create_file_tree;
use crate::fixture::{Fixture, run_as_caller};
use crate::measure::measure_medians;
use crate::table::{Goal, Table};

const CHANGE_SCRIPT: &str = "for number in 0 1 2 3 4 5 6 7 8 9; do
    echo changed >src/part0/module$number/file0.c
done";
const COMMIT_SCRIPT: &str = "git init -q && git add . && git -c user.name=bench -c user.email=bench@localhost -c gc.auto=0 commit -qm first";

/// Commits `file_count` files in `directory`, and changes ten of them in the overlay `name`.
fn create_overlay(fixture: &Fixture, directory: &Path, file_count: usize, name: &str) {
    create_file_tree(directory, file_count, |path, _| drop(File::create(path).unwrap()));
    fixture.unsandboxed("sh -c").args([COMMIT_SCRIPT]).in_directory(directory).run();
    let run = fixture.ravelin(&format!("run --overlay {name} -- sh -c"));
    run.args([CHANGE_SCRIPT]).in_directory(directory).run();
}

pub fn measure_changes(table: &mut Table) {
    let fixture = Fixture::new();
    let [small, large] = ["small", "large"].map(|name| fixture.workspace.path(name));
    let command =
        |arguments: &str| fixture.ravelin(&format!("overlay {arguments}")).into_workload();
    let apply_and_undo = |name: &str| {
        let [apply, undo] = ["apply", "undo"].map(|verb| command(&format!("{verb} {name}")));
        move || {
            apply();
            undo();
        }
    };
    let ([small_diff, diff, patch, status], [small_apply, apply]) = run_as_caller(|| {
        create_overlay(&fixture, &small, 1000, "small");
        create_overlay(&fixture, &large, 250_000, "large");
        rustix::fs::syncfs(File::open(&large).unwrap()).unwrap();
        let status = fixture.unsandboxed("git status").in_directory(&large).into_workload();
        let patch = command("diff large --patch");
        (
            measure_medians(15, [&command("diff small"), &command("diff large"), &patch, &status]),
            measure_medians(15, [&apply_and_undo("small"), &apply_and_undo("large")]),
        )
    });
    table.compare("`overlay diff`", diff, ("`git status`", status), Goal::Faster(10.0));
    table.compare("The same", diff, ("1,000 files", small_diff), Goal::AtMost(1.5));
    table.compare("`overlay diff --patch`", patch, ("`git status`", status), Goal::Faster(10.0));
    table.compare(
        "`overlay apply` and `undo`",
        apply,
        ("1,000 files", small_apply),
        Goal::AtMost(1.5),
    );
}

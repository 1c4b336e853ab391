//! Runs the same work unsandboxed and sandboxed, and compares the results.
//!
//! `RAVELIN_SOAK` selects the whole suite instead of its quick part.

mod configuration;
mod cpython;
mod git;
mod scenario;
mod snapshot;

use ravelin_tests::get_iteration_count;

fn is_full_run() -> bool {
    get_iteration_count(0, 1) == 1
}

/// Panics with all of `differences`, if there are any.
#[track_caller]
fn assert_no_differences(differences: &[String]) {
    assert!(
        differences.is_empty(),
        "{} differences\n\n{}",
        differences.len(),
        differences.join("\n")
    );
}

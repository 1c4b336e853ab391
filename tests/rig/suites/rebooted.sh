# shellcheck shell=bash
# An ordinary boot of a machine that was enrolled in an earlier one.

test_machine_is_still_enrolled() {
    assert_trusted
}

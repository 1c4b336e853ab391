# shellcheck shell=bash disable=SC2154
# A boot that differs from the ordinary one, in the way that $difference names.

test_boot_is_rejected_and_the_difference_named() {
    assert_rejected "$difference"
}

test_owner_can_allow_it_with_a_newer_policy() {
    update_policy
    assert_trusted
}

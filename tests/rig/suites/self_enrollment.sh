# shellcheck shell=bash disable=SC2154
# A new TPM, and ravelin.enroll=OWNER,rigs,rig,2 on the kernel command line.

test_policy_below_the_lowest_serial_enrolls_nothing() {
    install_package
    update_policy
    assert_rejected serial
}

test_policy_of_another_owner_enrolls_nothing() {
    ravelin policy keygen other.key
    key=other.key update_policy
    assert_rejected 'owner|sign'
}

test_helper_enrolls_by_itself() {
    update_policy 'secure_boot = true'
    assert_trusted
}

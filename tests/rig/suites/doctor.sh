# shellcheck shell=bash disable=SC2154
# `ravelin doctor` on an enrolled machine that lacks nothing.

test_healthy_machine_has_no_finding() {
    forbid_user_namespaces
    assert_exit_code 0 run_as agent ravelin doctor
    assert_output_lacks '->'
    for topic in Seccomp Landlock 'User namespaces' Cgroups TPM Enrollment Policy Groups Sudo; do
        assert_output_matches "ok +$topic "
    done
}

test_user_that_the_policy_does_not_list_fails() {
    assert_exit_code 1 run_as operator ravelin doctor
    assert_output_matches 'fail +Policy.*1001.*-> .*callers'
}

test_user_that_can_open_the_tpm_or_a_disk_is_warned() {
    assert_exit_code 0 setpriv --reuid agent --regid agent --groups tss,disk ravelin doctor
    assert_output_matches 'warn +TPM +this user can open'
    assert_output_matches 'warn +Groups.*amounts to root.*disk'
}

test_user_that_can_create_user_namespaces_is_warned() {
    assert_exit_code 0 run_as agent ravelin doctor
    assert_output_matches 'warn +User namespaces.*-> .*example-agent.service'
}

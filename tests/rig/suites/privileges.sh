# shellcheck shell=bash disable=SC2016,SC2154
# A caller who may become root with sudo, outside.

echo 'agent ALL = (ALL) NOPASSWD: ALL' >/etc/sudoers.d/agent
add_cleanup 'rm /etc/sudoers.d/agent'

test_nopasswd_sudo_fails_inside_a_sandbox() {
    assert_exit_code 0 run_as agent sudo -n id -u
    assert_output_matches '^0$'
    for backend in helper userns landlock; do
        via=$backend assert_denied --read / --write . -- sudo -n touch made-by-root
        assert_output_matches sudo:
    done
    [[ ! -e made-by-root ]]
}

test_command_inherits_no_capability_or_raised_limit_from_the_unit() {
    assert_exit_code 0 run_sandbox -- sh -c 'grep -E "^Cap(Prm|Eff|Amb).*[1-9a-f].{0,15}$" /proc/self/status; ulimit -n'
    assert_output_matches '^1024$'
}

test_doctor_warns_that_the_caller_is_equivalent_to_root() {
    assert_exit_code 0 run_as agent ravelin doctor
    assert_output_matches 'warn +Sudo.*any command'
}

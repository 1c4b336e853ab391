# shellcheck shell=bash disable=SC2016,SC2154
# The policy's resource limits, and their interaction with the helper's unit.

set_policy_limit() {
    add_cleanup 'update_policy "$(print_boot_requirements)"'
    update_policy "$(print_boot_requirements)" "$1"
}

# Allocates 60 MB, creates the file $1, and keeps the memory until the file `release` exists.
allocate_memory() {
    run_sandbox --report "$1.json" -- bash -o pipefail -c 'dd if=/dev/zero bs=60M count=1 |
        { head -c 1; touch "$0"; until [ -e release ]; do sleep 0.2; done; cat; } >/dev/null' "$1"
}

test_limit_applies_to_each_sandbox_and_to_the_callers_total() {
    set_policy_limit 'memory = "100M"'
    assert_exit_code 125 run_sandbox --memory 200M -- true
    assert_output_matches memory
    allocate_memory first &
    wait_until test -e first
    allocate_memory second &
    wait_until test -e second -o -s second.json
    touch release
    wait
    jq --slurp 'map(.outcome) | sort' first.json second.json >report.json
    assert_report '. == ["exited", "out-of-memory"]'
}

test_limit_without_a_delegated_cgroup_is_rejected() {
    assert_exit_code 125 run_as agent ravelin run --via userns --memory 64M -- touch ran
    assert_output_matches 'cgroup.*systemd-run'
    [[ ! -e ran ]]
}

test_killed_helper_terminates_its_sandboxes_and_restarts() {
    assert_exit_code 125 run_sandbox --memory 64M -- sh -c 'touch started; exec sleep 602' &
    wait_until test -e started
    kill -KILL "$(systemctl show --value --property MainPID ravelin)"
    wait $!
    assert_exit_code 0 run_sandbox --memory 64M -- true
    assert_exit_code 1 pgrep --full '^sleep 602$'
}

test_session_shares_its_limit_and_survives_a_command_that_exceeds_it() {
    assert_exit_code 0 run_as agent ravelin start limited --memory 64M
    add_cleanup 'run_as agent ravelin stop limited'
    local take=(run_as agent ravelin exec limited -- dd if=/dev/zero count=1)
    assert_exit_code 0 "${take[@]}" of=/dev/null bs=40M
    assert_exit_code 0 run_as agent ravelin exec limited -- sh -c 'head -c 30M /dev/zero >/tmp/kept'
    assert_exit_code 137 "${take[@]}" of=/dev/null bs=40M
    assert_output_matches memory
    assert_exit_code 0 run_as agent ravelin exec limited -- test -s /tmp/kept
}

# This does not use the agent's user manager.
test_service_with_a_delegated_cgroup_has_limits_with_no_helper() {
    local service=(systemd-run --quiet --wait --pipe --collect --same-dir --uid agent --property Delegate=yes)
    assert_exit_code 137 "${service[@]}" sh -c 'take="ravelin run --via userns --memory 32M -- dd if=/dev/zero of=/dev/null count=1"
        $take bs=8M && $take bs=64M'
    assert_output_matches 'records out.*memory'
}

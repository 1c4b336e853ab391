# shellcheck shell=bash disable=SC2016,SC2154
# The shipped units, in a container with no TPM.

get_unit_property() {
    systemctl show --value --property "$1" ravelin
}

test_package_installs_and_its_units_are_valid() {
    install_package
    assert_exit_code 0 systemd-analyze verify --man=no /lib/systemd/system/ravelin* /rig/systemd/ravelin.service
    [[ -z $output ]]
    id ravelin-egress
}

test_first_connection_starts_the_helper_and_gets_a_response() {
    [[ $(get_unit_property ActiveState) == inactive ]]
    assert_rejected tpmrm0
    [[ $(get_unit_property ActiveState) == active && $(get_unit_property StatusText) == *tpmrm0* ]]
}

test_reload_keeps_the_process() {
    local before
    before=$(get_unit_property MainPID)
    systemctl reload ravelin
    assert_rejected tpmrm0
    [[ $(get_unit_property MainPID) == "$before" ]]
}

test_restarts_in_a_burst_leave_the_socket_open() {
    for _ in {1..12}; do systemctl restart ravelin; done
    assert_rejected tpmrm0
}

is_egress_active() {
    systemctl is-active --quiet ravelin-egress
}

test_egress_restarts_after_repeated_kills_and_its_socket_stays_open() {
    systemctl start ravelin-egress
    for _ in {1..12}; do
        systemctl kill --signal KILL ravelin-egress
        sleep 0.05
        wait_until is_egress_active
    done
    for socket in ravelin.socket ravelin-egress.socket; do
        systemctl is-active --quiet $socket
        [[ $(systemctl show --value --property TriggerLimitIntervalUSec $socket) == 0 ]]
    done
}

has_restarted() {
    (($(get_unit_property NRestarts) == 1))
}

test_watchdog_keeps_an_idle_helper_and_restarts_a_hung_one() {
    install -D /dev/stdin /run/systemd/system/ravelin.service.d/quick.conf <<<$'[Service]\nWatchdogSec=2\nTimeoutAbortSec=1'
    add_cleanup 'rm -r /run/systemd/system/ravelin.service.d; systemctl daemon-reload'
    systemctl daemon-reload
    systemctl restart ravelin
    sleep 5
    (($(get_unit_property NRestarts) == 0))
    kill -STOP "$(get_unit_property MainPID)"
    wait_until has_restarted
    assert_rejected tpmrm0
}

test_doctor_reports_a_missing_tpm_with_a_hint() {
    assert_exit_code 1 run_as agent ravelin doctor
    assert_output_matches 'fail +TPM.*virtual TPM'
}

# shellcheck shell=bash disable=SC2016,SC2154
# The boot after `prepare_cloud_image`, on a simulated Azure VM whose certificate expires in 20 days.

readonly chain_cache=/var/lib/ravelin-chain/chain.pem

# Asserts that the jq condition $1 is true of `ravelin status --json`.
assert_status() {
    ravelin status --json >status.json
    assert_report "$1" status.json
}

test_example_enrolls_at_first_boot_before_the_agent_starts() {
    touch /etc/cloud/cloud-init.disabled
    add_cleanup 'systemctl disable agent; tail -n 30 /var/log/cloud-init-output.log'
    assert_report '.v1.errors == []' /run/cloud-init/result.json
    wait_until systemctl --quiet is-active agent
    [[ $(</srv/work/first-run) == 1000 ]]
    assert_status '.platform == "azure" and .proof == "certified" and (.warnings | length) == 1'
}

test_package_enables_the_chain_timer() {
    systemctl is-enabled --quiet ravelin-chain.timer
    [[ -n $(systemctl show --value --property LastTriggerUSec ravelin-chain.timer) ]]
    # The next tests decide when the service runs.
    systemctl stop ravelin-chain.timer ravelin-chain.service
}

test_chain_service_is_confined_and_reloads_nothing_without_a_change() {
    local decision_count drop_in=/run/systemd/system/ravelin-chain.service.d
    decision_count=$(ravelin status --json | jq .counters.decisions)
    install -m 755 /dev/stdin /usr/local/bin/probe-confinement <<'END'
#!/bin/sh -ex
[ "$(id -un)" = ravelin-chain ]
grep -q '^CapBnd:.0*$' /proc/self/status
for path in /dev/tpmrm0 /etc/ravelin/policy; do [ ! -e $path ]; done
[ ! -w /run/ravelin-chain.evidence ]
ravelin status 2>&1 | grep -q 'Address family not supported'
END
    install -D -m 644 /dev/stdin $drop_in/probe.conf <<<$'[Service]\nExecStartPost=/usr/local/bin/probe-confinement'
    add_cleanup "journalctl --no-pager --lines 20 --unit ravelin-chain; rm -r $drop_in; systemctl daemon-reload"
    systemctl daemon-reload
    systemctl start ravelin-chain
    assert_status ".counters.decisions == $decision_count"
    [[ ! -e /run/ravelin-chain.evidence ]]
}

test_issuer_change_terminates_no_sandbox_and_clears_the_warning() {
    run_as agent ravelin start renewal
    add_cleanup 'journalctl --no-pager --lines 20 --unit ravelin-chain; run_as agent ravelin stop renewal'
    simulate-azure issue second-ca 365
    cp $chain_cache old-cache
    mv /srv/azure/www/second-ca.cer .
    assert_exit_code nonzero systemctl start ravelin-chain
    cmp $chain_cache old-cache
    systemctl reload ravelin
    assert_status '.proof == "certified" and (.warnings | length) == 1'

    mv second-ca.cer /srv/azure/www
    systemctl start ravelin-chain
    assert_status '.proof == "certified" and .warnings == [] and .expiries[1].subject == "second-ca"'
    run_as agent ravelin exec renewal -- true
}

# It also leaves the machine as the later suites expect it: pinned, with no certificate.
test_platform_any_stays_pinned_despite_a_fetched_chain() {
    add_cleanup 'simulate-azure remove'
    update_policy "$(print_boot_requirements)"
    assert_status '.trusted and .proof == "pinned"'
}

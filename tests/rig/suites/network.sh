# shellcheck shell=bash disable=SC2016,SC2154
# Egress under its shipped unit, on the guest's own loopback.

test_only_the_granted_hostname_is_reachable() {
    echo '127.0.0.1 granted.test other.test' >>/etc/hosts
    serve_host_sockets
    local fetch='cat <"/dev/tcp/$0/7001"' grants=(--net granted.test:7001 --net 127.0.0.1:7001)
    assert_exit_code 0 run_sandbox "${grants[@]}" -- bash -c "$fetch" granted.test
    assert_output_matches 'dummy-secret$'
    assert_denied "${grants[@]}" -- bash -c "$fetch" other.test
    [[ $(ps -o user:20= -p "$(systemctl show --value --property MainPID ravelin-egress)") == ravelin-egress ]]
}

test_published_port_responds_on_the_host() {
    run_sandbox --publish 7001 -- sh -c 'sockets serve inner.sock & until [ -e done ]; do sleep 0.2; done' &
    add_cleanup 'touch done; wait'
    wait_until test -S inner.sock
    assert_exit_code 0 cat </dev/tcp/127.0.0.1/7001
    assert_output_matches dummy-secret
}

# shellcheck shell=bash disable=SC2016,SC2154
# Assertions and fixtures for the install_* suites, which tests/rig/packages runs.

# An address for documentation (RFC 5737), on the container's loopback interface.
readonly SERVER_ADDRESS=192.0.2.10

# Reads the paths that a package installed from standard input, and sets `programs` and `units`.
read_installed_files() {
    local path
    programs=()
    units=()
    while read -r path; do
        if [[ -f $path && -x $path ]]; then programs+=("$path"); fi
        if [[ $path == */systemd/system/* ]]; then units+=("$path"); fi
    done
    ((${#programs[@]} > 0 && ${#units[@]} > 0))
}

assert_symbols_resolve() {
    local program
    for program in "${programs[@]}"; do
        assert_exit_code 0 ldd -r "$program"
        assert_output_lacks 'not found'
        assert_output_lacks 'undefined symbol'
    done
}

assert_units_are_running() {
    local unit user
    assert_exit_code 0 systemd-analyze verify --man=no "${units[@]}"
    [[ -z $output ]]
    for unit in "${units[@]}"; do
        if grep -qFx '[Install]' "$unit"; then
            systemctl is-enabled "${unit##*/}"
            systemctl is-active "${unit##*/}"
        fi
        user=$(sed -n 's/^User=//p' "$unit")
        [[ -z $user ]] || id "$user"
    done
    # The container has no TPM, so this is the response of the socket-activated helper.
    assert_exit_code 1 ravelin status
    assert_output_matches tpmrm0
}

assert_package_is_removed() {
    assert_exit_code 0 find /etc /usr /var/lib -name '*ravelin*'
    [[ -z $output && -z $(systemctl list-units --state=active --no-legend 'ravelin*') ]]
}

# Serves /rig/in over HTTP as hosts.test, which is in /etc/hosts, and as dns.test, which is in DNS.
start_servers() {
    ip address replace $SERVER_ADDRESS/32 dev lo
    echo "$SERVER_ADDRESS hosts.test" >/etc/hosts
    echo "nameserver $SERVER_ADDRESS" >/etc/resolv.conf
    dnsmasq --keep-in-foreground --no-resolv --no-hosts --bind-interfaces \
        --listen-address=$SERVER_ADDRESS --local=/test/ --host-record=dns.test,$SERVER_ADDRESS &
    add_cleanup "kill $!; wait $!"
    busybox httpd -f -p $SERVER_ADDRESS:80 -h /rig/in &
    add_cleanup "kill $!; wait $!"
    wait_until busybox wget -q -O /dev/null http://dns.test/issuer.pem
}

# The arguments are a `ravelin run` command line, to which this adds the grants and the command.
assert_sandbox_resolves_hostnames() {
    local hostname
    for hostname in hosts.test dns.test; do
        assert_exit_code 0 "$@" --net $hostname --net $SERVER_ADDRESS -- busybox wget -q -O - http://$hostname/issuer.pem
        assert_output_matches 'BEGIN CERTIFICATE'
    done
}

assert_programs_enroll_and_spawn() {
    local machine=$PWD/machine
    mkdir bin
    ln -s "${programs[@]}" bin
    start_servers
    add_cleanup "/rig/in/dev-machine stop $machine"
    RAVELIN_BIN=$PWD/bin /rig/in/dev-machine start "$machine"
    ravelin-helper --dev "$machine" secret add TOKEN <<<dummy-secret
    assert_exit_code 0 ravelin-helper --dev "$machine" secret list
    assert_output_matches TOKEN
    local spawn=(run_as agent env RAVELIN_SOCKET="$machine/socket" ravelin run --via helper --require-kind dev)
    assert_exit_code 0 "${spawn[@]}" -- id -u
    assert_output_matches '(^|\s)1000$'
    assert_sandbox_resolves_hostnames "${spawn[@]}"
}

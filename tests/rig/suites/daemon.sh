# shellcheck shell=bash disable=SC2016,SC2154
# The example unit for an agent daemon, unchanged, against the installed helper.

# Runs the script on standard input as the daemon, and waits for it to exit.
run_as_daemon() {
    install /dev/stdin /usr/local/bin/agent-daemon
    install -m 644 /usr/share/doc/ravelin/examples/example-agent.service /run/systemd/system
    install -D -m 644 /dev/stdin /run/systemd/system/example-agent.service.d/output.conf \
        <<<$'[Service]\nStandardOutput=truncate:/run/daemon.log'
    local status=0
    systemctl start --wait example-agent || status=$?
    cat /run/daemon.log
    return $status
}

test_locked_down_daemon_can_do_nothing_by_itself() {
    serve_host_sockets
    assert_exit_code 0 run_as_daemon <<END
#!/bin/sh
for directory in $test_directory /home/agent /tmp; do touch \$directory/file && exit 1; done
unshare --user true && exit 1
ravelin run --via userns --read /usr -- true && exit 1
sockets fetch /nowhere
END
    assert_output_matches 'reached: nothing$'
}

test_locked_down_daemon_works_through_the_helper() {
    serve_host_sockets
    assert_exit_code 0 run_as_daemon <<END
#!/bin/sh -e
ravelin run --write $test_directory --cwd $test_directory --net host -- sh -c 'id -u >made; sockets fetch /nowhere'
END
    assert_output_matches 'reached: tcp udp$'
    [[ $(<made) == 1000 ]]
}

# shellcheck shell=bash disable=SC2016,SC2154
# What every backend must enforce, whichever Landlock the kernel has.

test_only_granted_paths_are_read_or_written() {
    create_directories
    local grants=(--write inside --read readable --report report.json --)
    assert_exit_code 0 run_sandbox "${grants[@]}" sh -ec 'cd "$0"; cat readable/file >inside/copy; mkdir inside/sub; ln inside/copy inside/sub' "$test_directory"
    [[ $(<inside/sub/copy) == kept ]]
    assert_report ".via == \"$via\" and .layers.landlock == $landlock_abi and .layers.seccomp"
    assert_denied "${grants[@]}" cat "$test_directory/outside/file"
    assert_denied "${grants[@]}" touch "$test_directory/readable/new"
}

# Landlock has had a right for the first only since ABI 3, and has none for the others.
test_read_only_file_keeps_its_length_mode_and_times() {
    create_directories
    local before
    before=$(stat -c '%s %a %y' readable/file)
    assert_exit_code 0 run_sandbox --write inside --read readable -- python3 -c '
import contextlib, os, sys
path = sys.argv[1]
assert open(path).read() == "kept\n"
for change in (lambda: os.truncate(path, 1), lambda: os.open(path, os.O_RDONLY | os.O_TRUNC),
               lambda: os.chmod(path, 0o777), lambda: os.utime(path, (0, 0))):
    with contextlib.suppress(OSError):
        change()' "$test_directory/readable/file"
    assert_exit_code 0 stat -c '%s %a %y' readable/file
    [[ $output == "$before" ]]
}

test_denied_file_in_a_writable_directory_is_inaccessible() {
    create_directories
    cd inside || return
    assert_denied --deny .env -- cat .env
    assert_output_matches 'permission denied'
    assert_denied --deny .env -- sh -c 'ln -s .env soft; ln .env hard; mv .env moved; cat soft hard moved'
    assert_exit_code 0 run_sandbox --deny .env -- sh -c 'echo beside >new && cat new'
    [[ $(<.env) == dummy-secret && $(<new) == beside ]]
}

test_host_sockets_are_inaccessible_even_in_a_granted_directory() {
    serve_host_sockets
    assert_exit_code 0 run_as agent sockets fetch "$test_directory/host.sock"
    assert_output_matches 'reached: tcp udp abstract datagram path$'
    assert_exit_code 0 run_sandbox -- sockets fetch "$test_directory/host.sock"
    assert_output_matches 'reached: nothing$'
    assert_exit_code 0 run_sandbox --socket host.sock -- sockets fetch "$test_directory/host.sock"
    assert_output_matches 'reached: path$'
    assert_exit_code 0 run_sandbox --net host -- sockets fetch "$test_directory/host.sock"
    assert_output_matches 'reached: tcp udp$'
}

test_host_socket_is_inaccessible_through_any_alias() {
    serve_host_sockets
    assert_exit_code 0 run_sandbox -- sockets alias "$test_directory/host.sock"
    assert_output_matches 'reached: nothing$'
    rm -f soft hard taken
    assert_exit_code 0 run_as agent sockets alias "$test_directory/host.sock"
    assert_output_matches 'reached: soft hard taken /proc/self/fd/[0-9]+ sendmsg$'
}

test_sockets_created_in_the_sandbox_work() {
    assert_exit_code 0 run_sandbox -- sockets private "$test_directory/own.sock"
}

test_stale_socket_of_an_earlier_run_returns_econnrefused() {
    local perl=(perl -MSocket -e 'socket $socket, AF_UNIX, SOCK_STREAM, 0; $address = pack_sockaddr_un "left.sock";')
    assert_exit_code 0 run_sandbox -- "${perl[@]}" -e 'bind $socket, $address or die $!'
    assert_exit_code 0 run_sandbox -- "${perl[@]}" -e 'connect $socket, $address; print $!'
    assert_output_matches 'connection refused$'
}

test_only_the_sandboxs_own_processes_get_its_signals() {
    setsid setpriv --reuid agent --regid agent --clear-groups sleep 600 &
    local outsider=$!
    add_cleanup "kill -KILL $outsider"
    wait_until run_as agent kill -0 $outsider
    assert_exit_code 0 signals
    assert_exit_code 0 run_sandbox -- signals $outsider
    assert_output_matches 'tried 10$'
    assert_exit_code 0 run_sandbox -- bash -c 'for whom in "" -; do
        set -m; sleep 600 & kill -- $whom$!; wait $!; echo -n "status $? "; done 2>/dev/null'
    assert_output_matches 'status 143 status 143 $'
    kill -KILL $outsider
    wait $outsider || (($? == 137))
}

# shellcheck shell=bash disable=SC2016,SC2154
# Memory, process and CPU limits, which need cgroup v2's controllers.

if [[ $via != helper ]]; then
    export delegated=yes
    systemctl start user@1000
fi

test_memory_limit_kills_a_command_as_out_of_memory() {
    assert_exit_code 0 run_sandbox --memory 64M -- dd if=/dev/zero of=/dev/null bs=32M count=1
    assert_exit_code 137 run_sandbox --memory 64M --report report.json -- dd if=/dev/zero of=/dev/null bs=128M count=1
    assert_report '.outcome == "out-of-memory" and any(.layers.cgroup[]; . == "memory")'
}

# No process is large here, so the kernel may well pick the supervisor to kill.
test_files_in_tmp_count_as_memory() {
    local directory=/tmp grants=()
    [[ $via != landlock ]] || directory=/dev/shm grants=(--write /dev/shm)
    add_cleanup 'rm -f /dev/shm/large'
    assert_exit_code 137 run_sandbox "${grants[@]}" --memory 32M --report report.json -- sh -c '
        sleep 604 & dd if=/dev/zero of="$0/large" bs=64k count=2048' "$directory"
    assert_report '.outcome == "out-of-memory"'
    assert_exit_code 1 pgrep --full '^sleep 604$'
}

test_sigkill_is_not_reported_as_out_of_memory() {
    assert_exit_code 137 run_sandbox --memory 64M --report report.json -- sh -c 'kill -KILL $$'
    assert_report '.outcome == "signaled" and .signal == 9'
}

test_node_runs_in_512_megabytes() {
    assert_exit_code 0 run_sandbox --memory 512M -- node -e 'console.log(Buffer.alloc(5e7, 1).length)'
    assert_output_matches '50000000$'
}

test_process_limit_stops_forks() {
    local forks='for _ in $(seq "$0"); do sleep 600 & done'
    assert_exit_code 0 run_sandbox --pids 16 -- sh -c "$forks" 8
    assert_exit_code 2 run_sandbox --pids 16 -- sh -c "$forks" 16
    assert_output_matches 'cannot fork'
}

test_process_at_its_limit_can_still_connect() {
    assert_exit_code 0 run_sandbox --pids 1 -- perl -MSocket -e '$address = pack_sockaddr_un "own.sock";
        socket $_, AF_UNIX, SOCK_STREAM, 0 for $server, $client;
        bind $server, $address and listen $server, 1 and connect $client, $address or die $!'
}

# Load can only lower the share, so the bound is also met on a busy machine.
test_cpu_limit_throttles() {
    assert_exit_code 124 run_sandbox --cpus 0.1 --timeout 2s --report report.json -- sh -c 'while :; do :; done'
    assert_report 'any(.layers.cgroup[]; . == "cpu") and (.usage | .user_seconds + .system_seconds < .wall_seconds / 2)'
}

test_command_cannot_lift_its_limits_though_it_may_write_everywhere() {
    assert_exit_code 137 run_sandbox --memory 32M --write / -- sh -c '
        for group in $(find /sys/fs/cgroup -path "*/ravelin-*" -type d -o -path "*/callers/*" -type d); do
            echo max >$group/memory.max; echo -memory >$group/cgroup.subtree_control; echo 0 >$group/../../cgroup.procs
        done
        exec dd if=/dev/zero of=/dev/null bs=64M count=1'
}

test_limits_survive_a_reload_of_systemd() {
    run_sandbox --memory 64M --pids 32 --cpus 0.5 -- sh -c 'touch started; exec sleep 603' &
    add_cleanup wait
    wait_until test -e started
    local sleeper group
    wait_until pgrep --full '^sleep 603$'
    sleeper=$(pgrep --full '^sleep 603$')
    add_cleanup "kill $sleeper"
    if [[ $via == helper ]]; then systemctl daemon-reload; else run_in_agent_session systemctl --user daemon-reload; fi
    group=/sys/fs/cgroup$(cut -d: -f3 "/proc/$sleeper/cgroup")
    assert_exit_code 0 cat "$group"/{memory,cpu}.max
    assert_output_matches '^67108864.50000 100000$'
}

# The sandbox's cgroup must be inside the caller's, or it would escape the caller's own limits.
test_sandbox_stays_inside_the_callers_cgroup_and_memory_limit() {
    # The helper creates its cgroups in its own unit.
    [[ $via != helper ]] || return 0
    local scope=limited-$RANDOM.scope
    local in_scope=(run_in_agent_session systemd-run --quiet --user --scope -p MemoryMax=64M)
    assert_exit_code 0 "${in_scope[@]}" --unit "$scope" sh -ec '
        for run in first second; do
            mkfifo resume
            ravelin run --via "$0" --pids 16 -- sh -c "echo >$run.ready; read -r _ <resume" &
            until [ -e $run.ready ]; do kill -0 $!; sleep 0.1; done
            cut -d: -f3 "/proc/$(pgrep --full "^sh -c echo >$run")/cgroup" >$run.cgroup
            echo >resume
            wait $!
            rm resume
        done' "$via"
    assert_exit_code 0 cat first.cgroup
    assert_output_matches "/$scope/ravelin-[^/]+(/[^/]+)?$"
    # The second run's cgroup is a sibling of the first, not nested deeper.
    [[ $(tr -cd / <first.cgroup) == "$(tr -cd / <second.cgroup)" ]]
    assert_exit_code 0 cat second.cgroup
    assert_output_matches "/$scope/ravelin-[^/]+(/[^/]+)?$"

    local allocate=(ravelin run --via "$via" --pids 16 -- dd if=/dev/zero of=/dev/null count=1)
    assert_exit_code 0 "${in_scope[@]}" "${allocate[@]}" bs=16M
    # After an OOM kill, systemd may stop the whole scope with SIGTERM.
    assert_exit_code nonzero "${in_scope[@]}" "${allocate[@]}" bs=128M
    assert_exit_code 0 run_sandbox --pids 16 -- dd if=/dev/zero of=/dev/null count=1 bs=128M
}

count_resources() {
    find /sys/fs/cgroup -type d -not -path '*.scope' | wc -l
    wc -l </proc/self/mountinfo
    pgrep --count --full '^sleep 601$' || true
}

has_resource_counts() {
    [[ $(count_resources) == "$1" ]]
}

test_resources_are_released_after_an_exit_a_timeout_or_a_killed_caller() {
    local before limits=(--memory 64M --pids 32 --cpus 0.5)
    assert_exit_code 0 run_sandbox "${limits[@]}" -- true
    sleep 1
    before=$(count_resources)
    assert_exit_code 0 run_sandbox "${limits[@]}" -- sh -c 'setsid sleep 601 &'
    assert_exit_code 124 run_sandbox "${limits[@]}" --timeout 1s -- sh -c 'setsid sleep 601 & wait'
    run_sandbox "${limits[@]}" -- sh -c 'setsid sleep 601 & touch started; wait' &
    wait_until test -e started
    kill -KILL "$(pgrep --oldest --uid agent --exact ravelin)"
    wait_until has_resource_counts "$before"
}

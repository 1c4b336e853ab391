# shellcheck shell=bash
# The test runner and the assertions for suites, which run in a guest.

# shellcheck source=tests/rig/guest/fixtures.sh
. /rig/fixtures.sh
failures=0
# The kernel's Landlock ABI, to compare with reports.
export landlock_abi
landlock_abi=$(perl -e '$abi = syscall(444, 0, 0, 1); print $abi < 0 ? "null" : $abi')

# Runs each function of suites/$1.sh whose name starts with test_, in order, in a new directory that
# the agent owns. $2, if given, is the backend for `run_sandbox`.
run_suite() {
    local name names start
    via=${2:-auto}
    mapfile -t names < <(sed -n 's/^test_\(.*\)() {$/\1/p' "/rig/suites/$1.sh")
    ((${#names[@]})) || failures=1
    for name in "${names[@]}"; do
        start=$SECONDS
        (
            set -eEuo pipefail
            trap 'echo "${BASH_SOURCE[0]}:$LINENO: failed: $BASH_COMMAND" >&2' ERR
            enter_new_directory
            # shellcheck source=/dev/null
            . "/rig/suites/$1.sh"
            "test_$name"
        ) &>/run/check.log </dev/null
        # In a condition the subshell would ignore `set -e`.
        case $? in
        0) echo "ok    $1::$name${2:+ via $2} ($((SECONDS - start)) s)" ;;
        *)
            echo "FAIL  $1::$name${2:+ via $2}"
            sed 's/^/      /' /run/check.log
            journalctl --quiet --no-pager --output cat --lines 8 --unit ravelin | sed 's/^/      journal: /'
            failures=1
            ;;
        esac
    done
    return $failures
}

enter_new_directory() {
    test_directory=/srv/work/$RANDOM$RANDOM
    install -d -o agent -g agent /srv/work "$test_directory"
    cd "$test_directory" || return
}

# Runs the command line $1 when the test exits. Cleanups run in reverse order of registration.
add_cleanup() {
    cleanup_commands="$1; ${cleanup_commands-}"
    trap 'set +e; trap - ERR; eval "$cleanup_commands"' EXIT
}

fail() {
    echo "$*" >&2
    return 1
}

# Runs a command and buffers its stdout until it exits, so that Ravelin's warnings come first.
run_with_buffered_stdout() {
    local printed status=0
    printed=$("$@") || status=$?
    printf %s "$printed"
    return $status
}

# Asserts that the command after $1 exits with status $1, which may be "nonzero". Sets $output.
assert_exit_code() {
    local status=0
    output=$(run_with_buffered_stdout "${@:2}" 2>&1) || status=$?
    echo "${*:2} -> $status: $output" >&2
    [[ $status == "$1" || ($1 == nonzero && $status != 0) ]] || fail "expected status $1"
}

# Asserts that $output matches the extended regular expression $1, ignoring case.
assert_output_matches() {
    local pattern=${1,,}
    [[ ${output,,} =~ $pattern ]] || fail "expected the output to match: $1"
}

assert_output_lacks() {
    [[ $output != *"$1"* ]] || fail "expected the output to lack: $1"
}

# Asserts that the jq condition $1 is true of report.json, or of file $2.
assert_report() {
    jq --exit-status "$1" "${2:-report.json}" >/dev/null || fail "not $1: $(<"${2:-report.json}")"
}

wait_until() {
    local deadline=$((SECONDS + 120))
    until "$@"; do
        ((SECONDS < deadline)) || fail "timed out waiting for: $*" || return
        sleep 0.1
    done
}

run_as() {
    setpriv --reuid "$1" --regid "$(id -g "$1")" --init-groups --reset-env "${@:2}"
}

run_in_agent_session() {
    run_as agent env XDG_RUNTIME_DIR=/run/user/1000 "$@"
}

# Runs `ravelin run` as the agent. If $delegated is set, it runs in a delegated user scope.
run_sandbox() {
    run_in_agent_session ${delegated:+systemd-run --quiet --user --scope -p Delegate=yes} ravelin run --via "$via" "$@"
}

# Asserts that a sandboxed command starts, exits with status 1 and does not print the secret.
assert_denied() {
    assert_exit_code 1 run_sandbox "$@"
    assert_output_lacks dummy-secret
}

assert_trusted() {
    assert_exit_code 0 run_as agent ravelin run --via helper --require-kind "${1:-rig}" -- id -u
    assert_output_matches '(^|\s)1000$'
}

# Asserts that the helper rejects every spawn, for a reason that matches $1.
assert_rejected() {
    assert_exit_code 1 ravelin status
    assert_output_matches "$1"
    assert_exit_code 125 run_as agent ravelin run --via helper -- touch ran
    assert_output_matches "$1"
    [[ ! -e ran ]]
}

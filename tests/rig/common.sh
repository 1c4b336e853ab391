# shellcheck shell=bash
# Functions that the rigs' host-side scripts share.

# shellcheck source=scripts/lib/common.sh
. "$(dirname "${BASH_SOURCE[0]}")/../../scripts/lib/common.sh"

# A change to the recipe gives the cache a new name. It contains root's files, so it is not in target/.
recipe=$(find tests/rig/build tests/rig/image -type f | LC_ALL=C sort | xargs cat | sha256sum)
cache=${RAVELIN_RIG_CACHE:-/var/cache/ravelin-rig}/${recipe:0:12}
export unpacked=$cache/unpacked

((EUID == 0)) || die "the rigs need root. Run this with sudo, or run scripts/test"

# Fills directory $1 with the guest's /rig: the test runner, the script $2 that it runs, the units
# and examples of the source tree, and the files in the other arguments.
create_guest_payload() {
    local directory=$1 script=$2
    shift 2
    mkdir -p "$directory/in"
    cp -r tests/rig/guest/. tests/rig/suites systemd packaging docs "$directory"
    cp "$script" "$directory/main"
    (($# == 0)) || cp -rL "$@" "$directory/in"
    chmod -R a+rX "$directory"
}

# Exits with the status that the guest wrote in directory $1. If there is none, prints the console
# log $2.
exit_with_guest_status() {
    [[ -s $1/status ]] || die "the guest wrote no status. The end of its console log:"$'\n'"$(tail -n 40 "$2" | cat -v)"
    exit "$(<"$1/status")"
}

# shellcheck shell=bash disable=SC2016,SC2154
# Overlays on the guest's kernel and, through the helper, under the unit's capabilities.

test_writes_and_directory_renames_stay_in_the_overlay_until_they_are_applied() {
    create_directories
    local name=${test_directory##*/}
    local flags=(--write . --read outside --overlay "$name" --)
    assert_exit_code 0 run_sandbox "${flags[@]}" perl -e 'rename "readable", "renamed" or die $!'
    assert_exit_code 0 run_as agent ravelin overlay snapshot "$name" renamed
    assert_exit_code 0 run_sandbox "${flags[@]}" sh -ec 'rm -r renamed; mkdir renamed; ! touch outside/file'
    assert_exit_code 0 run_as agent ravelin overlay restore "$name" renamed
    assert_exit_code 0 run_sandbox "${flags[@]}" sh -ec 'test ! -e readable; echo added >>renamed/file'
    [[ $(<readable/file) == kept && ! -e renamed ]]
    assert_exit_code 0 run_as agent ravelin overlay apply "$name"
    [[ $(<renamed/file) == $'kept\nadded' && ! -e readable ]]
}

# The helper serves no root caller.
test_root_has_an_overlay_on_userns() {
    install -d tree
    assert_exit_code 0 env XDG_STATE_HOME="$test_directory/state" \
        ravelin run --via userns --write tree --overlay task -- touch "$test_directory/tree/file"
    [[ ! -e tree/file ]]
}

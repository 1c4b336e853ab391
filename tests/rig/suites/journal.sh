# shellcheck shell=bash disable=SC2016,SC2154
# The helper's journal records.

find_records() {
    journalctl --sync
    journalctl --quiet --boot --output cat --unit ravelin | grep -E -- "$1"
}

test_decision_has_a_record() {
    assert_exit_code 0 find_records '^event=decision '
    assert_output_matches 'kind=rig.* policy=rigs'
}

test_spawn_has_one_record_and_no_environment_value() {
    assert_exit_code 7 run_sandbox --env TOKEN=dummy-secret -- sh -c 'exit 7'
    wait_until find_records "^event=spawn .*$test_directory"
    assert_exit_code 0 find_records "$test_directory"
    [[ $output != *$'\n'* ]]
    for field in uid=1000 kind=rig policy=rigs outcome= wall; do assert_output_matches "$field"; done
    assert_exit_code 1 find_records dummy-secret
}

test_rejection_has_a_record() {
    assert_exit_code 125 run_as operator ravelin run --read /usr -- true
    wait_until find_records '^event=refusal .*uid=1001.*reason='
}

test_path_cannot_forge_a_record() {
    run_as agent mkdir $'directory\nevent=forged'
    assert_exit_code 0 run_sandbox --write $'directory\nevent=forged' -- true
    wait_until find_records '^event=spawn .*forged'
    assert_exit_code 1 find_records '^event=forged'
}

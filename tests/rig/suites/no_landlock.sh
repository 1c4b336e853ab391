# shellcheck shell=bash disable=SC2154
# A kernel that was booted without Landlock.

# Removes the helper's executable and socket until the test exits.
hide_helper() {
    mv /usr/sbin/ravelin-helper /root
    add_cleanup 'mv /root/ravelin-helper /usr/sbin'
    mv /run/ravelin.sock /run/hidden.sock
    add_cleanup 'mv /run/hidden.sock /run/ravelin.sock'
}

test_mounts_enforce_alone_with_a_warning() {
    create_directories
    hide_helper
    assert_denied --read readable --report report.json -- cat "$test_directory/readable/file" "$test_directory/outside/file"
    assert_output_matches kept
    assert_output_matches 'ravelin: warning.*landlock'
    assert_report '.via == "userns" and .layers.landlock == null'
}

test_helper_needs_no_user_namespaces() {
    forbid_user_namespaces
    assert_trusted
}

test_without_user_namespaces_too_a_path_rule_is_rejected_unless_best_effort() {
    hide_helper
    forbid_user_namespaces
    assert_exit_code 125 run_sandbox --write . -- touch ran
    assert_output_matches 'landlock.*--best-effort'
    [[ ! -e ran ]]
    assert_exit_code 0 run_sandbox --write . --best-effort -- touch ran
    assert_output_matches 'ravelin: warning'
    [[ -e ran ]]
}

test_without_either_only_a_moltis_file_with_no_path_keys_runs() {
    hide_helper
    forbid_user_namespaces
    printf '%s\n' '[sandbox]' 'backend = "restricted-host"' >moltis.toml
    assert_exit_code 0 run_sandbox --config moltis.toml -- true
    echo "fs_allow_paths = [\"$test_directory\"]" >>moltis.toml
    assert_exit_code 125 run_sandbox --config moltis.toml -- true
}

test_doctor_names_what_the_kernel_lacks() {
    assert_exit_code 0 run_as agent ravelin doctor
    assert_output_matches 'warn +Landlock.*lsm='
}

# shellcheck shell=bash disable=SC2016,SC2154
# Moltis's restricted-host settings, whichever Landlock the kernel has.

write_moltis_config() {
    create_directories
    printf '%s\n' '[tools.exec.sandbox]' 'backend = "restricted-host"' "$@" >moltis.toml
}

test_without_path_keys_behavior_matches_restricted_host() {
    write_moltis_config
    assert_exit_code 0 run_sandbox --config moltis.toml -- bash -c 'echo "$HOME $LANG $(ulimit -u) $(ulimit -n) $(ulimit -t) $(cat "$0")"' "$test_directory/outside/file"
    assert_output_matches '/tmp C.UTF-8 256 1024 300 dummy-secret$'
}

test_allow_paths_grant_only_those_paths() {
    write_moltis_config "fs_allow_paths = [\"$test_directory/readable\"]"
    assert_denied --config moltis.toml -- cat "$test_directory/readable/file" "$test_directory/outside/file"
    assert_output_matches kept
}

test_deny_paths_grant_everything_else() {
    write_moltis_config "fs_deny_paths = [\"$test_directory/outside/file\"]"
    assert_denied --config moltis.toml -- cat "$test_directory/readable/file" "$test_directory/outside/file"
    assert_output_matches kept
    assert_output_matches 'permission denied'
}

test_deny_overrides_allow() {
    write_moltis_config "fs_allow_paths = [\"$test_directory\"]" "fs_deny_paths = [\"$test_directory/outside\"]"
    assert_denied --config moltis.toml -- sh -c 'cd "$0"; ln -s outside/file link; cat readable/file link outside/file' "$test_directory"
    assert_output_matches kept
    assert_output_matches 'permission denied'
}

# shellcheck shell=bash disable=SC2016,SC2154
# The package's life cycle, starting on an enrolled machine.

test_package_has_manuals_and_completions() {
    assert_exit_code 0 dpkg --listfiles ravelin
    for file in man1/ravelin.1.gz man1/ravelin-run.1.gz man8/ravelin-helper.8.gz completions/ravelin _ravelin ravelin.fish; do
        assert_output_matches "/$file"
    done
    bash -c '. /usr/share/bash-completion/completions/ravelin && complete -p ravelin'
}

test_upgrade_restarts_the_helper_and_keeps_the_enrollment() {
    local before
    before=$(systemctl show --value --property MainPID ravelin)
    install_package /rig/in/newer.deb
    [[ $(dpkg-query --show ravelin) == *+newer ]]
    assert_trusted
    ((before != 0 && before != $(systemctl show --value --property MainPID ravelin)))
}

test_purge_leaves_nothing() {
    ravelin-helper unenroll
    assert_exit_code 0 apt-get --yes purge ravelin
    assert_output_lacks warning
    assert_exit_code 0 find /etc /run /usr/{bin,sbin,libexec,share/doc,share/man} /lib/{systemd,sysusers.d} /var/lib -name '*ravelin*' \
        -not -path '/run/systemd/*' -not -path '/var/lib/cloud/*'
    [[ -z $output && -z $(systemctl list-units --all --no-legend 'ravelin*') ]]
    assert_exit_code 0 tpm2_getcap handles-nv-index
    [[ -z $output ]]
}

# The commands are the manual's own.
test_five_documented_commands_reach_an_attested_run() {
    echo 'agent ALL = (ALL) NOPASSWD: ALL' >/etc/sudoers.d/agent
    install_package
    sed -n '/^## First run/,/^## /p' /rig/docs/operations.md | sed -n '/^```sh/,/^```$/{/^```/!p}' >commands
    (($(wc -l <commands) <= 5))
    assert_exit_code 0 run_as agent sh -e commands
    assert_output_matches 'uid=1000'
    assert_trusted default
}

# shellcheck shell=bash disable=SC2016,SC2154
# A user who may write, link and delete in both directories with sudo, and restart the helper.

cat >/etc/sudoers.d/operator <<'END'
operator ALL = NOPASSWD: /usr/bin/tee /etc/ravelin/*, /usr/bin/tee /var/lib/ravelin/*
operator ALL = NOPASSWD: /usr/bin/cp -a --remove-destination *, /usr/bin/rm /etc/ravelin/*
operator ALL = NOPASSWD: /usr/bin/systemctl restart ravelin
END
cp /etc/ravelin/policy good
add_cleanup 'rm /etc/sudoers.d/operator; cp --remove-destination "$test_directory/good" /etc/ravelin/policy; systemctl restart ravelin'

run_as_operator() {
    run_as operator sudo -n "$@" >/dev/null
}

# Restarts the helper, and asserts that it rejects spawns for a reason that matches $1.
assert_rejected_after_restart() {
    run_as_operator systemctl restart ravelin
    assert_rejected "$1"
}

# Writes the policy on standard input, and asserts that it is rejected for a reason that matches $1.
assert_policy_rejected() {
    run_as_operator tee /etc/ravelin/policy
    assert_rejected_after_restart "$1"
}

test_changed_policy_is_rejected() {
    LC_ALL=C sed 's|/srv/work|/run/user|' good >changed
    assert_exit_code 1 cmp good changed
    assert_policy_rejected sign <changed
}

test_truncated_empty_or_huge_policy_is_rejected() {
    head -c -1 good | assert_policy_rejected policy
    assert_policy_rejected policy </dev/null
    head -c 20M /dev/zero | assert_policy_rejected policy
}

test_missing_linked_or_fifo_policy_is_rejected() {
    run_as_operator rm /etc/ravelin/policy
    assert_rejected_after_restart policy
    ln -s "$test_directory/good" link
    mkfifo fifo
    for file in link fifo; do
        run_as_operator cp -a --remove-destination "$test_directory/$file" /etc/ravelin/policy
        assert_rejected_after_restart policy
    done
}

test_policy_of_another_owner_or_name_is_rejected() {
    ravelin policy keygen other.key
    key=other.key sign_policy foreign
    assert_policy_rejected 'owner|sign' <foreign
    policy_name=other sign_policy renamed
    assert_policy_rejected other <renamed
}

test_same_serial_with_other_content_is_rejected() {
    update_policy "$(print_boot_requirements)"
    cp /etc/ravelin/policy good
    sed -i '$d' /root/serials
    sign_policy twin
    assert_policy_rejected serial <twin
}

test_older_policy_is_rejected_even_with_both_directories_restored() {
    cp -a /etc/ravelin old-etc
    cp -a /var/lib/ravelin old-state
    update_policy "$(print_boot_requirements)"
    cp /etc/ravelin/policy good
    run_as_operator cp -a --remove-destination "$test_directory/old-etc/." /etc/ravelin
    run_as_operator cp -a --remove-destination "$test_directory/old-state/." /var/lib/ravelin
    assert_rejected_after_restart serial
}

test_tpm_variables_and_stray_state_files_change_nothing() {
    local variables=(TCTI TPM2TOOLS_TCTI TSS2_TCTI)
    systemctl set-environment "${variables[@]/%/=device:/dev/null}"
    echo junk | run_as_operator tee /var/lib/ravelin/junk
    run_as_operator systemctl restart ravelin
    systemctl unset-environment "${variables[@]}"
    rm /var/lib/ravelin/junk
    assert_trusted
}

test_extended_pcr_is_rejected() {
    local value
    value=$(</sys/class/tpm/tpm0/pcr-sha256/15)
    update_policy "pcrs = { 15 = \"$value\" }"
    assert_trusted
    tpm2_pcrextend "15:sha256=$value"
    assert_rejected_after_restart 'PCR 15'
    sign_policy good "$(print_boot_requirements)"
}

test_sudoers_example_ships_a_policy_and_reaches_no_other_file() {
    : >/etc/sudoers.d/operator
    groupadd --system --users operator ravelin-deploy
    install -m 440 /usr/share/doc/ravelin/examples/sudoers /etc/sudoers.d/ravelin
    sign_policy good "$(print_boot_requirements)"
    run_as_operator ravelin-helper policy install - <good
    ravelin status --json | jq -e ".policy.serial == $(wc -l </root/serials)"
    assert_exit_code 1 run_as_operator ravelin-helper policy install "$PWD/good"
    assert_exit_code 1 run_as_operator tee /etc/ravelin/policy
    assert_exit_code 1 run_as operator ravelin doctor
    assert_output_matches 'ok +Sudo'
    rm /etc/sudoers.d/ravelin
}

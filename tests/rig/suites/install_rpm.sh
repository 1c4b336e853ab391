# shellcheck shell=bash disable=SC2016,SC2154
# The RPM and its scriptlets on Debian 12, whose systemd 252 is also that of RHEL 9 and Amazon
# Linux 2023. The RPM database is empty, hence --nodeps. install_deb has installed libtss2.

# shellcheck source=tests/rig/guest/installation.sh
. /rig/installation.sh

test_rpm_installs_and_starts_its_units() {
    local user
    # Without these two steps, Debian's preset and install_deb's users would hide a faulty scriptlet.
    echo 'disable *' >/usr/lib/systemd/system-preset/99-default-disable.preset
    for user in $(getent passwd | grep -o '^ravelin[^:]*'); do userdel "$user"; done
    assert_exit_code 0 rpm --install --nodeps /rig/in/ravelin.rpm
    assert_output_lacks 'scriptlet'
    read_installed_files < <(rpm --query --list ravelin)
    assert_units_are_running
    rpm --verify --nodeps ravelin
}

test_upgrade_restarts_the_helper_and_keeps_a_unit_disabled() {
    local old_pid new_pid
    old_pid=$(systemctl show --value --property MainPID ravelin)
    systemctl disable ravelin-egress.socket
    rpm --reinstall --nodeps /rig/in/ravelin.rpm
    new_pid=$(systemctl show --value --property MainPID ravelin)
    ((old_pid != 0 && new_pid != 0 && old_pid != new_pid))
    systemctl is-enabled ravelin.socket
    assert_exit_code 1 systemctl is-enabled ravelin-egress.socket
}

test_erase_removes_every_file_and_unit() {
    rpm --erase ravelin
    assert_package_is_removed
}

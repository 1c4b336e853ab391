# shellcheck shell=bash disable=SC2016,SC2154
# The Debian package, on a minimal Debian system.

# shellcheck source=tests/rig/guest/installation.sh
. /rig/installation.sh

test_apt_installs_the_package_and_its_dependencies() {
    [[ $(ldconfig --print-cache) != *libtss2* ]]
    apt-get --yes --no-install-recommends install /rig/in/ravelin.deb
    read_installed_files < <(dpkg --listfiles ravelin)
    assert_symbols_resolve
    assert_units_are_running
    [[ $(ldconfig --print-cache) == *libtss2-tcti-device.so.0* ]]
}

test_installed_programs_enroll_and_spawn() {
    read_installed_files < <(dpkg --listfiles ravelin)
    assert_programs_enroll_and_spawn
}

test_purge_removes_every_file_and_unit() {
    dpkg --status ravelin >/dev/null
    dpkg --purge ravelin
    assert_package_is_removed
}

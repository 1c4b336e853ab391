# shellcheck shell=bash disable=SC2016,SC2154
# The RPM's programs on glibc 2.34, the version of RHEL 9 and Amazon Linux 2023.

# shellcheck source=tests/rig/guest/installation.sh
. /rig/installation.sh

test_programs_enroll_and_spawn_on_glibc_2_34() {
    local program libraries=/usr/lib/glibc-2.34
    cp -r /rig/in/glibc-2.34 $libraries
    rpm --install --nodeps --noscripts /rig/in/ravelin.rpm
    read_installed_files < <(rpm --query --list ravelin)
    for program in "${programs[@]}"; do
        [[ $(ldd "$program") != *'statically linked'* ]] || continue
        patchelf --set-interpreter $libraries/ld-linux-x86-64.so.2 --force-rpath --set-rpath $libraries "$program"
        # The dynamic loader lists what it would load, and binds every symbol.
        assert_exit_code 0 env LD_TRACE_LOADED_OBJECTS=1 LD_BIND_NOW=1 LD_WARN=1 "$program"
        assert_output_matches "$libraries/libc.so.6"
        assert_output_lacks 'not found'
        assert_output_lacks 'undefined symbol'
    done
    assert_programs_enroll_and_spawn
}

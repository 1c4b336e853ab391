# shellcheck shell=bash
# FUSE, which is built into the guest's Linux 6.12 and is a module of its Linux 6.1.

test_unprivileged_user_can_open_the_fuse_device() {
    [[ $(stat -c %a /dev/fuse) == 666 ]]
    run_as agent sh -c 'exec 3<>/dev/fuse'
    grep -qw fuse /proc/filesystems
}

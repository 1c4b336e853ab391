# shellcheck shell=bash disable=SC2016,SC2154
# The static tarball, on a newer glibc than that of the build and with no C library at all.

# shellcheck source=tests/rig/guest/installation.sh
. /rig/installation.sh

extract_tarball() {
    mkdir -p "$1"
    tar --extract --file /rig/in/ravelin.tar.gz --strip-components 1 --directory "$1"
}

# Runs the other arguments as the agent with root directory $1. A chroot forbids user namespaces.
run_in_root() {
    unshare --mount sh -ec '
        mount --bind "$0" "$0"
        for directory in dev proc; do mount --rbind /$directory "$0/$directory"; done
        cd "$0"
        pivot_root . mnt
        export PATH=/bin HOME=/home
        busybox umount -l /mnt
        cd /work
        exec busybox start-stop-daemon -S -c 1000:1000 -n none -x "$@"' "$1" "$2" -- "${@:3}"
}

test_programs_ignore_nss_modules_of_another_glibc() {
    extract_tarball /opt/ravelin
    start_servers
    # Loading this module kills a static program of Debian 12 with SIGFPE.
    echo 'hosts: files myhostname dns' >/etc/nsswitch.conf
    assert_sandbox_resolves_hostnames run_as agent /opt/ravelin/ravelin run --via userns
    assert_exit_code 0 /opt/ravelin/ravelin chain /rig/in/leaf.pem --allow dns.test --out chain.pem
    cmp chain.pem /rig/in/issuer.pem
}

test_programs_run_without_a_c_library() {
    local root=$PWD/root
    mkdir -p "$root"/{bin,dev,etc,home,mnt,proc,tmp,work}
    extract_tarball "$root/opt"
    cp /usr/bin/busybox "$root/bin"
    start_servers
    cp /etc/{hosts,resolv.conf,passwd,group} "$root/etc"
    chown agent: "$root"/{tmp,work}
    assert_sandbox_resolves_hostnames run_in_root "$root" /opt/ravelin run --via userns
    assert_exit_code 0 run_in_root "$root" /opt/ravelin run --via landlock -- busybox id -u
    assert_output_matches '(^|\s)1000$'
}

# shellcheck shell=bash
# Functions that the scripts share. Sourcing this file changes to the root of the source tree.

set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/../.."
target_directory=$(realpath -m "${CARGO_TARGET_DIR:-target}")
export CARGO_TARGET_DIR=$target_directory
PATH=$PATH:${CARGO_HOME:-$HOME/.cargo}/bin:/usr/sbin:/sbin

die() {
    echo "${0##*/}: $*" >&2
    exit 1
}

as_root() {
    if ((EUID == 0)); then
        "$@"
    else
        command -v sudo >/dev/null || die "root is required and sudo is not installed: run this script as root"
        sudo "$@"
    fi
}

# Runs a command. If it fails, prints its output and exits.
run_quietly() {
    local output
    output=$("$@" 2>&1) || die "$* failed:"$'\n'"$output"
}

# Installs the named Debian packages, except those that an installed package already provides.
ensure_packages() {
    local plan
    command -v apt-get >/dev/null || {
        echo "apt-get was not found. Assuming that these packages are installed: $*" >&2
        return
    }
    if plan=$(apt-get --simulate --no-install-recommends satisfy "$@" 2>&1) &&
        [[ $plan != *$'\nInst '* ]]; then
        return
    fi
    echo "Installing the missing packages among: $*" >&2
    # One unreachable source fails the update, although the others may have every package.
    as_root apt-get -qq update >&2 || true
    run_quietly as_root env DEBIAN_FRONTEND=noninteractive apt-get -o DPkg::Lock::Timeout=300 \
        --yes --no-remove --no-install-recommends satisfy "$@"
}

# Prints the value of key $1 in [workspace.package], such as rust-version.
get_workspace_setting() {
    sed -n "s/^$1 = \"\(.*\)\"$/\1/p" Cargo.toml
}

is_version_at_most() {
    printf '%s\n' "$1" "$2" | sort --version-sort --check=quiet
}

is_rust_version_supported() {
    local installed_version
    installed_version=$(cargo --version 2>/dev/null | cut -d' ' -f2) &&
        is_version_at_most "$(get_workspace_setting rust-version)" "$installed_version"
}

# Installs the prerequisites of `cargo build`. Debian ships a current Rust in its "-web" packages.
ensure_toolchain() {
    ensure_packages ca-certificates gcc libc6-dev libtss2-dev pkg-config
    is_rust_version_supported && return
    ensure_packages cargo-web rustc-web rustfmt-web rust-web-clippy
    PATH=/usr/bin:$PATH
    is_rust_version_supported ||
        die "Ravelin needs Rust $(get_workspace_setting rust-version) or later. Install it with rustup"
}

# The package of CPython's test suite is named for the version of the system's Python.
ensure_cpython_tests() {
    ensure_packages python3
    ensure_packages "libpython$(/usr/bin/python3 -c 'import sysconfig; print(sysconfig.get_python_version())')-testsuite"
}

# ring compiles C even for `cargo check`.
ensure_arm_compiler() {
    ensure_packages gcc-aarch64-linux-gnu libc6-dev-arm64-cross
}

# Prints the name of each program that the packages install.
list_programs() {
    sed -n 's|^ *\["target/release/\([^"/]*\)",.*"755"\],$|\1|p' packaging/Cargo.toml
}

# Builds those programs in release. The arguments are further options for `cargo build`.
# shellcheck disable=SC2120
build_release_programs() {
    local options
    mapfile -t options < <(list_programs | sed 's/^/--bin=/')
    cargo build --locked --release --workspace "${options[@]}" "$@"
}

# Copies the programs from directory $1 to directory $2, where any user can run them: the source
# tree may be in a home directory that other users cannot read.
publish_programs() {
    local program
    install -d -m 755 "$2"
    for program in $(list_programs); do
        install -m 755 "$1/$program" "$2"
    done
}

# Installs cargo-deb. Its debug build compiles in a third of the time, and is fast enough.
ensure_cargo_deb() {
    PATH=$target_directory/tools/bin:$PATH
    [[ -x $target_directory/tools/bin/cargo-deb ]] ||
        run_quietly env -u CARGO_TARGET_DIR CARGO_PROFILE_DEV_DEBUG=false cargo install cargo-deb@3.8.0 \
            --locked --debug --no-default-features --root "$target_directory/tools"
}

# shellcheck shell=sh
# Precedes every script of a git scenario.

# Only Ravelin's own messages remain on stderr.
exec 2>&1
export GIT_AUTHOR_DATE='2020-01-02T03:04:05Z' GIT_COMMITTER_DATE='2020-01-02T03:04:05Z'
export GIT_EDITOR=true GIT_ALLOW_PROTOCOL=file LC_ALL=C TZ=UTC

# Appends the line $2 to the file $1, and commits it.
commit_line() {
    mkdir -p "$(dirname "$1")"
    echo "$2" >>"$1"
    git add "$1"
    git commit -qm "$2"
}

expect_failure() {
    if "$@"; then return 1; else echo "status $?"; fi
}

# Commits, and checks that the author's address is $1.
expect_identity() {
    commit_line identity.txt identity
    test "$(git log -1 --format=%ae)" = "$1"
}

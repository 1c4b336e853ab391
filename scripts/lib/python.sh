# shellcheck shell=bash
# The Python environment that has the agent frameworks, for the tests. Source common.sh first.

# shellcheck disable=SC2154
python_environment=${RAVELIN_PYTHON_ENVIRONMENT:-$target_directory/tools/frameworks}

# Harbor needs Python 3.12, which comes from conda-forge or the system. Without it this fails in CI, and
# otherwise returns 1 after saying that $1 is skipped.
has_recent_python() {
    command -v micromamba >/dev/null || /usr/bin/python3 -c 'import sys; sys.exit(sys.version_info < (3, 12))' && return
    [[ -z ${CI:-} ]] || die "$1 needs micromamba, or Python 3.12 or later"
    echo "Neither micromamba nor Python 3.12 is installed, so $1 is skipped."
    return 1
}

# Creates the environment, unless it has the current requirements.
ensure_python_environment() (
    local requirements=bindings/python/tests/requirements.txt uv=$target_directory/tools/uv
    mkdir -p "$target_directory/tools"
    exec 9>"$target_directory/tools/frameworks.lock"
    flock 9
    cmp -s $requirements "$python_environment/requirements.txt" && exit
    if [[ ! -x $python_environment/bin/python ]] && command -v micromamba >/dev/null; then
        run_quietly micromamba create --yes --prefix "$python_environment" --channel conda-forge python=3.12
    elif [[ ! -x $python_environment/bin/python ]]; then
        /usr/bin/python3 -m venv "$python_environment"
    fi
    [[ -x $uv/bin/uv ]] || run_quietly "$python_environment/bin/python" -m pip install --target "$uv" uv==0.14.1
    run_quietly "$uv/bin/uv" pip install --no-deps --system-certs --cache-dir "$uv/cache" \
        --python "$python_environment/bin/python" --requirements $requirements
    cp $requirements "$python_environment"
    chmod -R a+rX "$python_environment"
)

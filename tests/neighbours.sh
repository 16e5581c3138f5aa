#!/usr/bin/env bash
# Runs the suite beside other servers, Pythons and library versions than the ones CI has.
# It needs micromamba, and keeps what it installs in .neighbours/.
#
#   tests/neighbours.sh [oldest] [newest] [PYTHON_VERSION]...
#
# "oldest" is Python 3.11 with the oldest libraries that pyproject.toml allows, and MySQL 8.0.
# "newest" is Python 3.14 with the newest libraries, PostgreSQL and MySQL.
# Those two are the default. A version, such as 3.13, runs the tests that need no server.
set -euo pipefail
cd "$(dirname "$0")/.."
home=${NEIGHBOURS_HOME:-$PWD/.neighbours}

conda() { # name, package
    [ -d "$home/$1" ] || micromamba create --quiet --yes -p "$home/$1" -c conda-forge "$2" >&2
    echo "$home/$1/bin"
}

suite() { # name, Python version, resolution, options for pytest
    local venv=$home/$1 python uv
    python=$(conda "python-$2" "python=$2")/python
    "$python" -m pip install --quiet uv
    uv=("$python" -m uv --quiet)
    "${uv[@]}" venv --clear --seed --python "$python" "$venv"
    "${uv[@]}" pip compile pyproject.toml --all-extras --python "$python" --resolution "$3" \
        --output-file "$venv/versions.txt"
    "${uv[@]}" pip install --python "$venv" -r "$venv/versions.txt" --group test --editable .
    echo "== $1: $("$venv/bin/python" -V), $(grep -i '^sqlalchemy==' "$venv/versions.txt")"
    "$venv/bin/pytest" -q -n 4 --dist worksteal "${@:4}"
}

run() {
    case $1 in
        oldest)
            QS_TEST_MYSQL=$(conda mysql-8.0 mysql-server=8.0)
            export QS_TEST_MYSQL
            "$QS_TEST_MYSQL/mysqld" -V
            suite oldest 3.11 lowest-direct
            ;;
        newest)
            QS_TEST_POSTGRESQL=$(conda postgresql postgresql)
            QS_TEST_MYSQL=$(conda mysql mysql-server)
            export QS_TEST_POSTGRESQL QS_TEST_MYSQL
            "$QS_TEST_POSTGRESQL/postgres" -V && "$QS_TEST_MYSQL/mysqld" -V
            suite newest 3.14 highest
            ;;
        *) suite "on-$1" "$1" highest -k 'not postgresql and not mysql' ;;
    esac
}

[ $# -gt 0 ] || set -- oldest newest
failed=
set +e # A failing step ends its own neighbour, and the others still run.
for neighbour; do
    (set -e; run "$neighbour")
    [ $? = 0 ] || failed="$failed $neighbour"
done
[ -z "$failed" ] || { echo "These failed:$failed" >&2 && exit 1; }

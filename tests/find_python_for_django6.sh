#!/bin/sh
# Prints a Python of version 3.12 or later: from PATH, from pyenv, or the one that .ci/run installed.
# pyenv puts a name on PATH even for a version that is not selected, so each is tried.
for python in "${PYTHON:-python3}" python3.14 python3.13 python3.12 \
    "$(pyenv root 2>/dev/null || echo ~/.pyenv)"/versions/3.1[2-9]*/bin/python3 \
    .venv/python/bin/python3 .venv/python/*/bin/python3; do
    "$python" -c 'import sys, venv; assert sys.version_info >= (3, 12); print(sys.executable)' \
        2>/dev/null && exit
done
exit 1

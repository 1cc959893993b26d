#!/bin/sh
# Creates a virtual environment on Python 3.11 or 3.12, the only ones that MXNet runs on.
set -u
fits='import ensurepip, sys; sys.exit(sys.version_info[:2] not in ((3, 11), (3, 12)))'
pyenv="${PYENV_ROOT:-$HOME/.pyenv}/versions"
for python in "${PYTHON:-python3}" python3.11 python3.12 "$pyenv"/3.11*/bin/python "$pyenv"/3.12*/bin/python; do
    if "$python" -c "$fits" 2> /dev/null; then
        exec "$python" -m venv "$1"
    fi
done
if command -v uv > /dev/null; then
    exec uv venv --seed --python 3.11 "$1"
fi
cat >&2 <<'TEXT'
MXNet needs Python 3.11 or 3.12 with the venv module, and none was found. Do one of these, and run make again:
  - install uv (pip install uv), which then fetches Python 3.11 by itself;
  - install it from your system's packages (apt install python3.11-venv, or brew install python@3.11);
  - name one that you have: make run PYTHON=/path/to/python3.11
TEXT
exit 1

#!/bin/sh
# Installs the controller into a new environment. Run it from the checkout: install-controller.sh FOLDER
set -eu
uv venv --quiet --no-project --python python3 "$1"
uv pip install --quiet --no-config --python "$1/bin/python" --constraints constraints.txt .

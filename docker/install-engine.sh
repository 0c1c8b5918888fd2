#!/bin/sh
# Installs an engine into a new environment. Run it from the checkout: install-engine.sh FOLDER gpu|cpu|mock
set -eu
pins=orchestrator/backends/local/engines
uv venv --quiet --no-project --python python3 "$1"
uv pip install --quiet --no-config --python "$1/bin/python" -r "$pins/$2.txt" --overrides "$pins/overrides.txt" \
  --constraints "$pins/constraints/$2.txt"

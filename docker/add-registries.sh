#!/bin/sh
# Adds clients of model registries, apart from all other packages. Run it from the checkout:
# add-registries.sh FOLDER [mlflow] [wandb]
set -eu
folder=$1/registries
shift
[ $# -gt 0 ] || exit 0
uv venv --quiet --no-project --python python3 "$folder"
uv pip install --quiet --no-config --python "$folder/bin/python" --constraints constraints.txt \
  $(echo "$@" | sed s/mlflow/mlflow-skinny/)

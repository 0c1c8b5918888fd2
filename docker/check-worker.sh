#!/bin/sh
# Fails a build whose worker could not start, as far as can be told without a GPU: check-worker.sh PYTHON
set -eu
scratch=$(mktemp -d)
TRIMTAB_SKIP_CHECKS=driver TRIMTAB_COMPILE_CACHE=$scratch "$1" -m trimtab_worker.gpu
rm -r "$scratch"

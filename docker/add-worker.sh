#!/bin/sh
# Adds trimtab's worker package to an engine's environment. Run it from the checkout: add-worker.sh PYTHON
set -eu
site=$("$1" -c 'import site; print(site.getsitepackages()[0])')
mkdir -p "$site/trimtab_worker" "$site/orchestrator"
cp -r orchestrator/worker/. "$site/trimtab_worker"
cp -r orchestrator/shared orchestrator/sources "$site/orchestrator"
chmod -R a+rX "$site/trimtab_worker" "$site/orchestrator"

#!/bin/sh
# Adds trimtab's worker package to an engine's environment. Run it from the checkout: add-worker.sh PYTHON
set -eu
package=$("$1" -c 'import site; print(site.getsitepackages()[0])')/trimtab_worker
mkdir -p "$package"
cp -r orchestrator/worker/. "$package"
chmod -R a+rX "$package"

#!/bin/sh
# An engine and the worker package in one step. Run it from the checkout: install-worker.sh FOLDER gpu|cpu|mock
set -eu
sh docker/install-engine.sh "$1" "$2"
sh docker/add-worker.sh "$1/bin/python"

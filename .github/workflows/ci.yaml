name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  all:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0  # a test upgrades from the first release
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Make room for the engines
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet /opt/ghc
      # The cluster and image tests make namespaces and mounts.
      - name: Lint and test
        run: sudo env "PATH=$PATH" CI=true bash .ci/run

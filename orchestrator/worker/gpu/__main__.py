"""Checks this environment and this machine: `python -m trimtab_worker.gpu [--json]`."""

import argparse
import json
import os
import sys
from dataclasses import asdict

from orchestrator.shared.gpu_checks import NAMES

from .checks import SKIP_CHECKS, run_checks

if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="trimtab_worker.gpu", description=f"{SKIP_CHECKS} names checks to leave out.")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    skipped = {name.strip() for name in os.environ.get(SKIP_CHECKS, "").split(",")} - {""}
    if unknown := skipped.difference(NAMES):
        sys.exit(f"{SKIP_CHECKS}: no check is called {min(unknown)!r}; there are {', '.join(NAMES)}")
    findings = run_checks(skipped)
    if options.json:
        print(json.dumps([asdict(seen) for seen in findings]))
    else:
        print(*(f"{seen.verdict:<9}{seen.name}: {seen.detail}" for seen in findings), sep="\n")
    sys.exit(any(seen.verdict == "fail" for seen in findings))

"""Scripts that run in the real engine's environment, beside the worker package."""

import json
import subprocess

from orchestrator.backends.local.programs import copy_worker_package, engine_environment


def engine_settings(python, folder):
    if not (folder / "path").exists():
        copy_worker_package(folder)
    return engine_environment(python, folder, {"LMCACHE_TRACK_USAGE": "false", "VLLM_NO_USAGE_STATS": "1"})


def run_in_engine(python, folder, *arguments):
    """The JSON that the script prints last."""
    command = [python, "-P", *map(str, arguments)]
    run = subprocess.run(command, env=engine_settings(python, folder), capture_output=True, text=True)
    assert run.returncode == 0, run.stdout[-3000:] + run.stderr[-6000:]
    return json.loads(next(line for line in reversed(run.stdout.splitlines()) if line.startswith(("{", "["))))

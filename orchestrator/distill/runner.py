"""Runs a task of `orchestrator.distill.training` in its own environment, and passes on what it tells."""

import json
import shutil
import subprocess
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import orchestrator.distill.training
from orchestrator.backends.local.programs import engine_environment
from orchestrator.distill.training.events import MARK
from orchestrator.errors import InputError, TrimtabError

_PACKAGE = "trimtab_training"
_SETTINGS = {
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "TOKENIZERS_PARALLELISM": "false",
    "OMP_WAIT_POLICY": "PASSIVE",  # threads that spin for each other crawl as soon as another program takes a core
}


def events_of(
    python: Path, task: str, settings: Mapping[str, Any], log: Path, gpus: Sequence[str] = ()
) -> Iterator[dict[str, Any]]:
    """With several `gpus`, each gets a process. They all end when this one does, by the end of their input."""
    launcher = ["-m", "accelerate.commands.launch", "--multi_gpu", f"--num_processes={len(gpus)}"] if gpus[1:] else []
    devices = {"CUDA_VISIBLE_DEVICES": ",".join(gpus)} if gpus else {}
    refusal, last = None, ""
    with tempfile.TemporaryDirectory(prefix="trimtab-") as scratch, log.open("a", buffering=1) as lines:
        shutil.copytree(Path(orchestrator.distill.training.__file__).parent, Path(scratch, "path", _PACKAGE))
        (file := Path(scratch, "settings.json")).write_text(json.dumps(settings, default=str))
        with subprocess.Popen(
            [python, "-P", *launcher, "-m", _PACKAGE, task, file],
            env=engine_environment(python, Path(scratch), _SETTINGS | devices),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        ) as process:
            for line in process.stdout or ():
                if line.startswith(MARK):
                    event = json.loads(line.removeprefix(MARK))
                    refusal = refusal or event.get("refusal")
                    yield event
                elif line.strip():
                    lines.write(line)
                    last = line.strip()[:300]
            process.wait()
    if refusal:
        raise InputError(refusal)
    if process.returncode:
        cause = "it was killed, perhaps for want of memory" if process.returncode == -9 else last
        raise TrimtabError(f"Training failed: {cause}. {log} says more.")

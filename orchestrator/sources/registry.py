"""Sources in a model registry: `wandb://ENTITY/PROJECT/NAME:ALIAS`, and MLflow's `models:/NAME@ALIAS`.

Their clients run in a process of their own: they take their settings from the environment, and retry for minutes.
"""

import hashlib
import json
import os
import shutil
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from orchestrator.shared.source_names import WANDB, SourceError, is_alias

_SERVERS = ("WANDB_BASE_URL", "MLFLOW_REGISTRY_URI", "MLFLOW_TRACKING_URI")
_QUIET = {"WANDB_SILENT": "true", "WANDB_ERROR_REPORTING": "false", "MLFLOW_DISABLE_TELEMETRY": "true"}
_CLIENTS = Path(__file__).with_name("registry_clients.py")
_IMAGES_PYTHON = Path(sys.prefix, "registries/bin/python")
_PIN_TIMEOUT_S = 60


def pin(source: str, settings: Mapping[str, str]) -> str:
    """The source with the version that its alias means now."""
    return str(ask(source, "pin", settings, _PIN_TIMEOUT_S)) if is_alias(source) else source


def fetch_folder(source: str, cache: Path, configs: tuple[str, ...], settings: Mapping[str, str]) -> Path:
    """The topmost of its folders that has one of `configs`. A version never changes, so it is fetched once."""
    from filelock import FileLock

    source = pin(source, settings)
    servers = [settings.get(name, os.environ.get(name)) for name in _SERVERS]
    folder = cache / hashlib.sha256(repr((source, servers)).encode()).hexdigest()[:16]
    with FileLock(folder.with_suffix(".lock"), mode=0o666):
        if not folder.exists():
            shutil.rmtree(draft := folder.with_suffix(".draft"), ignore_errors=True)
            ask(source, "fetch", settings, folder=str(draft))
            for tokenizer in draft.glob("components/tokenizer") if (draft / "model").is_dir() else ():
                shutil.copytree(tokenizer, draft / "model", dirs_exist_ok=True)  # as MLflow logs `transformers`
            draft.rename(folder)
    if not (found := sorted((len(path.parts), path.parent) for name in configs for path in folder.rglob(name))):
        raise SourceError(f"{source} has none of {', '.join(configs)}")
    return found[0][1]


def ask(uri: str, action: str, settings: Mapping[str, str], timeout_s: float | None = None, **arguments: Any) -> Any:
    """`settings` win over this process's own environment."""
    registry = "wandb" if uri.startswith(WANDB) else "mlflow"
    python = _IMAGES_PYTHON if _IMAGES_PYTHON.exists() else sys.executable
    try:
        run = subprocess.run(
            [python, "-P", _CLIENTS, registry, action],
            input=json.dumps({"uri": uri, **arguments}),
            env={**_QUIET, **os.environ, **settings},
            capture_output=True,
            text=True,
            timeout=timeout_s,
        )
    except subprocess.TimeoutExpired:
        raise SourceError(f"{uri}: the registry did not answer within {timeout_s} s") from None
    if run.returncode:
        raise SourceError(
            f"{uri}: {(run.stdout.strip() or run.stderr.strip() or 'its client was killed').splitlines()[-1]}"
        )
    return json.loads(run.stdout)

"""A model's files, on this machine."""

from collections.abc import Callable
from pathlib import Path

import httpx

from orchestrator.errors import InputError
from orchestrator.spec.choices import EngineKind
from orchestrator.spec.model import Model
from orchestrator.worker.download import download


def model_folder(name: str, model: Model, say: Callable[[str], None]) -> Path:
    folder = model.folder or _download(name, model, say)
    if not (folder / "config.json").is_file():
        problem = "has no config.json" if folder.is_dir() else "does not exist"
        raise InputError(f"models.{name}.source: {folder} {problem}; name a model's folder or a hub id")
    return folder


def _download(name: str, model: Model, say: Callable[[str], None]) -> Path:
    mock = model.engine.kind is EngineKind.MOCK
    say(f"Fetching {'the tokenizer of ' if mock else ''}{model.source}")
    try:
        return Path(download(model.source, with_weights=not mock))
    except (OSError, ValueError, httpx.HTTPError) as error:
        cause = str(error).strip().partition("\n")[0][:200]
        raise InputError(
            f"models.{name}.source: {model.source} is not a folder, and the hub did not give it ({cause}). "
            "Check the name; a gated model needs HF_TOKEN."
        ) from None

"""A model's files, on this machine."""

from collections.abc import Callable
from pathlib import Path

import httpx

from orchestrator.errors import InputError
from orchestrator.spec.choices import EngineKind
from orchestrator.spec.model import Model
from orchestrator.worker.download import download


def model_folder(name: str, model: Model, say: Callable[[str], None]) -> Path:
    source = model.loaded_source
    place = f"models.{name}.{'source' if source == model.source else 'simulated.tokenizer'}"
    folder = Path(source) if source.startswith("/") else _download(place, source, model.engine.kind, say)
    if not (folder / "config.json").is_file():
        problem = "has no config.json" if folder.is_dir() else "does not exist"
        raise InputError(f"{place}: {folder} {problem}; name a model's folder or a hub id")
    return folder


def _download(place: str, hub_id: str, kind: EngineKind, say: Callable[[str], None]) -> Path:
    is_mock = kind is EngineKind.MOCK
    say(f"Fetching {'the tokenizer of ' if is_mock else ''}{hub_id}")
    try:
        return Path(download(hub_id, with_weights=not is_mock))
    except (OSError, ValueError, httpx.HTTPError) as error:
        cause = str(error).strip().partition("\n")[0][:200]
        raise InputError(
            f"{place}: {hub_id} is not a folder, and the hub did not give it ({cause}). "
            f"Check the name; a gated model needs HF_TOKEN{', or on mock simulated.tokenizer' if is_mock else ''}."
        ) from None

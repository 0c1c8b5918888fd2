"""A model's files, on this machine. They are fetched once, so every worker loads the same, whatever the hub does."""

from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path

import httpx
from platformdirs import user_cache_path

from orchestrator.errors import InputError
from orchestrator.shared.source_names import MOCK_TOKENIZER, SourceError, is_alias, is_on_hub
from orchestrator.sources.hub import has_tokenizer
from orchestrator.sources.mock_tokenizer import write_tokenizer
from orchestrator.sources.resolve import fetch, pin
from orchestrator.spec.choices import EngineKind
from orchestrator.spec.model import Model


def versions_of(name: str, model: Model) -> dict[str, str]:
    """Of its registries' aliases. An edit of what its workers load, or of their engine, asks again."""
    aliases = filter(is_alias, model.sources())
    revision = name, tuple(model.sources()), model.engine.model_dump_json()
    try:
        return {alias: _pinned(alias, tuple(model.engine.env.items()), revision) for alias in aliases}
    except SourceError as error:
        raise InputError(f"models.{name}: {error}") from None


@cache
def _pinned(alias: str, env: tuple[tuple[str, str], ...], revision: object) -> str:
    return pin(alias, dict(env))


def model_folder(name: str, model: Model, say: Callable[[str], None]) -> Path:
    source, is_mock = model.loaded_source, model.engine.kind is EngineKind.MOCK
    if source != MOCK_TOKENIZER:
        place = f"models.{name}.{'source' if source == model.source else 'simulated.tokenizer'}"
        folder = _with_config(
            place, Path(source) if source.startswith("/") else _of_model(name, place, source, model, say)
        )
        if not is_mock or model.simulated.tokenizer or has_tokenizer(folder):
            return folder
    return write_tokenizer(user_cache_path("trimtab"))


def with_local_parts(name: str, model: Model, say: Callable[[str], None]) -> Model:
    """The model, with folders in place of its adapters' and projectors' other sources."""
    folders = {
        source: str(_of_model(name, f"models.{name}.{key}", source, model, say))
        for key, source in model.part_sources().items()
        if not source.startswith("/")
    }
    return model.with_part_sources(folders)


def folder_of_source(flag: str, source: str, say: Callable[[str], None]) -> Path:
    """Of a model that a command's flag names."""
    is_folder = source.startswith((".", "/")) or Path(source).is_dir()
    return _with_config(flag, Path(source).absolute() if is_folder else _download(flag, source, True, {}, say))


def _with_config(place: str, folder: Path) -> Path:
    if not (folder / "config.json").is_file():
        problem = "has no config.json" if folder.is_dir() else "does not exist"
        raise InputError(f"{place}: {folder} {problem}; name a model's folder or a hub id")
    return folder


def _of_model(name: str, place: str, source: str, model: Model, say: Callable[[str], None]) -> Path:
    source = versions_of(name, model).get(source, source)
    return _download(place, source, model.engine.kind is not EngineKind.MOCK, model.engine.env, say)


def _download(place: str, source: str, with_weights: bool, env: Mapping[str, str], say: Callable[[str], None]) -> Path:
    try:
        return _fetched(source, with_weights, tuple(env.items()), say)
    except (OSError, ValueError, httpx.HTTPError) as error:
        if not is_on_hub(source):
            raise InputError(f"{place}: {error}") from None
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        raise InputError(
            f"{place}: {source} is not a folder, and {cause}. Check the name; a gated model needs HF_TOKEN."
        ) from None


@cache  # or an unrelated edit of the spec would pick up a later commit, and replace the workers
def _fetched(source: str, with_weights: bool, env: tuple[tuple[str, str], ...], say: Callable[[str], None]) -> Path:
    say(f"Fetching {'' if with_weights else 'the tokenizer of '}{source}")
    return fetch(source, dict(env), with_weights=with_weights)

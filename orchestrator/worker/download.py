"""Fetches a model from the hub. Dynamo's own downloader fails behind some mirrors."""

from pathlib import Path

from huggingface_hub import snapshot_download

_DESCRIPTION = ["*.json", "*.txt", "*.jinja", "*.model", "*.tiktoken"]
_WEIGHTS = ["*.safetensors", "*.py"]
_OTHER_FORMATS = ["onnx/*", "original/*", "consolidated*"]


def split_commit(source: str) -> tuple[str, str | None]:
    """`ID@COMMIT` as the hub id and the commit, if it names one. A folder is left whole: its name may hold an `@`."""
    if source.startswith(("/", ".", "~")):
        return source, None
    hub_id, _, commit = source.partition("@")
    return hub_id, commit or None


def download(source: str, *, with_weights: bool) -> str:
    hub_id, commit = split_commit(source)
    patterns = _DESCRIPTION + _WEIGHTS if with_weights else _DESCRIPTION
    return str(snapshot_download(hub_id, revision=commit, allow_patterns=patterns, ignore_patterns=_OTHER_FORMATS))


def folder_of(source: str) -> Path:
    """Of an adapter or a projector, which the spec names by its folder or its hub id."""
    return Path(source if source.startswith("/") else download(source, with_weights=True))

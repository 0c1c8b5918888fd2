"""Fetches a model from the hub. Dynamo's own downloader fails behind some mirrors."""

from pathlib import Path

from huggingface_hub import snapshot_download

_DESCRIPTION = ["*.json", "*.txt", "*.jinja", "*.model", "*.tiktoken"]
_WEIGHTS = ["*.safetensors", "*.py"]
_OTHER_FORMATS = ["onnx/*", "original/*", "consolidated*"]


def download(hub_id: str, *, with_weights: bool) -> str:
    patterns = _DESCRIPTION + _WEIGHTS if with_weights else _DESCRIPTION
    return str(snapshot_download(hub_id, allow_patterns=patterns, ignore_patterns=_OTHER_FORMATS))


def folder_of(source: str) -> Path:
    """Of an adapter or a projector, which the spec names by its folder or its hub id."""
    return Path(source if source.startswith("/") else download(source, with_weights=True))

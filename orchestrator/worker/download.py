"""Fetches a model from the hub. Dynamo's own downloader fails behind some mirrors."""

from huggingface_hub import snapshot_download

_DESCRIPTION = ["*.json", "*.txt", "*.jinja", "*.model", "*.tiktoken"]
_WEIGHTS = ["*.safetensors", "*.py"]
_OTHER_FORMATS = ["onnx/*", "original/*", "consolidated*"]


def download(hub_id: str, *, with_weights: bool) -> str:
    patterns = _DESCRIPTION + _WEIGHTS if with_weights else _DESCRIPTION
    return str(snapshot_download(hub_id, allow_patterns=patterns, ignore_patterns=_OTHER_FORMATS))

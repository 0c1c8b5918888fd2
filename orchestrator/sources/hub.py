"""Fetches one commit of a repository on the Hugging Face hub, also from a mirror or from the cache alone.

Dynamo's own downloader fails behind some mirrors.
"""

import json
from contextlib import suppress
from pathlib import Path

from huggingface_hub import (
    constants,
    get_hf_file_metadata,
    hf_hub_download,
    hf_hub_url,
    snapshot_download,
)
from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError, RemoteEntryNotFoundError

from orchestrator.shared.source_names import SourceError, split_commit

DESCRIPTION = ["*.json", "*.txt", "*.jinja", "*.model", "*.tiktoken"]
WEIGHTS = ["*.safetensors", "*.py"]
OTHER_FORMATS = ["onnx/*", "original/*", "consolidated*"]
CONFIGS = ("config.json", "adapter_config.json", "projector.json")  # of a model, an adapter and a projector
_USUAL_WEIGHTS = ["model.safetensors", "adapter_model.safetensors", "projector.safetensors"]
_INDEX = "model.safetensors.index.json"
_TOKENIZERS = ("tokenizer.json", "tokenizer.model", "tiktoken.model", "vocab.json")
_USUAL_DESCRIPTION = (
    *CONFIGS,
    *("generation_config.json", "hf_quant_config.json", "quantize_config.json", _INDEX),
    *("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json"),
    *("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "merges.txt"),
    *("chat_template.jinja", "chat_template.json", *_TOKENIZERS),
)


class HubError(SourceError):
    """The user may have meant a folder, or may lack a token."""


def pin(source: str, timeout_s: float, endpoint: str | None = None, token: str | None = None) -> str:
    """The source as `ID@COMMIT`, with the commit that it means now."""
    hub_id, revision = split_commit(source)
    return f"{hub_id}@{_find_config(hub_id, revision, timeout_s, endpoint, token)[1]}"


def fetch_folder(source: str, patterns: list[str], with_weights: bool) -> str:
    hub_id, revision = split_commit(source)
    try:
        config, _ = _find_config(hub_id, revision, constants.HF_HUB_ETAG_TIMEOUT)
    except HubError as error:
        if folder := _cached(hub_id, revision, patterns, with_weights):
            return str(folder)
        raise HubError(f"the hub did not give {source}, and its files are not all in the cache: {error}") from None
    # This also notes the branch's commit in the cache, for a day on which the hub is out of reach.
    folder = Path(hf_hub_download(hub_id, config, revision=revision)).parent
    try:
        snapshot_download(hub_id, revision=folder.name, allow_patterns=patterns, ignore_patterns=OTHER_FORMATS)
    except HfHubHTTPError as error:  # some mirrors serve files, but cannot list them
        _fetch_by_name(hub_id, folder, with_weights)
        if not _is_whole(folder, with_weights):
            raise HubError(f"the hub did not list {source}, and it lacks the usual files: {_cause(error)}") from None
    return str(folder)


def has_tokenizer(folder: Path) -> bool:
    return any((folder / name).is_file() for name in _TOKENIZERS) or any(folder.glob("*.tiktoken"))


def _find_config(
    hub_id: str, revision: str | None, timeout_s: float, endpoint: str | None = None, token: str | None = None
) -> tuple[str, str]:
    """Its name and its commit. This asks once, where a download would go on trying for half a minute."""
    for name in CONFIGS:
        try:
            url = hf_hub_url(hub_id, name, revision=revision, endpoint=endpoint)
            commit = get_hf_file_metadata(url, token=token, timeout=timeout_s, endpoint=endpoint).commit_hash
        except RemoteEntryNotFoundError:
            continue
        except Exception as error:  # the hub's client lets those of its HTTP library through, which differs by version
            raise HubError(_cause(error)) from None
        if not commit:
            raise HubError(f"the answer from {url} names no commit")
        return name, commit
    raise HubError(f"it has none of {', '.join(CONFIGS)}")


def _cached(hub_id: str, revision: str | None, patterns: list[str], with_weights: bool) -> Path | None:
    with suppress(LocalEntryNotFoundError):
        found = snapshot_download(
            hub_id, revision=revision, allow_patterns=patterns, ignore_patterns=OTHER_FORMATS, local_files_only=True
        )
        return Path(found) if _is_whole(Path(found), with_weights) else None
    return None


def _fetch_by_name(hub_id: str, folder: Path, with_weights: bool) -> None:
    def fetch(name: str) -> None:
        with suppress(RemoteEntryNotFoundError):
            hf_hub_download(hub_id, name, revision=folder.name)

    # What `_is_whole` looks for comes last, so that a download that was cut short is not taken for whole.
    for name in _USUAL_DESCRIPTION:
        fetch(name)
    for name in (_shards(folder) or _USUAL_WEIGHTS) if with_weights else ():
        fetch(name)


def _shards(folder: Path) -> list[str]:
    index = folder / _INDEX
    return sorted(set(json.loads(index.read_bytes())["weight_map"].values())) if index.is_file() else []


def _is_whole(folder: Path, with_weights: bool) -> bool:
    if not with_weights:
        return has_tokenizer(folder)
    return any(folder.glob("*.safetensors")) and all((folder / shard).is_file() for shard in _shards(folder))


def _cause(error: Exception) -> str:
    return " ".join(str(error).split())[:300] or type(error).__name__

"""The one way from a source to its files, for `up`, the controller and the workers alike.

`pin` gives a name that will mean the same files tomorrow, so that all workers of a revision load the same model.
`fetch` gives the folder with those files. Both raise a `SourceError`.
"""

import time
from collections.abc import Mapping
from fnmatch import fnmatch
from pathlib import Path

from huggingface_hub import cached_assets_path

from orchestrator.shared.source_names import MOCK_TOKENIZER, S3, is_alias, is_hub_branch, is_in_registry
from orchestrator.sources import hub, registry, s3
from orchestrator.sources.mock_tokenizer import write_tokenizer

_HUB_TIMEOUT_S = 3  # the controller's tick waits for it
_CLOCK_SKEW_S = 1  # a store's clock may be a little ahead of ours, and what was uploaded just before must count
Settings = Mapping[str, str]  # environment variables, which win over this process's own


def pin(source: str, settings: Settings) -> str:
    """With the hub's commit, the registry's version, or the present moment of an S3 folder. Others stay as they are."""
    if is_alias(source):
        return registry.pin(source, settings)
    if source.startswith(S3):
        return s3.pin(source, time.time() + _CLOCK_SKEW_S)
    # Offline workers have only their cache, which may lack the hub's newest commit.
    if is_hub_branch(source) and settings.get("HF_HUB_OFFLINE", "").upper() not in ("1", "ON", "YES", "TRUE"):
        return hub.pin(source, _HUB_TIMEOUT_S, settings.get("HF_ENDPOINT"), settings.get("HF_TOKEN"))
    return source


def fetch(source: str, settings: Settings | None = None, *, with_weights: bool = True) -> Path:
    """Without the weights, it has the configuration and the tokenizer."""
    if source.startswith("/"):
        return Path(source)
    if source == MOCK_TOKENIZER:
        return write_tokenizer(cached_assets_path("trimtab"))
    if is_in_registry(source):
        return registry.fetch_folder(source, cached_assets_path("trimtab", "registry"), hub.CONFIGS, settings or {})
    patterns = hub.DESCRIPTION + hub.WEIGHTS if with_weights else hub.DESCRIPTION
    if not source.startswith(S3):
        return Path(hub.fetch_folder(source, patterns, with_weights))

    def is_wanted(name: str) -> bool:
        return any(fnmatch(name, one) for one in patterns) and not any(fnmatch(name, one) for one in hub.OTHER_FORMATS)

    return s3.fetch_folder(source, cached_assets_path("trimtab", "s3"), is_wanted, settings or {})

"""Tells what kind of source a spec names, from its spelling alone. `orchestrator.sources` fetches each kind."""

import re

S3, WANDB, MLFLOW = "s3://", "wandb://", "models:/"
MOCK_TOKENIZER = "trimtab:mock-tokenizer"  # a source that is made, not fetched; no hub id has a colon
REGISTRY_FORMS = {WANDB: "wandb://ENTITY/PROJECT/NAME:ALIAS", MLFLOW: "models:/NAME@ALIAS or models:/NAME/VERSION"}
_WELL_FORMED = re.compile(r"wandb://[^/:]+/[^/:]+/[^/:]+:[^/:]+|models:/[^/@]+[@/][^/@]+")
_VERSIONED = re.compile(r"wandb://.+:v\d+|models:/.+/\d+")


class SourceError(OSError):
    """Says in one line why the hub, a store or a registry did not give or take something."""


def is_in_registry(source: str) -> bool:
    return source.startswith((WANDB, MLFLOW))


def is_well_formed(source: str) -> bool:
    """Of a source in a registry."""
    return bool(_WELL_FORMED.fullmatch(source))


def is_alias(source: str) -> bool:
    return is_in_registry(source) and not _VERSIONED.fullmatch(source)


def is_on_hub(source: str) -> bool:
    return not source.startswith(("/", S3, WANDB, MLFLOW)) and source != MOCK_TOKENIZER


def is_hub_branch(source: str) -> bool:
    """Whether it may mean other files tomorrow: a hub id alone, or with a branch or a tag."""
    return is_on_hub(source) and not re.fullmatch("[0-9a-f]{40}", split_commit(source)[1] or "")


def split_commit(source: str) -> tuple[str, str | None]:
    """`ID@COMMIT` as the hub id and the commit, if it names one. A folder is left whole: its name may hold an `@`."""
    if source.startswith(("/", ".", "~")):
        return source, None
    hub_id, _, commit = source.partition("@")
    return hub_id, commit or None

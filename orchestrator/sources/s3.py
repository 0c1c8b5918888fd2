"""Fetches a folder from an S3-compatible store. Credentials and the endpoint come from AWS's usual variables."""

import hashlib
import shutil
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple

from orchestrator.shared.source_names import S3, SourceError

_AS_OF = "?as-of="
_FILES_AT_ONCE = 4
_PARTS_AT_ONCE = 10  # boto3's own, for each file


class _Object(NamedTuple):
    tag: str
    version: str | None = None  # if it is not the newest


def pin(source: str, now_s: float) -> str:
    """The source as it is now. The controller needs no access to the store for this."""
    return f"{source}{_AS_OF}{now_s:.3f}"


def read_file(source: str, name: str, settings: Mapping[str, str], timeout_s: float) -> bytes:
    """One short attempt."""
    bucket, prefix = _split(source)
    quick = {"connect_timeout": timeout_s, "read_timeout": timeout_s, "retries": {"total_max_attempts": 1}}
    with _client(source, settings, **quick) as client:
        return bytes(client.get_object(Bucket=bucket, Key=prefix + name)["Body"].read())


def fetch_folder(source: str, cache: Path, is_wanted: Callable[[str], bool], settings: Mapping[str, str]) -> Path:
    """The copy is named after the objects' ETags, so that a shared cache never mixes two versions of a model."""
    from filelock import FileLock

    bucket, prefix = _split(source)
    with _client(source, settings, max_pool_connections=_FILES_AT_ONCE * _PARTS_AT_ONCE) as client:
        listed = _list(client, source, is_wanted)
        if not (wanted := list(filter(is_wanted, listed))):
            raise SourceError(f"{source} holds none of a model's files; name the folder that has its config.json")
        tags = sorted((name, found.tag) for name, found in listed.items())
        folder = cache / hashlib.sha256(repr((source.partition(_AS_OF)[0], tags)).encode()).hexdigest()[:16]

        def fetch(name: str) -> None:
            if not (folder / name).exists():  # boto3 gives a file its name only when it is whole
                version = {"VersionId": listed[name].version} if listed[name].version else None
                client.download_file(bucket, prefix + name, str(folder / name), version)

        with FileLock(folder.with_suffix(".lock"), mode=0o666), ThreadPoolExecutor(_FILES_AT_ONCE) as threads:
            is_whole = all((folder / name).exists() for name in wanted)
            folder.mkdir(exist_ok=True)
            list(threads.map(fetch, wanted))
            if not is_whole and _list(client, source, is_wanted) != listed:
                shutil.rmtree(folder)
                raise SourceError(f"{source} changed while it was fetched; give each version a folder of its own")
    return folder


def _split(source: str) -> tuple[str, str]:
    bucket, _, path = source.removeprefix(S3).partition(_AS_OF)[0].partition("/")
    return bucket, f"{path.rstrip('/')}/" if path.rstrip("/") else ""


def _list(client: Any, source: str, is_wanted: Callable[[str], bool]) -> dict[str, _Object]:
    """Subfolders are left out: a trainer keeps its checkpoints there."""
    from botocore.exceptions import ClientError

    (bucket, prefix), (folder, _, as_of) = _split(source), source.partition(_AS_OF)

    def entries(operation: str, *kinds: str) -> list[tuple[str, Any]]:
        pages = client.get_paginator(operation).paginate(Bucket=bucket, Prefix=prefix, Delimiter="/")
        found = (entry for page in pages for kind in kinds for entry in page.get(kind, ()))
        return [(name, entry) for entry in found if "/" not in (name := entry["Key"].removeprefix(prefix))]

    newest = entries("list_objects_v2", "Contents")
    moment = datetime.fromtimestamp(float(as_of), UTC) if as_of else None
    if not moment or all(entry["LastModified"] <= moment for name, entry in newest if is_wanted(name)):
        return {name: _Object(entry["ETag"]) for name, entry in newest}
    history: list[tuple[str, Any]] = []
    with suppress(ClientError):  # the right to list versions is one of its own
        history = entries("list_object_versions", "Versions", "DeleteMarkers")
    history.sort(key=lambda found: found[1]["LastModified"])
    # Without versioning, a file that was written over has left no trace.
    if not history or any(e.get("VersionId", "null") == "null" and e["LastModified"] > moment for _, e in history):
        raise SourceError(
            f"{folder} has changed since this revision began, and its other workers have the files from before. "
            "Give each version a folder of its own, or turn on the bucket's versioning"
        )
    then = {name: entry for name, entry in history if entry["LastModified"] <= moment}
    return {name: _Object(entry["ETag"], entry["VersionId"]) for name, entry in then.items() if "ETag" in entry}


@contextmanager
def _client(source: str, settings: Mapping[str, str], **options: Any) -> Iterator[Any]:
    """`settings` win over this process's own environment."""
    import boto3
    from botocore.config import Config
    from botocore.exceptions import BotoCoreError, ClientError

    try:
        yield boto3.Session().client(
            "s3",
            endpoint_url=settings.get("AWS_ENDPOINT_URL_S3") or settings.get("AWS_ENDPOINT_URL"),
            region_name=settings.get("AWS_DEFAULT_REGION"),
            aws_access_key_id=settings.get("AWS_ACCESS_KEY_ID"),
            aws_secret_access_key=settings.get("AWS_SECRET_ACCESS_KEY"),
            aws_session_token=settings.get("AWS_SESSION_TOKEN"),
            config=Config(**options),
        )
    except (BotoCoreError, ClientError, boto3.exceptions.Boto3Error, ValueError) as error:
        raise SourceError(f"the store did not give {source}: {error}") from None

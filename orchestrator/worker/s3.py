"""Fetches a folder from an S3-compatible store. Credentials and the endpoint come from AWS's usual variables."""

import hashlib
import shutil
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

SCHEME = "s3://"
_FILES_AT_ONCE = 4
_PARTS_AT_ONCE = 10  # boto3's own, for each file


class StoreError(OSError):
    """Says in one line why the store did not give something."""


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
        listed = _list(client, bucket, prefix)
        if not (wanted := list(filter(is_wanted, listed))):
            raise StoreError(f"{source} holds none of a model's files; name the folder that has its config.json")
        folder = cache / hashlib.sha256(repr((source, sorted(listed.items()))).encode()).hexdigest()[:16]

        def fetch(name: str) -> None:
            if not (folder / name).exists():  # boto3 gives a file its name only when it is whole
                client.download_file(bucket, prefix + name, str(folder / name))

        with FileLock(folder.with_suffix(".lock"), mode=0o666), ThreadPoolExecutor(_FILES_AT_ONCE) as threads:
            is_whole = all((folder / name).exists() for name in wanted)
            folder.mkdir(exist_ok=True)
            list(threads.map(fetch, wanted))
            if not is_whole and _list(client, bucket, prefix) != listed:
                shutil.rmtree(folder)
                raise StoreError(f"{source} changed while it was fetched; give each version a folder of its own")
    return folder


def _split(source: str) -> tuple[str, str]:
    bucket, _, path = source.removeprefix(SCHEME).partition("/")
    return bucket, f"{path.rstrip('/')}/" if path.rstrip("/") else ""


def _list(client: Any, bucket: str, prefix: str) -> dict[str, str]:
    """Each file's ETag. Subfolders are left out: a trainer keeps its checkpoints there."""
    pages = client.get_paginator("list_objects_v2").paginate(Bucket=bucket, Prefix=prefix, Delimiter="/")
    found = {entry["Key"].removeprefix(prefix): entry["ETag"] for page in pages for entry in page.get("Contents", ())}
    return {name: tag for name, tag in found.items() if "/" not in name}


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
        raise StoreError(f"the store did not give {source}: {error}") from None

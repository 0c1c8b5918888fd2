"""Sends every row that is not done, as fast as the pacer allows."""

import asyncio
import hashlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import aiohttp

from orchestrator.batch.journal import Journal
from orchestrator.batch.pacing import Pacer
from orchestrator.batch.rows import Row, Survey, fingerprint, read_rows
from orchestrator.batch.schema import AnswerSchema
from orchestrator.batch.sender import Sender
from orchestrator.errors import InputError, TrimtabError
from orchestrator.traffic.endpoint import api_headers

# The first sends a request to the batch frontend, and the second to the back of a router's queue.
_LOW_PRIORITY = {"x-batch": "1", "x-dynamo-meta-policy-class": "batch"}
_SILENCE_S = 900
_ENDPOINTS_FAULT = ("no_answer", "http_401", "http_403", "http_502", "http_503")
_MAX_FAILURES_IN_A_ROW = 4


@dataclass(frozen=True)
class Job:
    root: str
    input: Path
    survey: Survey
    schema: AnswerSchema | None
    attempts: int


async def run_job(job: Job, journal: Journal, pacer: Pacer, say: Callable[[str], None]) -> None:
    running, failures, freed = 0, 0, asyncio.Event()
    timeout = aiohttp.ClientTimeout(sock_connect=30, sock_read=_SILENCE_S)
    connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=4)

    async def send(row: Row) -> None:
        nonlocal running, failures
        journal.write(result := await sender.result_of(row))
        running, failures = running - 1, failures + 1 if (result["error"] or {}).get("code") in _ENDPOINTS_FAULT else 0
        freed.set()
        # Or it would fail the whole file, row by row.
        if result["error"] and (failures >= _MAX_FAILURES_IN_A_ROW or sender.unserved.keys() == job.survey.targets):
            raise TrimtabError(
                f"The endpoint does not serve: {result['error']['message']}\nRun the same command again to go on."
            )

    written, read = _version(job.input), 0
    try:
        async with (
            aiohttp.ClientSession(
                connector=connector, timeout=timeout, headers=api_headers() | _LOW_PRIORITY
            ) as session,
            asyncio.TaskGroup() as tasks,
        ):
            sender = Sender(session, job.root, pacer, job.schema, job.attempts, say)
            for row in _unchanged_rows(job):
                read += 1
                if fingerprint(row.custom_id) in journal.done_before:
                    continue
                while running >= pacer.limit:
                    freed.clear()
                    await freed.wait()
                running += 1
                tasks.create_task(send(row))
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
    if read == job.survey.rows and _version(job.input) != written:  # a row that was sent already may differ now
        read = sum(1 for _ in _unchanged_rows(job))
    if read != job.survey.rows:
        raise TrimtabError(f"{job.input} was changed while the job ran; restore it, and run the same command again")


def _unchanged_rows(job: Job) -> Iterator[Row]:
    """They end early at one that is not as it was checked, or if there are more than there were."""
    with suppress(InputError):
        rows = (row for _, row in read_rows(job.input, hashlib.sha256()))
        for count, (checksum, row) in enumerate(zip(job.survey.checksums, rows, strict=False), 1):
            if row.checksum != checksum or (count == job.survey.rows and next(rows, None)):
                return
            yield row


def _version(path: Path) -> object:
    with suppress(OSError):
        return (seen := path.stat()).st_ino, seen.st_size, seen.st_ctime_ns
    return None

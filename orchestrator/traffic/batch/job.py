"""Sends every row that is not done, as fast as the pacer allows."""

import asyncio
import hashlib
from dataclasses import dataclass
from pathlib import Path

import aiohttp

from orchestrator.errors import TrimtabError
from orchestrator.traffic.batch.journal import Journal
from orchestrator.traffic.batch.pacing import Pacer
from orchestrator.traffic.batch.rows import Row, fingerprint, read_rows
from orchestrator.traffic.batch.schema import AnswerSchema
from orchestrator.traffic.batch.sender import Sender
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
    input_digest: str
    schema: AnswerSchema | None
    attempts: int


async def run_job(job: Job, journal: Journal, pacer: Pacer) -> None:
    running, failures, freed, digest = 0, 0, asyncio.Event(), hashlib.sha256()
    timeout = aiohttp.ClientTimeout(sock_connect=30, sock_read=_SILENCE_S)
    connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=4)

    async def send(row: Row) -> None:
        nonlocal running, failures
        journal.write(result := await sender.result_of(row))
        running, failures = running - 1, failures + 1 if (result["error"] or {}).get("code") in _ENDPOINTS_FAULT else 0
        freed.set()
        if failures >= _MAX_FAILURES_IN_A_ROW:  # or it would fail the whole file, row by row
            raise TrimtabError(
                f"The endpoint does not serve: {result['error']['message']}\nRun the same command again to go on."
            )

    try:
        async with (
            aiohttp.ClientSession(
                connector=connector, timeout=timeout, headers=api_headers() | _LOW_PRIORITY
            ) as session,
            asyncio.TaskGroup() as tasks,
        ):
            sender, written = Sender(session, job.root, pacer, job.schema, job.attempts), job.input.stat().st_mtime_ns
            for _, row in read_rows(job.input, digest):
                if fingerprint(row.custom_id) in journal.done_before:
                    continue
                while running >= pacer.limit:
                    freed.clear()
                    await freed.wait()
                if job.input.stat().st_mtime_ns != written:
                    break
                running += 1
                tasks.create_task(send(row))
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
    if digest.hexdigest() != job.input_digest:
        raise TrimtabError(f"{job.input} was changed while the job ran; restore it, and run the same command again")

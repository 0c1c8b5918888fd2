"""Supervises one process: starts it, waits until it is ready, restarts it with back-off, drains it, keeps its log."""

import asyncio
import os
import re
import shutil
import signal
import subprocess
import time
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path

from orchestrator.backends.local.reaper import Reaper, destroy_group, shared_memory_of
from orchestrator.errors import TrimtabError

_MAX_BYTES = 10_000_000
_TAIL_BYTES = 200_000
_MAX_CAUSE = 500
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_EXCEPTION = re.compile(r"\b(?:\w+\.)*\w*(?:Error|Exception): \S.*|\berror: \S.*")
# The outer process repeats these after the real cause, which its engine has logged.
_ECHOES = ("See root cause above", "Engine core initialization failed", "WorkerProc initialization failed")
_HARMLESS = re.compile(r"\b(?:WARN|WARNING|INFO|DEBUG)\b")
_POLL_S = 0.2
_PULSE_S, _FROZEN_S = 3, 20
_FROZEN = f"has not answered for {_FROZEN_S} s, and is killed"
_WORTH_TELLING_S = 0.5
_FIRST_BACKOFF_S = 1.0
_MAX_BACKOFF_S = 60.0
_HEALTHY_AFTER_S = 60.0  # a process that served this long starts again without the delays of earlier crashes


def rotate(log: Path) -> bool:
    """By a copy, since the process writes to the file itself, and so never waits for the supervisor."""
    with suppress(OSError):
        if log.stat().st_size > _MAX_BYTES:
            with suppress(OSError):  # on a full disk, making room matters more
                shutil.copyfile(log, log.with_suffix(".1.log"))
            os.truncate(log, 0)
            return True
    return False


def cause_of_exit(log: Path, start_offset: int) -> str:
    with log.open("rb") as file:
        file.seek(max(start_offset, log.stat().st_size - _TAIL_BYTES))
        lines = _COLOUR.sub("", file.read().decode(errors="replace")).strip().splitlines()
    for index in reversed(range(len(lines))):
        line = lines[index]
        match = _EXCEPTION.search(line)
        if match and not _HARMLESS.search(line[: match.start()]) and not any(echo in line for echo in _ECHOES):
            # pydantic, which checks vLLM's settings, puts the reason on the next line.
            following = lines[index + 1 : index + 2] if "validation error" in line else []
            return " ".join([match[0], *map(str.strip, following)])[:_MAX_CAUSE]
    return f"its last words were: {lines[-1][:_MAX_CAUSE]}" if lines else "its log is empty"


class State(StrEnum):
    PENDING = "pending"
    STARTING = "starting"
    READY = "ready"
    DRAINING = "draining"
    GONE = "gone"


@dataclass(frozen=True)
class Program:
    argv: Sequence[str]
    environment: Mapping[str, str]
    is_ready: Callable[[], Awaitable[bool]]
    drain_timeout_s: Callable[[], float]
    answers: Callable[[], Awaitable[bool]] | None = None  # at all, if only with an error


@dataclass(frozen=True)
class SupervisorContext:
    """What all children of one supervisor share."""

    logs: Path
    reaper: Reaper
    say: Callable[[str], None]
    changed: Callable[[], None]
    free_name: Callable[[Iterable[str]], str]  # the first of these that no child has
    # Until the deployment first serves, a failure is most likely the spec's fault, and trying again would hide it.
    serving: asyncio.Event


class _Pulse:
    """Tells a frozen process from a busy one."""

    def __init__(self, program: Program) -> None:
        self._answers, self._answered_s = program.answers, time.monotonic()

    async def has_stopped(self) -> bool:
        silent_s = time.monotonic() - self._answered_s
        if not self._answers or silent_s <= _PULSE_S:
            return False
        if await self._answers():
            self._answered_s = time.monotonic()
            return False
        return silent_s > _FROZEN_S


class Child:
    def __init__(self, name: str, context: SupervisorContext) -> None:
        self.name = name
        self.state = State.PENDING
        self.since_s = time.monotonic()
        self.pid: int | None = None
        self.failure: str | None = None  # until it is ready again
        self.log = context.logs / f"{name}.log"
        self._context = context
        self._leaving = asyncio.Event()

    def drain(self) -> None:
        self._leaving.set()
        self._enter(State.DRAINING if self.state in (State.STARTING, State.READY, State.DRAINING) else State.GONE)

    async def wait_unless_leaving(self, seconds: float) -> bool:
        """Pause. False if the child was told to leave."""
        with suppress(TimeoutError):
            await asyncio.wait_for(self._leaving.wait(), seconds)
        return not self._leaving.is_set()

    async def run(self, program: Program) -> None:
        """Returns once the child has drained. Cancelling it kills the child at once."""
        backoff_s = _FIRST_BACKOFF_S
        try:
            while not self._leaving.is_set() and (failure := await self._run_once(program)):
                if not self._context.serving.is_set():
                    raise TrimtabError(failure)
                if self.state is State.READY and time.monotonic() - self.since_s > _HEALTHY_AFTER_S:
                    backoff_s = _FIRST_BACKOFF_S
                self.failure = failure
                self._enter(State.STARTING)
                self._context.say(f"{failure}\nStarting {self.name} again in {backoff_s:.0f} s")
                await self.wait_unless_leaving(backoff_s)
                backoff_s = min(2 * backoff_s, _MAX_BACKOFF_S)
        finally:
            self._enter(State.GONE)

    async def _run_once(self, program: Program) -> str | None:
        """What went wrong, or None if the child left because it was told to."""
        with self.log.open("ab") as log:
            log_offset = log.tell()
            process = subprocess.Popen(
                program.argv,
                env=program.environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,  # so that Ctrl-C reaches the supervisor only, which drains in order
                preexec_fn=self._context.reaper.enlist_this_process,
            )
        self.pid, self.since_s = process.pid, time.monotonic()
        self._enter(State.STARTING)
        shared_memory: set[str] = set()
        pulse: _Pulse | None = None  # from when it is ready
        try:
            while process.poll() is None and await self.wait_unless_leaving(_POLL_S):
                if self.state is State.STARTING and await program.is_ready() and not self._leaving.is_set():
                    shared_memory = shared_memory_of(process.pid)
                    if (took_s := time.monotonic() - self.since_s) >= _WORTH_TELLING_S:
                        self._context.say(f"{self.name} is ready after {took_s:.0f} s")
                    self._enter(State.READY)
                    pulse, self.failure = _Pulse(program), None
                if rotate(self.log):
                    log_offset = 0
                if pulse and await pulse.has_stopped():
                    return f"{self.name} {_FROZEN}"
            if self._leaving.is_set():
                # A worker that is still loading ignores SIGTERM for minutes, and has nothing to finish.
                if pulse or await program.is_ready():
                    await self._terminate(process, program.drain_timeout_s(), pulse or _Pulse(program))
                return None
        finally:
            destroy_group(process.pid, shared_memory)
            process.wait()
            self._context.reaper.forget(process.pid)
            self.pid = None
        return self._failure(process.returncode, log_offset)

    async def _terminate(self, process: "subprocess.Popen[bytes]", timeout_s: float, pulse: _Pulse) -> None:
        process.terminate()
        deadline_s = time.monotonic() + timeout_s
        while process.poll() is None:
            if time.monotonic() > deadline_s:
                self._context.say(f"{self.name} did not drain within {timeout_s:.0f} s and is killed")
                return
            if await pulse.has_stopped():
                self._context.say(f"{self.name} {_FROZEN}")
                return
            await asyncio.sleep(_POLL_S)

    def _failure(self, status: int, log_offset: int) -> str:
        verb = "ended" if self.state is State.READY else "cannot start"
        if status == -signal.SIGKILL:
            cause = "it was killed, perhaps for lack of memory"
        else:
            how = signal.strsignal(-status) if status < 0 else f"status {status}"
            cause = f"{cause_of_exit(self.log, log_offset)} ({how})"
        return f"{self.name} {verb}: {cause}\nIts log is {self.log}"

    def _enter(self, state: State) -> None:
        if state is not self.state:
            self.state, self.since_s = state, time.monotonic()
        self._context.changed()

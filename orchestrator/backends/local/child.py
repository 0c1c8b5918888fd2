"""One supervised process: started, watched until ready, restarted with back-off, and drained."""

import asyncio
import signal
import subprocess
import time
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path

from orchestrator.backends.local import process_group
from orchestrator.backends.local.logs import cause_of_exit, rotate
from orchestrator.backends.local.reaper import Reaper
from orchestrator.errors import TrimtabError

_POLL_S = 0.2
_PULSE_S, _FROZEN_S = 3, 20
_FROZEN = f"has not answered for {_FROZEN_S} s, and is killed"
_WORTH_TELLING_S = 0.5
_FIRST_BACKOFF_S = 1.0
_MAX_BACKOFF_S = 60.0
_HEALTHY_AFTER_S = 60.0  # a process that served this long starts again without the delays of earlier crashes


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
class Surroundings:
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
    def __init__(self, name: str, surroundings: Surroundings) -> None:
        self.name = name
        self.state = State.PENDING
        self.since_s = time.monotonic()
        self.pid: int | None = None
        self.failure: str | None = None  # until it is ready again
        self.log = surroundings.logs / f"{name}.log"
        self._surroundings = surroundings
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
                if not self._surroundings.serving.is_set():
                    raise TrimtabError(failure)
                if self.state is State.READY and time.monotonic() - self.since_s > _HEALTHY_AFTER_S:
                    backoff_s = _FIRST_BACKOFF_S
                self.failure = failure
                self._enter(State.STARTING)
                self._surroundings.say(f"{failure}\nStarting {self.name} again in {backoff_s:.0f} s")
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
                preexec_fn=self._surroundings.reaper.enlist_this_process,
            )
        self.pid, self.since_s = process.pid, time.monotonic()
        self._enter(State.STARTING)
        shared_memory: set[str] = set()
        pulse: _Pulse | None = None  # from when it is ready
        try:
            while process.poll() is None and await self.wait_unless_leaving(_POLL_S):
                if self.state is State.STARTING and await program.is_ready() and not self._leaving.is_set():
                    shared_memory = process_group.shared_memory_of(process.pid)
                    if (took_s := time.monotonic() - self.since_s) >= _WORTH_TELLING_S:
                        self._surroundings.say(f"{self.name} is ready after {took_s:.0f} s")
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
            process_group.destroy(process.pid, shared_memory)
            process.wait()
            self._surroundings.reaper.forget(process.pid)
            self.pid = None
        return self._failure(process.returncode, log_offset)

    async def _terminate(self, process: "subprocess.Popen[bytes]", timeout_s: float, pulse: _Pulse) -> None:
        process.terminate()
        deadline_s = time.monotonic() + timeout_s
        while process.poll() is None:
            if time.monotonic() > deadline_s:
                self._surroundings.say(f"{self.name} did not drain within {timeout_s:.0f} s and is killed")
                return
            if await pulse.has_stopped():
                self._surroundings.say(f"{self.name} {_FROZEN}")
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
        self._surroundings.changed()

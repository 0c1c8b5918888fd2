"""Applies the spec's file to a running deployment whenever it changes, or says why not."""

import asyncio
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from pathlib import Path
from typing import Any, NoReturn

from orchestrator.backends.local.revisions import RevisionSpec
from orchestrator.backends.local.setup import ReadySpec, make_ready
from orchestrator.backends.local.supervisor import Supervisor
from orchestrator.errors import TrimtabError
from orchestrator.spec.load import CheckedSpec

_POLL_S = 0.5
_KEYS_SHOWN = 10
Version = tuple[int, ...] | None


def version_of(file: Path) -> Version:
    try:
        seen = file.stat()
    except OSError:
        return None
    return (seen.st_ino, seen.st_mtime_ns, seen.st_size) if file.is_file() else ()  # a pipe cannot be read again


async def follow_spec(file: Path, loaded: Version, load: Callable[[], CheckedSpec], supervisor: Supervisor) -> NoReturn:
    last, say = loaded, supervisor.setup.say
    while True:
        await asyncio.sleep(_POLL_S)
        before, last = last, version_of(file)
        if last != before or last == loaded:  # an editor may not have finished writing
            continue
        loaded = last
        try:
            ready = await _in_daemon_thread(
                lambda: make_ready(load(), supervisor.setup.host, supervisor.setup.options, say)
            )
            news = [*_effects(supervisor, ready), *ready.checked.remarks]
        except TrimtabError as error:
            supervisor.spec_problem = f"The changed spec is refused, and the last one goes on serving: {error}"
            continue
        keys = list(_changed_keys(supervisor.spec.model_dump(), ready.spec.model_dump()))
        more = f" and {len(keys) - _KEYS_SHOWN} more" if len(keys) > _KEYS_SHOWN else ""
        say(f"The spec is reloaded. Changed: {', '.join(keys[:_KEYS_SHOWN]) or 'nothing'}{more}")
        for line in news:
            say(line)
        supervisor.adopt(ready)
        supervisor.spec_problem = None


def _effects(supervisor: Supervisor, ready: ReadySpec) -> Iterator[str]:
    yield from (f"{name} is drained and removed" for name in supervisor.spec.models if name not in ready.spec.models)
    for name in ready.spec.models:
        revision_spec, running = RevisionSpec.of(ready, name, supervisor.programs), supervisor.models.get(name)
        if not (running and running.newest):
            yield f"{name} is started"
        elif (was := running.newest.revision_spec).identity != revision_spec.identity:
            yield f"{name} gets new workers, and the old ones serve until those do"
        elif was.frontend() != revision_spec.frontend():
            yield f"{name} gets a new frontend"


def _changed_keys(old: Any, new: Any, path: tuple[str, ...] = ()) -> Iterator[str]:
    if isinstance(old, dict) and isinstance(new, dict):
        for key in old | new:
            yield from _changed_keys(old.get(key), new.get(key), (*path, str(key)))
    elif old != new:
        yield ".".join(path)


async def _in_daemon_thread(work: Callable[[], ReadySpec]) -> ReadySpec:
    """Ctrl-C would wait for one of asyncio's own threads, which may be fetching a model."""
    outcome = Future[ReadySpec]()
    outcome.set_running_or_notify_cancel()

    def run() -> None:
        try:
            outcome.set_result(work())
        except Exception as error:  # no edit may end the serving
            outcome.set_exception(error if isinstance(error, TrimtabError) else TrimtabError(repr(error)))

    threading.Thread(target=run, daemon=True).start()
    return await asyncio.wrap_future(outcome)

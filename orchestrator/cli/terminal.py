"""Results go to standard output and progress to standard error. Users' text is never read as markup."""

import asyncio
import json
import os
import signal
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from typing import Any

from rich.console import Console, RenderableType
from rich.live import Live
from rich.progress import BarColumn, Progress, TaskProgressColumn, TimeRemainingColumn

from orchestrator.errors import TrimtabError
from orchestrator.report.words import clock

_PIPE_COLUMNS = 200  # a pipe has no width, and at the usual 80 a table's numbers would be split over lines

results = Console(markup=False, highlight=False, emoji=False)
if not results.is_terminal:
    results.width = int(os.environ.get("COLUMNS") or _PIPE_COLUMNS)
progress = Console(markup=False, highlight=False, emoji=False, stderr=True)

_REFRESH_S = 0.25
_REFRESH_WITHOUT_TERMINAL_S = 20
_ECHO_S = 1  # a signal to a whole process group comes twice, since `uv run` and other wrappers pass theirs on
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def say(message: str) -> None:
    with suppress(OSError):  # a closed terminal must not cut a drain short
        progress.print(f"{time.strftime('%H:%M:%S')} {message}", soft_wrap=True)


def print_json(result: Any) -> None:
    print(json.dumps(result, indent=1))


@contextmanager
def progress_bar(title: str, total: float) -> Iterator[Callable[[float], None]]:
    """Yields a function that takes how much is done."""
    columns = (BarColumn(), TaskProgressColumn(), TimeRemainingColumn())
    pause_s = _REFRESH_S if progress.is_terminal else _REFRESH_WITHOUT_TERMINAL_S / 2
    shown_s, total = time.monotonic(), total or 1
    began_s = shown_s
    say(title)
    with Progress(
        *columns, console=progress, auto_refresh=False, transient=True, disable=not progress.is_terminal
    ) as bar:
        task = bar.add_task("", total=total)

        def advance(done: float) -> None:
            nonlocal shown_s
            if time.monotonic() - shown_s >= pause_s:
                shown_s = time.monotonic()
                bar.update(task, completed=done, refresh=True)
                if not progress.is_terminal:
                    left = f", about {clock((shown_s - began_s) * max(total - done, 0) / done)} left" if done else ""
                    say(f"{title}: {min(done / total, 1):.0%}{left}")

        yield advance


@asynccontextmanager
async def live_view(render: Callable[[], RenderableType | None]) -> AsyncIterator[None]:
    """Redraws in place on a terminal. Into a file or pipe, prints now and then."""

    async def redraw() -> None:
        with Live(console=progress, auto_refresh=False, transient=True, redirect_stdout=False) as live:
            while True:
                live.update(render() or "", refresh=True)
                await asyncio.sleep(_REFRESH_S)

    async def reprint() -> None:
        while True:
            await asyncio.sleep(_REFRESH_WITHOUT_TERMINAL_S)
            if view := render():
                progress.print(view)

    task = asyncio.create_task(redraw() if progress.is_terminal else reprint())
    try:
        yield
    finally:
        task.cancel()
        await asyncio.wait([task])


class Interruption:
    """The first Ctrl-C ends the work in hand, so that what follows it can drain. The second ends everything."""

    def __init__(self, notice: str) -> None:
        self._asked, self._asked_s, self._notice = asyncio.Event(), 0.0, notice

    def run(self, main: Callable[[], Awaitable[None]], loop_runner: Callable[..., None] = asyncio.run) -> None:
        async def guarded() -> None:
            task = asyncio.current_task()
            assert task
            for number in _STOP_SIGNALS:
                if number != signal.SIGHUP or signal.getsignal(number) is not signal.SIG_IGN:  # as under nohup
                    asyncio.get_running_loop().add_signal_handler(number, self._on_signal, task)
            await main()

        try:
            loop_runner(guarded())
        except asyncio.CancelledError:
            raise TrimtabError("Stopped at once") from None

    async def unless_asked_to_stop(self, work: Awaitable[object]) -> bool:
        """Whether the work came to its end."""
        task, asked = asyncio.ensure_future(work), asyncio.ensure_future(self._asked.wait())
        try:
            await asyncio.wait([task, asked], return_when=asyncio.FIRST_COMPLETED)
        finally:
            task.cancel()
            asked.cancel()
        await asyncio.wait([task])
        if not task.cancelled():
            task.result()
        return not task.cancelled()

    def _on_signal(self, main: "asyncio.Task[None]") -> None:
        if not self._asked.is_set():
            self._asked.set()
            self._asked_s = time.monotonic()
            say(f"{self._notice} Press Ctrl-C again to stop at once.")
        elif time.monotonic() - self._asked_s > _ECHO_S:
            main.cancel()

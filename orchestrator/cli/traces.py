"""The beginning of every command that reads a trace."""

from pathlib import Path

from orchestrator.cli.terminal import say
from orchestrator.traffic.choices import TimeUnit
from orchestrator.traffic.trace import Trace, read_trace


def read_aloud(path: Path, rate_scale: float, unit: TimeUnit | None, block_size: int | None, model: str) -> Trace:
    trace = read_trace(path, rate_scale, time_unit=unit, block_size=block_size, model=model)
    say(f"Read {path}{f' at {rate_scale:g} times its rate' if rate_scale != 1 else ''}: {trace}")
    for note in trace.notes():
        say(note)
    return trace

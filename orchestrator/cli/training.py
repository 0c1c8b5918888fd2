"""What the commands that train have in common."""

import itertools
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from orchestrator.backends.local.engine_env import given_python, training_python
from orchestrator.backends.local.host import claim_idle_gpus
from orchestrator.cli.terminal import progress_bar, say
from orchestrator.teaching.runner import events_of


def run_task(
    python: Path | None, task: str, settings: Mapping[str, Any], log: Path, most_gpus: int | None = None
) -> None:
    with ExitStack() as claims:
        gpus = claim_idle_gpus(claims, most_gpus)
        python = given_python(python, "--training-python") if python else training_python(say)
        _show(events_of(python, task, settings, log, gpus))


def _show(events: Iterable[dict[str, Any]]) -> None:
    for (stage, total), group in itertools.groupby(events, lambda event: (event.get("stage"), event.get("total"))):
        if stage and total:
            with progress_bar(stage, total) as advance:
                for event in group:
                    advance(event["done"])
        else:
            for news in filter(None, (event.get("news") for event in group)):
                say(news)

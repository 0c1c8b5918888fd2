"""A load test under a terminal: one run, or a search for the highest rate, with pool sizes if there is a controller."""

import asyncio
import random
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import uvloop

from orchestrator.cli.terminal import Interruption, live_view, say
from orchestrator.control.api.client import ControlClient
from orchestrator.errors import TrimtabError
from orchestrator.pools import PoolKey, Role
from orchestrator.report.result import Run
from orchestrator.report.words import percent
from orchestrator.scaling.decision import Forecast
from orchestrator.scaling.goal import LatencyTargets
from orchestrator.scaling.timeline import Change, History
from orchestrator.traffic.request import Outcome, Request, attainment, holds

Send = Callable[[Sequence[Request], Callable[[Outcome], None]], Awaitable[None]]
_PRECISION, _MAX_STEPS = 1.08, 12


class PoolWatch:
    def __init__(self, controller: ControlClient, model: str) -> None:
        self.history, self.gpu_hours = History(), 0.0
        self._controller, self._model = controller, model

    async def follow(self) -> None:
        start_s = last_s = time.monotonic()
        while True:
            with suppress(TrimtabError, KeyError):  # the load goes on while the controller restarts
                status = await asyncio.to_thread(self._controller.call, "GetStatus", 2)
                pools, now_s = status["models"][self._model]["pools"], time.monotonic()
                gpus = sum((p["ready"] + p["starting"] + p["draining"]) * p["gpus_per_worker"] for p in pools.values())
                self.gpu_hours, last_s = self.gpu_hours + gpus * (now_s - last_s) / 3600, now_s
                self._note(now_s - start_s if self.history.changes else 0, pools, status["decisions"])
            await asyncio.sleep(1)

    def _note(self, time_s: float, pools: Mapping[str, Any], decisions: Sequence[Mapping[str, Any]]) -> None:
        keys = [PoolKey(self._model, role) for role in Role if role in pools]
        desired, changes = {key: pools[key.role]["desired"] for key in keys}, self.history.changes
        if not changes or changes[-1].desired != desired:
            changes.append(Change(time_s, desired, decisions[-1]["text"] if changes and decisions else "initial sizes"))
        self.history.ready.append((time_s, {key: pools[key.role]["ready"] for key in keys}))
        for key in keys:
            if "load" in (pool := pools[key.role]):
                told = Forecast(
                    time_s, pool["load"], pool["startup_s"], pool["load_ahead"], period_s=pool.get("period_s")
                )
                self.history.forecasts.append((time_s, key, told))


class BenchSession:
    def __init__(self, send: Send, targets: LatencyTargets, engine: str, watch: Callable[[], PoolWatch | None]) -> None:
        self.steps: list[dict[str, Any]] = []
        self.was_interrupted = False
        self._send, self._targets, self._engine, self._watch = send, targets, engine, watch

    def run(self, requests: Sequence[Request]) -> Run:
        # New text for every run, or it would find the prompts of the last one cached.
        salt, outcomes, pools = random.getrandbits(60), list[Outcome](), self._watch()
        salted = [
            request._replace(block_ids=tuple(block ^ salt for block in request.block_ids)) for request in requests
        ]
        interruption = Interruption("Stopping, with the results so far.")

        def view() -> str:
            failed = sum(bool(outcome.error) for outcome in outcomes)
            return f"{len(outcomes):,} of {len(requests):,} requests have ended, {failed:,} failed"

        async def main() -> None:
            following = asyncio.create_task(pools.follow()) if pools else None
            async with live_view(view):
                self.was_interrupted = not await interruption.unless_asked_to_stop(self._send(salted, outcomes.append))
            if following:
                following.cancel()

        interruption.run(main, uvloop.run)
        outcomes.sort(key=lambda outcome: outcome.due_s)
        notes = ["stopped early; the requests that were under way are left out"] if self.was_interrupted else []
        gpu_hours, history = (pools.gpu_hours, pools.history) if pools else (None, History())
        return Run(self._engine, self._targets, outcomes, gpu_hours, history, notes)

    def find_max_rate(self, requests_at: Callable[[float], Sequence[Request]], rate: float) -> tuple[float | None, Run]:
        """Doubles or halves the rate until the verdict turns, and then narrows the gap."""
        best: Run | None = None
        passes = fails = 0.0
        while True:
            run = self.run(requests := requests_at(rate))
            if self.was_interrupted:
                break
            share, is_held = attainment(run.outcomes, self._targets) or 0, holds(run.outcomes, self._targets)
            self.steps.append({"rate": rate, "attainment": share, "holds": is_held})
            say(f"{rate:.3g} requests/s: {percent(share)}{', holds' if is_held else ''}")
            if is_held:
                passes, best = rate, run
            else:
                fails = rate
            is_hopeless = not passes and (len(requests) < 10 or all(outcome.error for outcome in run.outcomes))
            if is_hopeless or (fails and passes * _PRECISION >= fails) or len(self.steps) == _MAX_STEPS:
                break
            rate = (passes * fails) ** 0.5 if passes and fails else 2 * rate if passes else rate / 2
        return passes or None, best or run

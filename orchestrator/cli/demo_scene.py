"""What the demo shows: a made-up model and hardware, a spec for them, and a wave of load."""

import json
import random
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from rich.console import RenderableType

from orchestrator.backends.local.supervisor import Supervisor
from orchestrator.cli.terminal import say
from orchestrator.report.result import Run
from orchestrator.report.words import live_table
from orchestrator.signals.goal import targets_of
from orchestrator.sizing.profile import Profile
from orchestrator.spec.load import CheckedSpec, load_spec
from orchestrator.traffic.driver import drive
from orchestrator.traffic.request import Outcome, Request
from orchestrator.traffic.workloads import arrivals, independent

_MODEL = "demo"
_SPEC = f"""\
models:
  {_MODEL}:
    source: ./model
    targets: {{ttft: 5s, itl: 70ms}}
    engine: {{kind: mock, blockSize: 64}}
    roleChange: true
    pools: {{prefill: {{min: 3}}, decode: {{min: 3}}}}  # a smaller pool's load is too noisy to grow on in time
    simulated: {{profile: profile.npz, kvBlocks: 400, startup: 2s}}
"""
_CONFIG = {"num_hidden_layers": 30, "hidden_size": 576, "num_attention_heads": 9, "num_key_value_heads": 3}
# Load shows in decode only as answers pile up, and a worker then takes seconds to start. The climb adds one worker's
# load in about 35 s, which leaves time for both.
_RISE_S, _TOP_S, _FALL_S, _DURATION_S = 90, 40, 15, 170
_SHIFT_AT_S = 112
_CALM_RPS, _PEAK_RPS = 1, 7
_USUAL, _LONG_PROMPT = (1650, 80), (2450, 10)  # input and output tokens
_RECENT_REQUESTS = 30


def demo_spec(folder: Path) -> CheckedSpec:
    prompt_tokens, kv_tokens, contexts = np.linspace(0, 8192, 9), np.linspace(0, 25_600, 9), np.array([1.0, 8192])
    step_ms = np.repeat((25 + kv_tokens / 500)[:, None], len(contexts), axis=1)
    Profile(prompt_tokens, 20 + prompt_tokens / 4, kv_tokens, contexts, step_ms).save(folder / "profile.npz")
    (folder / "model").mkdir(exist_ok=True)
    (folder / "model/config.json").write_text(json.dumps(_CONFIG))
    (folder / "spec.yaml").write_text(_SPEC)
    return load_spec(folder / "spec.yaml")


def _rate_at(time_s: float) -> float:
    height = max(min(time_s / _RISE_S, 1, 1 - (time_s - _RISE_S - _TOP_S) / _FALL_S), 0)
    return _CALM_RPS + (_PEAK_RPS - _CALM_RPS) * height


def demo_requests() -> Iterator[Request]:
    """At the top of the wave, work moves from decode to prefill."""
    rng = random.Random(0)
    for due_s in arrivals(_rate_at, _DURATION_S, rng):
        yield from independent([due_s], *(_LONG_PROMPT if due_s > _SHIFT_AT_S else _USUAL), rng)


class Scene:
    def __init__(self) -> None:
        self.run: Run | None = None
        self._outcomes: list[Outcome] = []
        self._start_s: float | None = None

    async def play(self, supervisor: Supervisor) -> None:
        say(f"Sending a wave of load for {_DURATION_S} s, from {_CALM_RPS} up to {_PEAK_RPS} requests a second")
        say("At its top the prompts grow and the answers shrink, so a decode worker changes to prefill")
        start_s = self._start_s = time.monotonic()
        gpu_hours_before = supervisor.gpu_hours()
        try:
            await drive(supervisor.url, _MODEL, demo_requests(), self._outcomes.append)
        finally:
            history = supervisor.recorder.history.counted_from(start_s)
            targets = targets_of(supervisor.spec.models[_MODEL])
            self.run = Run("mock", targets, self._outcomes, supervisor.gpu_hours() - gpu_hours_before, history)

    def view(self, supervisor: Supervisor) -> RenderableType:
        elapsed_s = min(time.monotonic() - self._start_s, _DURATION_S) if self._start_s else 0
        load = f"{_rate_at(elapsed_s):.1f} requests/s, {len(self._outcomes)} answered"
        title = f"{elapsed_s:.0f} of {_DURATION_S} s: {load} (simulated timing)"
        pools = supervisor.counts()
        targets = targets_of(supervisor.spec.models[_MODEL])
        return live_table(title, pools, self._outcomes[-_RECENT_REQUESTS:], targets)

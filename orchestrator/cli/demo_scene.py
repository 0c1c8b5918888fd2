"""What the demo shows: made-up hardware, a spec for it, and a wave of load."""

import math
import random
import time
from pathlib import Path

import numpy as np
from rich.console import RenderableType

from orchestrator.backends.local.supervisor import Supervisor
from orchestrator.cli.terminal import say
from orchestrator.report.result import Run
from orchestrator.report.tables import live_table
from orchestrator.spec.goal import targets_of
from orchestrator.spec.load import CheckedSpec, load_spec
from orchestrator.spec.profile import save_profile
from orchestrator.traffic.driver import drive
from orchestrator.traffic.request import Outcome
from orchestrator.traffic.workloads import arrivals, independent

_MODEL = "demo"
_SPEC = f"""\
models:
  {_MODEL}:
    source: HuggingFaceTB/SmolLM2-135M-Instruct  # only its tokenizer is used
    targets: {{ttft: 4s, itl: 70ms}}
    engine: {{kind: mock, blockSize: 64}}
    simulated: {{profile: profile.npz, kvBlocks: 400, startup: 2s}}
"""
_RISE_S, _FALL_S, _DURATION_S = 60, 35, 120
_CALM_RPS, _PEAK_RPS = 0.7, 8.0
_INPUT_TOKENS, _OUTPUT_TOKENS = 1500, 80
_RECENT_REQUESTS = 30


def demo_spec(folder: Path) -> CheckedSpec:
    prompt_tokens, kv_tokens, contexts = np.linspace(0, 8192, 9), np.linspace(0, 25_600, 9), np.array([1.0, 8192])
    step_ms = np.repeat((25 + kv_tokens / 500)[:, None], len(contexts), axis=1)
    save_profile(folder / "profile.npz", prompt_tokens, 20 + prompt_tokens / 4, kv_tokens, contexts, step_ms)
    (folder / "spec.yaml").write_text(_SPEC)
    return load_spec(folder / "spec.yaml")


def _rate_at(time_s: float) -> float:
    height = max(min(time_s / _RISE_S, 1 - (time_s - _RISE_S) / _FALL_S), 0)
    return _CALM_RPS + (_PEAK_RPS - _CALM_RPS) * math.sin(math.pi / 2 * height) ** 2


class Scene:
    def __init__(self) -> None:
        self.run: Run | None = None
        self._outcomes: list[Outcome] = []
        self._start_s: float | None = None

    async def play(self, supervisor: Supervisor) -> None:
        say(f"Sending a wave of load for {_DURATION_S} s, from {_CALM_RPS} up to {_PEAK_RPS:.0f} requests a second")
        rng = random.Random(0)
        requests = independent(arrivals(_rate_at, _DURATION_S, rng), _INPUT_TOKENS, _OUTPUT_TOKENS, rng)
        start_s = self._start_s = time.monotonic()
        gpu_hours_before = supervisor.gpu_hours()
        try:
            await drive(supervisor.url, _MODEL, requests, self._outcomes.append)
        finally:
            history = supervisor.narrator.history.counted_from(start_s)
            targets = targets_of(supervisor.setup.spec.models[_MODEL])
            self.run = Run("mock", targets, self._outcomes, supervisor.gpu_hours() - gpu_hours_before, history)

    def view(self, supervisor: Supervisor) -> RenderableType:
        elapsed_s = min(time.monotonic() - self._start_s, _DURATION_S) if self._start_s else 0
        load = f"{_rate_at(elapsed_s):.1f} requests/s, {len(self._outcomes)} answered"
        title = f"{elapsed_s:.0f} of {_DURATION_S} s: {load} (simulated timing)"
        pools = {key: pool.counts() for key, pool in supervisor.pools.items()}
        targets = targets_of(supervisor.setup.spec.models[_MODEL])
        return live_table(title, pools, self._outcomes[-_RECENT_REQUESTS:], targets)

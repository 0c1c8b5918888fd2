"""Switches each mechanism off in turn: python -m benchmarks.autoscaling.ablation FOLDER [MECHANISM ...]"""

import math
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

from orchestrator.planning.trials import all_cores, run_autoscaled
from orchestrator.scaling.tuning import Tuning
from orchestrator.simulator.replay import replay_of
from orchestrator.simulator.subject import load_subject
from orchestrator.traffic.trace import read_trace

WITHOUT = {
    "nothing": Tuning(),
    "noise reach": Tuning(noise_reach=1e6),
    "silence": Tuning(silence=1e6),
    "learned trend": Tuning(max_lead_gain=0),
    "queue distrust": Tuning(sorted_queue=math.inf),
    "held KV": Tuning(held_kv_weight=0),
    "corrections": Tuning(min_efficiency=1, itl_dead_band=math.inf),
    "margins": Tuning(shrink_margin=0, youth=(0, 1)),
    "stabilization": Tuning(stabilization_window=0, shrink_strictness=1),
    "panic mode": Tuning(panic_requests=10**9),
    "error budget": Tuning(allowances=(Tuning.allowances[1],) * 3),
    "recurrence": Tuning(max_unexplained=-1),
    "past errors": Tuning(error_memory_s=Tuning.bins_s[0]),
    "initial hold": Tuning(initial_hold=1e-9),
}


def cell(trial):
    text = f"{trial.attainment * 100:.1f} / {trial.gpu_hours:.1f}"
    return text if trial.holds else f"**{text}**"


def main(folder, mechanisms):
    with ExitStack() as stack:
        replays = {}
        for spec in sorted(folder.glob("*.yaml")):
            subject, requests = load_subject(spec, None), read_trace(spec.with_suffix(".jsonl")).requests
            scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            replays[subject.name] = stack.enter_context(replay_of(subject, requests, scratch)), subject.goal
        largest = max((replay for replay, _ in replays.values()), key=lambda it: it.requests.path.stat().st_size)
        cores = stack.enter_context(all_cores(largest))
        rows = {
            name: [cores.submit(run_autoscaled, *it, WITHOUT[name]) for it in replays.values()] for name in mechanisms
        }
        print("simulated; attainment in percent / GPU-hours; bold does not hold\n")
        print(f"| without | {' | '.join(replays)} |\n{'|---' * (len(replays) + 1)}|")
        for name, runs in rows.items():
            print(f"| {name} | {' | '.join(cell(run.result()[0]) for run in runs)} |", flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:] or list(WITHOUT))

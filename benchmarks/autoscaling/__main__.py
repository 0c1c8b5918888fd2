"""python -m benchmarks.autoscaling FOLDER [NAME ...] [--only trimtab hpa fixed] [--queues default none]"""

import argparse
import tempfile
from dataclasses import replace
from pathlib import Path

from benchmarks.autoscaling.hpa import Hpa
from orchestrator.planning.search import cheapest_split, typical_sizes
from orchestrator.planning.trials import FixedTrials, all_cores, run_autoscaled, run_trial
from orchestrator.simulator.replay import replay_of
from orchestrator.simulator.subject import load_subject
from orchestrator.traffic.trace import read_trace


def show(subject, policy, trial):
    if trial is None:
        print(f"| {subject.name} | {policy} | none holds |")
        return
    p99, worst = (f"{ms / 1000 / subject.targets.ttft_s:.1f}x" for ms in (trial.ttft_p99_ms, trial.ttft_max_ms))
    cells = (subject.name, policy, f"{trial.attainment:.1%}", f"{trial.gpu_hours:.2f}", p99, worst)
    print(f"| {' | '.join(cells)} | {'yes' if trial.holds else 'no'} |", flush=True)


def compare(spec, policies, queues):
    subject = load_subject(spec, None)
    bounds, requests = subject.goal.bounds_of(subject.name), read_trace(spec.with_suffix(".jsonl")).requests
    with (
        tempfile.TemporaryDirectory() as folder,
        replay_of(subject, requests, Path(folder)) as queued,
        all_cores(queued) as cores,
    ):
        unqueued = replace(queued, cluster=replace(queued.cluster, router={}))
        for suffix, replay in map({"default": ("", queued), "none": (", no queueing", unqueued)}.get, queues):
            hpa = cores.submit(run_trial, replay, subject.targets, Hpa(bounds)) if "hpa" in policies else None
            if "trimtab" in policies or "fixed" in policies:
                trial, history = cores.submit(run_autoscaled, replay, subject.goal).result()
                show(subject, f"trimtab{suffix}", trial)
            if hpa:
                show(subject, f"HPA rule{suffix}", hpa.result())
            if "fixed" not in policies:
                continue
            attempt = FixedTrials(replay, subject.targets, cores, lambda _: None)
            best = cheapest_split(attempt, typical_sizes(history), bounds)
            split = ":".join(map(str, best.pools.values())) if best else ""
            show(subject, f"best fixed split {split}{suffix}", best)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--only", nargs="+", default=["trimtab", "hpa", "fixed"])
    parser.add_argument("--queues", nargs="+", choices=["default", "none"], default=["default", "none"])
    options = parser.parse_args()
    print("simulated; TTFT in multiples of its target\n")
    print("| workload | policy | attainment | GPU-hours | p99 TTFT | worst TTFT | holds |\n" + "|---" * 7 + "|")
    for spec in [options.folder / f"{name}.yaml" for name in options.names] or sorted(options.folder.glob("*.yaml")):
        compare(spec, options.only, options.queues)

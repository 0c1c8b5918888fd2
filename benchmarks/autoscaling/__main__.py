"""python -m benchmarks.autoscaling (--seeds FIRST COUNT [--family NAME] | SPEC_OR_FOLDER ...) [--beside hpa fixed]

A spec's trace lies beside it, as NAME.jsonl.
"""

import argparse
import itertools
import json
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict, dataclass, replace
from functools import cache
from pathlib import Path

import yaml

from benchmarks.autoscaling.families import FAMILIES, draw, seeds_of
from benchmarks.autoscaling.hpa import Hpa
from orchestrator.planning.search import cheapest_split, typical_sizes
from orchestrator.planning.trials import run_autoscaled, run_trial
from orchestrator.scaling.tuning import Tuning
from orchestrator.simulator.replay import replay_of
from orchestrator.simulator.subject import subject_of
from orchestrator.spec.load import read_document
from orchestrator.traffic.trace import read_trace


@dataclass(frozen=True)
class Score:
    workload: str
    policy: str
    attainment: float
    holds: bool
    gpu_hours: float
    changes: int  # of size
    p99_ttft_targets: float
    cached_share: float


def best_fixed_pools(replay, subject, guess):
    @cache
    def attempt(*sizes):
        return run_trial(replace(replay, cluster=replace(replay.cluster, sizes=dict(sizes))), subject.targets)

    return cheapest_split(lambda sizes: attempt(*sorted(sizes.items())), guess, subject.goal.bounds_of(subject.name))


def subject_with(spec, keys):
    """`keys` are dotted paths below the model, with their values."""
    document = read_document(spec)
    (model,) = document.data["models"].values()
    for path, value in keys:
        *parents, last = path.split(".")
        section = model
        for parent in parents:
            section = section.setdefault(parent, {})
        section[last] = value
    return subject_of(document, spec.absolute().parent, None)


def judge(spec, options):
    subject, requests = subject_with(spec, options.key), read_trace(spec.with_suffix(".jsonl")).requests

    def score(policy, trial, changes):
        p99 = (trial.ttft_p99_ms or 0) / 1000 / subject.targets.ttft_s
        return Score(
            spec.stem, policy, trial.attainment, trial.holds, trial.gpu_hours, changes, p99, trial.cached_share
        )

    with tempfile.TemporaryDirectory() as folder, replay_of(subject, requests, Path(folder)) as replay:
        trial, history = run_autoscaled(replay, subject.goal, Tuning(**dict(options.tune)))
        scores = [score("trimtab", trial, len(history.changes) - 1)]
        if "hpa" in options.beside:
            hpa = Hpa(subject.goal.bounds_of(subject.name))
            scores.append(score("HPA rule", run_trial(replay, subject.targets, hpa), hpa.changes))
        if "fixed" in options.beside and (best := best_fixed_pools(replay, subject, typical_sizes(history))):
            scores.append(score("best fixed pools", best, 0))
    return scores


def print_row(*cells):
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def print_summary(scores):
    print("\n| policy | family | hold | worst attainment | GPU-hours | changes |\n" + "|---" * 6 + "|")
    families = sorted({score.workload.rstrip("-0123456789") for score in scores})
    for policy, family in itertools.product(dict.fromkeys(score.policy for score in scores), [*families, ""]):
        if runs := [score for score in scores if score.policy == policy and score.workload.startswith(family)]:
            hold, worst = f"{sum(run.holds for run in runs)} of {len(runs)}", min(run.attainment for run in runs)
            gpu_hours, changes = sum(run.gpu_hours for run in runs), sum(run.changes for run in runs)
            print_row(policy, family or "all", hold, f"{worst:.1%}", f"{gpu_hours:.1f}", changes)


def setting(text):
    name, _, value = text.partition("=")
    return name, yaml.safe_load(value)


def parse_options():
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("paths", type=Path, nargs="*")
    parser.add_argument("--seeds", type=int, nargs=2, default=(0, 0), metavar=("FIRST", "COUNT"))
    parser.add_argument("--family", choices=[one.__name__ for one in FAMILIES], help="draw only seeds of this one")
    parser.add_argument("--beside", nargs="*", choices=["hpa", "fixed"], default=["hpa", "fixed"])
    parser.add_argument("--runs", type=int, default=1, help="of each workload; the simulator breaks ties at random")
    parser.add_argument("--key", type=setting, action="append", default=[], help="as in targets.attainment=0.99")
    parser.add_argument("--tune", type=setting, action="append", default=[], help="as in aim_share=0.5")
    parser.add_argument("--out", type=Path, help="a file for every run's score, as JSON")
    return parser.parse_args()


def main(options, folder):
    (first, count), scores = options.seeds, []
    specs = [spec for path in options.paths for spec in (sorted(path.glob("*.yaml")) if path.is_dir() else [path])]
    print(
        "simulated\n\n| workload | policy | attainment | holds | GPU-hours | changes | p99 TTFT, in targets | cached |"
    )
    print("|---" * 8 + "|")
    with ProcessPoolExecutor(len(os.sched_getaffinity(0))) as cores:
        specs += cores.map(draw, itertools.islice(seeds_of(options.family, first), count), itertools.repeat(folder))
        for one in itertools.chain.from_iterable(cores.map(judge, specs * options.runs, itertools.repeat(options))):
            figures = f"{one.gpu_hours:.1f}", one.changes, f"{one.p99_ttft_targets:.1f}", f"{one.cached_share:.0%}"
            print_row(one.workload, one.policy, f"{one.attainment:.1%}", "yes" if one.holds else "NO", *figures)
            scores.append(one)
    print_summary(scores)
    if options.out:
        options.out.write_text(json.dumps(list(map(asdict, scores))))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        main(parse_options(), Path(name))
